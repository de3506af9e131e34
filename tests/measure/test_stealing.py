"""In a long loop, a thread that has run its own share takes over part of another's."""

import ctypes
import shutil

import numpy as np
import pytest
from helpers import best_estimated, result
from in_process import in_child, needs_two_cores
from tvm.script import tirx as T

import searchpolicy as sp
from measure import pool
from measure.compiler import compile_function

pytestmark = needs_two_cores


@T.prim_func(s_tir=True)
def uneven(runs: T.Buffer((50,), "int64", align=8), threads: T.Buffer((50,), "int64", align=8)):
    for i in T.parallel(50):
        if i < 25:
            T.evaluate(T.call_extern("int32", "usleep", 1000))
        runs[i] += T.int64(1)
        threads[i] = T.call_extern("int64", "pthread_self")


def test_the_slow_half_of_a_loop_is_shared_and_each_iteration_runs_once():
    function = pool.attach(compile_function(uneven, {"kind": "llvm"}), "main", 2)["main"]
    runs, threads, sharers = np.zeros(50, "int64"), np.zeros(50, "int64"), []
    for _ in range(6):
        function(runs, threads)
        sharers.append(len({*threads[:25]}))
    assert (runs == 6).all()
    assert sharers[0] == 1 and max(sharers) == 2


def test_on_64_threads_each_iteration_runs_once_and_many_take_part(monkeypatch):
    def child():
        monkeypatch.setenv("TVM_NUM_THREADS", "64")
        function = pool.attach(compile_function(uneven, {"kind": "llvm"}), "main")["main"]
        runs, threads = np.zeros(50, "int64"), np.zeros(50, "int64")
        for _ in range(6):
            function(runs, threads)
        return [*{*runs.tolist()}], len({*threads[:25]}) > 2

    assert in_child(child) == [[6], True]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_plain_c_runs_every_slice_on_any_number_of_threads(tmp_path):
    task = sp.SearchTask(func="matmul", args=(384, 384, 384), target="llvm")
    kernel = sp.Kernel(task, (sp.MeasureInput(task, best_estimated(task)), result(1)))
    kernel.export(tmp_path / "libop.so", name="op", standalone=True)
    library, a = ctypes.CDLL(str(tmp_path / "libop.so")), np.ones((384, 384), "float32")
    for threads in (2, 2, 2, 3, 7, 7, 64, 64, 1, 2):
        library.op_set_parallel_for(None, None, threads)
        c = np.zeros_like(a)
        assert library.op(*(ctypes.c_void_p(x.ctypes.data) for x in (a, a, c))) == 0
        assert (c == 384).all()
