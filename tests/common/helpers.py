"""What several test modules share."""

import re
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import searchpolicy as sp
from measure import host
from measure.cuda import emulator, toolchain
from searchpolicy.ir.schedule.bounds import with_ranges
from searchpolicy.ir.schedule.replay import replay

TESTS = Path(__file__).parents[1]

needs_emulator = pytest.mark.skipif(
    not (toolchain.find_compiler() and emulator.find_gxx()), reason="needs a CUDA compiler and g++"
)


def task_of(tensors, cores=2):
    hardware = sp.HardwareParams(cores, target="llvm")
    return sp.SearchTask(
        compute_dag=sp.ComputeDAG(tensors), target="llvm", hardware_params=hardware
    )


def options(trials, log=None, **others):
    callbacks = [sp.RecordToFile(log)] if log else []
    callbacks += others.pop("callbacks", [])
    return sp.TuningOptions(trials, verbose=0, measure_callbacks=callbacks, **others)


def run_schedule(sch, args, seed=0):
    """Every argument after a run on random data."""
    rng = np.random.default_rng(seed)
    arrays = [np.asarray(rng.random([int(n) for n in t.shape]), str(t.dtype)) for t in args]
    sp.build(sch, args, "llvm")(*arrays)
    return arrays


def assert_same_as_unscheduled(dag, sch, args):
    naive = run_schedule(*dag.apply_steps_from_state(dag.init_state))
    for actual, expected in zip(run_schedule(sch, args), naive, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def mutated_rows(space, count, rng):
    rows = space.sample(count, rng)
    space.repair(rows, rng)
    rows = space.mutate(rows, rng)
    return rows, space.repair(rows, rng)


def state_of(task, space, row):
    return with_ranges(replay(task.compute_dag.init_state, space.steps(row)))


def measure(task, states, builder=None, runner=None):
    inputs = [sp.MeasureInput(task, state) for state in states]
    return (runner or sp.LocalRunner(number=1)).run(
        inputs, (builder or sp.LocalBuilder()).build(inputs)
    )


def result(seconds, error_no=0, **extra):
    return sp.MeasureResult([seconds], error_no, "", 0.1, 1, **extra)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def runnable_targets():
    """This CPU, and the narrower vector units that it can stand in for."""
    narrower = {"avx2": "llvm -mcpu=haswell", "sse2": "llvm -mcpu=x86-64"}
    return ["llvm", *(target for flag, target in narrower.items() if flag in host.cpu_flags())]


def best_estimated(task):
    """The schedule that the search would try first."""
    policy = sp.SketchPolicy(task, sp.AnalyticModel(), seed=1)
    return policy.evolutionary_search(policy.sample_initial_population(), 1)[0]


def inner_loops(assembly):
    """The instructions of each innermost loop that has fused multiply-adds."""
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s\1$", assembly, re.M | re.S)
    return [body for _, body in loops if re.search("vfmadd|fmla", body)]


def kernel_of(tensors, target="llvm"):
    task = sp.SearchTask(compute_dag=sp.ComputeDAG(tensors), target=target)
    return sp.Kernel(task, (sp.MeasureInput(task, best_estimated(task)), result(1)))
