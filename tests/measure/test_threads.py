"""The pool of threads: forks, several callers, where threads run, and how many there are."""

import ctypes
import gc
import inspect
import json
import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import tvm
import tvm.rpc
import tvm_ffi
from helpers import TESTS, measure, wait_for
from in_process import (
    SHAPE,
    WITH_HELPERS,
    factor_of,
    in_child,
    needs_two_cores,
    scaling,
    scaling_program,
    thread_ids,
)
from tvm.script import tirx as T

import searchpolicy as sp
from measure import host, pool
from measure.compiler import compile_function
from measure.devices import RemoteDevice
from searchpolicy.trials.checker import checker_for

pytestmark = needs_two_cores


@pytest.fixture(scope="module")
def kernel():
    return scaling()


@pytest.fixture(scope="module")
def folder(kernel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    kernel.export(folder / "op.so")
    if shutil.which("cc"):
        kernel.export(folder / "libplain.so", standalone=True)
    return folder


@pytest.fixture(scope="module")
def callables(kernel, folder):
    return {
        "kernel": kernel,
        "bound": lambda x, y: kernel.bind(x, y)(),
        "built": sp.build(*kernel.task.compute_dag.apply_steps_from_state(kernel.state)),
        "program": scaling_program(),
        "library": tvm.runtime.load_module(str(folder / "op.so"))["main"],
    }


def test_a_forked_child_gets_one_pool_of_its_own_for_all_kernels(callables):
    def call_all():
        return {name: [factor_of(call), len(thread_ids())] for name, call in callables.items()}

    call_all()
    expected = {name: [2, 2] for name in callables}
    assert in_child(lambda: [call_all(), in_child(call_all)]) == [expected, expected]
    for call in callables.values():
        assert in_child(lambda: [factor_of(call), len(thread_ids())]) == [2, 2]  # noqa: B023


def test_a_child_that_drops_a_program_leaves_its_parents_files():
    held = [scaling_program(3.0)]
    assert in_child(lambda: held.clear() or gc.collect() >= 0)
    assert factor_of(held[0]) == 3


def test_callers_in_several_threads_and_a_fork_among_them(kernel):
    with ThreadPoolExecutor(3) as callers:
        factors = callers.map(factor_of, [kernel] * 300)
        assert in_child(lambda: factor_of(kernel)) == 2
        assert set(factors) == {2}


def test_no_thread_is_pinned(callables):
    def affinities():
        for call in callables.values():
            factor_of(call)
        # A worker is kept off its caller's CPU until it has woken.
        wait_for(lambda: len({frozenset(os.sched_getaffinity(n)) for n in thread_ids()}) == 1)
        return [sorted(os.sched_getaffinity(n)) for n in thread_ids()]

    assert in_child(affinities) == [host.allowed_cpus()] * 2


def test_a_child_that_is_given_one_cpu_starts_no_thread(kernel):
    def confined():
        os.sched_setaffinity(0, host.allowed_cpus()[:1])
        return [factor_of(kernel), len(thread_ids())]

    factor_of(kernel)
    assert in_child(confined) == [2, 1]


def test_the_workers_outlast_the_library_that_started_them(kernel, folder, tmp_path):
    def steps():
        factor_of(sp.load_library(shutil.copy(folder / "op.so", tmp_path)))
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        before = thread_ids()
        return [len(before), factor_of(kernel), thread_ids() == before]

    assert in_child(steps) == [2, 2, True]


def test_a_library_that_has_no_pool_is_lent_ours(kernel, tmp_path):
    compile_function(kernel.func, {"kind": "llvm"}).export_library(str(tmp_path / "old.so"))
    assert factor_of(library := sp.load_library(tmp_path / "old.so")) == 2
    assert in_child(lambda: [factor_of(library), len(thread_ids())]) == [2, 2]


def test_a_script_ends_well_while_the_workers_are_awake(python):
    script = "import sys; sys.modules['torch'] = None\n"
    script += "from in_process import *; factor_of(scaling())"
    variables = {"PYTHONPATH": WITH_HELPERS, "TVM_THREAD_POOL_SPIN_COUNT": "100000000"}
    assert python("-c", script, env=os.environ | variables).returncode == 0


def test_an_error_in_any_task_reaches_the_caller():
    @T.prim_func(s_tir=True)
    def failing(x: T.Buffer((2,), "int32", align=4)):
        for i in T.parallel(2):
            assert x[i] == 0, "a task has failed"
            x[i] = 1

    function = pool.attach(compile_function(failing, {"kind": "llvm"}), "main", 2)["main"]
    for flags in [(1, 0), (0, 1), (1, 1)] * 20:
        with pytest.raises(RuntimeError, match="a task has failed"):
            function(np.array(flags, "int32"))
    function(done := np.zeros(2, "int32"))
    assert done.tolist() == [1, 1]


def test_the_users_other_modules_keep_tvms_threads(kernel, tmp_path):
    factor_of(kernel)
    compile_function(kernel.func, {"kind": "llvm"}).export_library(str(tmp_path / "own.so"))
    tvm.runtime.load_module(str(tmp_path / "own.so"))
    launcher = ctypes.c_void_p.in_dll(
        ctypes.CDLL(tmp_path / "own.so"), "__TVMBackendParallelLaunch"
    )
    tvms = ctypes.cast(ctypes.CDLL(None).TVMBackendParallelLaunch, ctypes.c_void_p)
    assert launcher.value == tvms.value


def test_tuning_with_over_1024_open_files(small_task):
    def crowded():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        while os.dup(0) < 1100:
            pass
        return measure(small_task, [small_task.compute_dag.init_state])[0].error_no

    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2000:
        pytest.skip("so many files may not be open")
    assert in_child(crowded) == 0


@pytest.mark.parametrize("threads", [1, 2])
def test_the_thread_count_reaches_a_remote_device(fleet, kernel, threads):
    server, task = psutil.Process(fleet.add_server().worker._pid), scaling(threads=threads).task
    runner = sp.RPCRunner("board", "127.0.0.1", fleet.tracker.port)
    (built,) = sp.LocalBuilder().build([sp.MeasureInput(kernel.task, kernel.state)])
    with runner.holding(task.device) as device:
        assert not device.capture(built.filename, checker_for(task).path, 30).error
        wait_for(lambda: len(server.children()) == 1)
        assert server.children()[0].num_threads() == threads


def test_it_reaches_one_of_tvms_own_servers(monkeypatch):
    def counts():
        monkeypatch.setenv("TVM_NUM_THREADS", "2")
        device = RemoteDevice(tvm.rpc.LocalSession(), "stock", "cpu", 0, 1)
        return [device.describe()["threads"], tvm_ffi.get_global_func("runtime.NumThreads")()]

    with ThreadPoolExecutor(1) as fresh:  # TVM has a pool for each thread.
        assert fresh.submit(counts).result() == [2, 1]


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


QUOTA_ON_A_PARENT = {
    "version 2": {
        "proc/self/cgroup": "0::/jobs/ours\n",
        "sys/fs/cgroup/jobs/cpu.max": "150000 100000\n",
        "sys/fs/cgroup/jobs/ours/cpu.max": "max 100000\n",
    },
    "version 1": {
        "proc/self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/jobs/ours\n",
        "sys/fs/cgroup/cpu/jobs/cpu.cfs_quota_us": "50000\n",
        "sys/fs/cgroup/cpu/jobs/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu/jobs/ours/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu/jobs/ours/cpu.cfs_period_us": "100000\n",
    },
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the default threads of a machine that has these files, and so many CPUs."""

    def threads(files, cpus=8, **variables):
        mounts = (
            f"1 0 0:1 / {tmp_path}/sys/fs/cgroup rw - cgroup2 none rw\n"
            f"2 0 0:2 / {tmp_path}/sys/fs/cgroup/cpu rw shared:9 - cgroup none rw,cpu,cpuacct\n"
        )
        write_files(tmp_path, {"proc/self/mountinfo": mounts, **files})
        places = {"_SELF": "proc/self", "_CPUS": "cpus", "_EFFICIENCY_CORES": "efficient"}
        for name, place in places.items():
            monkeypatch.setattr(host, name, tmp_path / place)
        monkeypatch.setattr(host, "allowed_cpus", lambda: range(cpus))
        monkeypatch.setattr(host, "_cores_among", inspect.unwrap(host._cores_among))
        for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
            monkeypatch.setenv(name, variables.get(name, ""))
        return host.default_threads()

    return threads


def capacities(*values):
    return {f"cpus/cpu{n}/cpu_capacity": str(value) for n, value in enumerate(values)}


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ({}, {}, 8),
        *((files, {}, 1) for files in QUOTA_ON_A_PARENT.values()),
        ({}, {"OMP_NUM_THREADS": "3,2"}, 3),
        ({}, {"OMP_NUM_THREADS": "64"}, 8),
        ({}, {"OMP_NUM_THREADS": "all"}, 8),
        ({}, {"OMP_NUM_THREADS": "3", "TVM_NUM_THREADS": "5"}, 5),
        ({f"cpus/cpu{n}/topology/thread_siblings_list": str(n % 4) for n in range(8)}, {}, 4),
        ({"efficient": "4-7"}, {}, 4),
        ({"efficient": "2-9"}, {"cpus": 10}, 10),
        (capacities(*[300] * 4, *[1024] * 4), {}, 4),
        (capacities(*[1000] * 7, 1024), {}, 8),
    ],
)
def test_the_default_is_what_the_process_may_use(machine, files, options, expected):
    assert machine(files, **options) == expected


def test_spare_cores_are_whole_physical_ones_and_the_slowest(machine):
    siblings = {f"cpus/cpu{n}/topology/thread_siblings_list": str(n % 64) for n in range(128)}
    assert machine(siblings, cpus=128) == 64
    assert len({cpu % 64 for cpu in host.spare_cpus(8)}) == len(host.spare_cpus(8)) == 56
    assert host.spare_cpus(64) == []
    machine({"efficient": "2-9"}, cpus=10)
    assert host.spare_cpus(2) == [*range(2, 10)]
    machine({"sys/fs/cgroup/cpu.max": "300000 100000", "efficient": ""}, cpus=10)
    assert len(host.spare_cpus(1)) == 2


# It has neither TVM nor searchpolicy, and prints its threads after a call of each library.
BARE_HOST = f"""
import ctypes, os, struct, sys
for name in sys.argv[1:]:
    ctypes.CDLL(name, os.RTLD_GLOBAL)
arrays = [(ctypes.c_float * {SHAPE[0] * SHAPE[1]})() for _ in "xy"]
shape = (ctypes.c_int64 * 2){SHAPE}
assert (in_c := ctypes.CDLL("./libplain.so")).plain(*arrays) == 0
plain = len(os.listdir("/proc/self/task"))
at = ctypes.addressof
tensors = [struct.pack("PiiiBBHPPQ", at(a), 1, 0, 2, 2, 32, 1, at(shape), 0, 0) for a in arrays]
tensors = [*map(ctypes.create_string_buffer, tensors)]
values = b"".join(struct.pack("qP", 7, at(tensor)) for tensor in tensors)
libc = ctypes.CDLL(None)
libc.dlopen.restype = ctypes.c_void_p
library = ctypes.CDLL("", handle=libc.dlopen(b"./op.so", os.RTLD_LAZY))
assert library["__tvm_ffi_main"](None, values, 2, ctypes.create_string_buffer(16)) == 0
print(plain, len(os.listdir("/proc/self/task")) - plain + 1)
# Here the workers run each library's own code, so they must end with it.
for own in (library, in_c):
    libc.dlclose(ctypes.c_void_p(own._handle))
assert os.getcwd() not in open("/proc/self/maps").read()
while len(os.listdir("/proc/self/task")) > 1:
    os.sched_yield()
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_exported_libraries_count_their_threads_likewise_and_end_them(folder, tmp_path):
    def threads(*libraries, **variables):
        command = [sys.executable, "-S", "-c", BARE_HOST, *libraries]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return [*map(int, done.stdout.split())]

    assert threads() == [2, 2]
    assert threads(OMP_NUM_THREADS="1") == [1, 1]
    assert threads(TVM_NUM_THREADS="3") == [2, 3]
    assert threads("libgomp.so.1", OMP_PROC_BIND="true") == [2, 2]
    shim, source = tmp_path / "shim.so", TESTS / "c" / "fake_root.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-ldl", "-o", shim], check=True)
    for name, files in QUOTA_ON_A_PARENT.items():
        write_files(tmp_path / name, files)
        assert threads(LD_PRELOAD=str(shim), FAKE_ROOT=str(tmp_path / name)) == [1, 1]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs the OpenMP of a C compiler")
def test_an_openmp_that_has_bound_the_main_thread_takes_no_cpu_away(python):
    script = (
        "import ctypes, os; ctypes.CDLL('libgomp.so.1'); from measure import host\n"
        "print([len(os.sched_getaffinity(0)), host.allowed_cpus()])"
    )
    done = python("-c", script, env=os.environ | {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"})
    assert json.loads(done.stdout) == [1, host.allowed_cpus()]
