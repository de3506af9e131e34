"""Measure how fast this machine can multiply and add."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from measure.checking import Parameter, save_cases
from measure.local import Attachment, BuildPool, KernelRunner, OutOfTime
from measure.workers import scratch_path

from ..definition.expr import Apply, Const, Load, Tensor, Var, itemsize
from ..lowering.guards import guarded_nest
from ..lowering.statements import For, Scope, Statement, Store
from ..lowering.tir import prim_func
from ..schedule.loops import PARALLEL, UNROLL, VECTORIZE
from ..tasks.task import Task
from .builder import as_program

_CHAINS = 12  # Independent results: enough to hide the latency, few enough for 16 registers.
_STEPS = 100_000


def measure_peak(task: Task, deadline: float) -> float | None:
    """Operations a second on all of the task's threads. None for types other than 32 or 64-bit
    floats, which vector units do not multiply and add in one step, or if time runs out."""
    dtype = task.compute_dag.definition.outputs[0].dtype
    if dtype not in ("float32", "float64"):
        return None
    thread, chain = Var("thread", task.threads), Var("chain", _CHAINS)
    lane = Var("lane", task.machine.lanes(itemsize(dtype)))
    shape = (thread.extent, chain.extent, lane.extent)
    first, last = (Tensor(name, shape, dtype) for name in ("first", "last"))
    value = Load(Tensor("value", shape[1:], dtype, "local"), (chain, lane))
    scaled = Apply("mul", (value, Const(0.999, dtype)), dtype)

    def for_all(store: Store) -> Statement:
        loops = [For((chain,), store, UNROLL), For((lane,), store, VECTORIZE)]
        return guarded_nest(loops, [], store)

    update = Store("update", (value,), (Apply("add", (scaled, Const(1.0, dtype)), dtype),))
    body = (
        for_all(Store("start", (value,), (Load(first, (thread, chain, lane)),))),
        For((Var("step", _STEPS),), for_all(update)),
        for_all(Store("finish", (Load(last, (thread, chain, lane)),), (value,))),
    )
    program = Scope((For((thread,), Scope(body, (value.tensor,)), PARALLEL),))
    func = prim_func(program, (first, last), wide=False)

    cases = scratch_path(".npz")
    parameters = [Parameter(t.name, shape, dtype, t is last) for t in (first, last)]
    save_cases(cases, parameters, [[np.ones(shape, dtype), None]])
    built = next(iter(BuildPool(1).build([as_program(func, task.target)], 15, deadline)), None)
    try:
        if built is None or built.error:
            return None
        race = KernelRunner(Attachment(threads=task.threads)).race(
            [built.path], str(cases), 10, 0.1, deadline
        )
    except OutOfTime:
        return None
    finally:
        cases.unlink()
    Path(built.path).unlink()
    return 2 * first.size * _STEPS / min(race[0]) if race else None
