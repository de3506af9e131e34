"""Programs that show how fast a task could run: one only multiplies, the other only moves data.

Both take the task's own arguments, so they can be timed in turns with its kernels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
from tvm import te, tirx

from measure.checking import save_cases
from measure.local import BuildPool
from measure.workers import scratch_path_for
from searchpolicy.codegen.cpu.lowering.tir import CpuWriter
from searchpolicy.codegen.lowering.guards import guarded_nest
from searchpolicy.codegen.lowering.statements import For, Scope, Statement, Store
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    cast,
    itemsize,
)
from searchpolicy.ir.reference.cases import parameters
from searchpolicy.ir.schedule.loops import PARALLEL, UNROLL, VECTORIZE
from searchpolicy.tasks.compute_dag import ComputeDAG
from searchpolicy.tasks.device import Device
from searchpolicy.tasks.problem import Problem
from searchpolicy.tasks.task import Task

from .builder import as_program
from .runners.drift import KeptFile
from .runners.timing import TimingRunner

_CHAINS = 12  # Independent results: enough to hide the latency, few enough for 16 registers.
_STREAMS = 8
_LEAST_BYTES = 4 << 20  # Below this, starting the threads hides what memory allows.
_SHARE_SECONDS, _ROOF_SECONDS = 0.03, 0.3
_PEAK_ATTEMPTS = 10
_ROOF_ELEMENTS = 16 << 20  # Read and written, that is 128 MiB.
_LEAST_STEPS, _MOST_STEPS = 50_000, 5_000_000
_PEAK_TYPES = ("float32", "float64")  # Vector units multiply and add only these in one step.


class _Probe:
    """Writes a program in which each thread keeps so many `chains` of vectors in registers."""

    def __init__(self, task: Task, chains: int) -> None:
        definition = task.compute_dag.definition
        self.flat = {t: replace(t, shape=(t.size,)) for t in definition.arguments}
        self.result = self.flat[definition.outputs[0]]
        self.thread, self.chain = Var("thread", task.threads), Var("chain", chains)
        self.lane = Var("lane", task.machine.lanes(itemsize(self.result.dtype)))
        tile = Tensor("tile", (chains, self.lane.extent), self.result.dtype, "local")
        self.value = Load(tile, (self.chain, self.lane))

    def for_all(self, target: Load, value: Expr) -> Statement:
        loops = [For((self.chain,), Scope(()), UNROLL), For((self.lane,), Scope(()), VECTORIZE)]
        return guarded_nest(loops, [], Store("probe", (target,), (value,)))

    def plus(self, a: Expr, b: Expr) -> Expr:
        return Apply("add", (a, cast(b, a.dtype)), a.dtype)

    def function(self, body: Sequence[Statement]) -> tirx.PrimFunc:
        """The whole program. Each chain ends in the result, or LLVM would drop it."""
        first = Load(self.result, (ZERO,))
        total = Load(replace(self.value.tensor, shape=(1,)), (ZERO,))
        number = (Affine.of(self.chain) * self.lane.extent + Affine.of(self.lane)).expr()
        fold = Store("fold", (total,), (Apply("max", (total, self.value), total.dtype),))
        steps = (
            self.for_all(self.value, cast(number, total.dtype)),
            *body,
            Store("clear", (total,), (Const(0, total.dtype),)),
            For((self.chain, self.lane), fold),
            Store("finish", (first,), (total,)),
        )
        program = For((self.thread,), Scope(steps, (self.value.tensor, total.tensor)), PARALLEL)
        return CpuWriter(wide=True, spelt_out=True).prim_func(
            Scope((program,)), tuple(self.flat.values())
        )


def _multiplying(task: Task) -> tuple[tirx.PrimFunc, float]:
    """A function that only multiplies and adds, and the operations that it performs."""
    probe = _Probe(task, _CHAINS)
    dtype, each = probe.result.dtype, 2 * task.threads * probe.value.tensor.size
    steps = Var("step", min(max(int(task.compute_dag.flop_ct / each), _LEAST_STEPS), _MOST_STEPS))
    # Lowering fuses only a product that is added to its target. This one keeps it finite.
    update = probe.plus(probe.value, Apply("mul", (probe.value, Const(1e-6, dtype)), dtype))
    return probe.function([For((steps,), probe.for_all(probe.value, update))]), each * steps.extent


def _moving(task: Task) -> tirx.PrimFunc:
    """A function that reads each input and writes each output once, in several streams a thread."""
    probe, body = _Probe(task, _STREAMS), []
    for tensor, flat in probe.flat.items():
        lanes = probe.lane.extent
        vectors = tensor.size // (task.threads * _STREAMS * lanes)
        if vectors and tensor.dtype == probe.result.dtype:
            # An odd length keeps the streams out of each other's cache sets.
            step = Var("step", vectors - 1 | 1)
            stream = Affine.of(probe.thread) * _STREAMS + Affine.of(probe.chain)
            place = (stream * step.extent + Affine.of(step)) * lanes + Affine.of(probe.lane)
            element = Load(flat, (place.expr(),))
            if task.compute_dag.definition.is_output(tensor):
                move = probe.for_all(element, probe.value)
            else:
                move = probe.for_all(probe.value, probe.plus(probe.value, element))
            body.append(For((step,), move))
    return probe.function(body)


def _reads_all_inputs(task: Task) -> bool:
    definition = task.compute_dag.definition
    whole = {
        read.tensor
        for op in definition.ops
        for read in op.reads
        if prod(i.extent for i in set(read.indices) if isinstance(i, Var)) == read.tensor.size
    }
    return whole.issuperset(definition.inputs)


def _counts_operations_exactly(task: Task) -> bool:
    return not any(op.where or "FLOP" in op.attrs for op in task.compute_dag.definition.ops)


def _build(functions: dict[str, tirx.PrimFunc], task: Task) -> dict[str, KeptFile]:
    """The files of those functions that compile."""
    programs = [as_program(function, task.target) for function in functions.values()]
    files = {}
    for name, built in zip(functions, BuildPool(2).build(programs, 15), strict=True):
        if built and built.path:
            files[name] = KeptFile(built.path)
            Path(built.path).unlink()
    return files


class Roofline:
    """How near a task's kernels come to the machine's limits of arithmetic and of memory.

    The limits are timed beside the kernel each time, as a shared machine's speed keeps changing.
    """

    def __init__(self, task: Task, runner: TimingRunner) -> None:
        self._task, self._runner = task, runner
        self._operations = 0.0
        self._best: dict[str, float] = {}
        self.peak: float | None = None  # The most operations a second that have been seen.

    @cached_property
    def _probes(self) -> dict[str, KeptFile]:
        task, functions = self._task, {}
        definition = task.compute_dag.definition
        if definition.outputs[0].dtype not in _PEAK_TYPES or task.compute_dag.flop_ct < 0:
            return {}
        functions["arithmetic"], self._operations = _multiplying(task)
        if task.problem.bytes >= _LEAST_BYTES and _reads_all_inputs(task):
            functions["memory"] = _moving(task)
        return _build(functions, task)

    def _samples(self, kernel_path: str | None, seconds: float) -> dict[str, np.ndarray]:
        paths = {name: probe.path for name, probe in self._probes.items()}
        if not paths:
            return {}
        if kernel_path:
            paths["kernel"] = kernel_path
        samples = self._runner.samples(self._task, list(paths.values()), seconds)
        return dict(zip(paths, map(np.array, samples or ()), strict=False))

    def arithmetic_shares(self, kernel_path: str, seconds: float) -> np.ndarray:
        """For each turn, the kernel's operations a second over those of bare multiply-adds."""
        times = self._samples(kernel_path, seconds)
        share = self._task.compute_dag.flop_ct / self._operations
        return np.asarray(share * times["arithmetic"] / times["kernel"])

    def shares(self, kernel_path: str | None) -> dict[str, float]:
        """The kernel's speed, as a share of what "arithmetic" and "memory" each allow.

        The best time that a probe ever had counts against the kernel's usual one, so that a slow
        moment does not end a search.
        """
        times = self._samples(kernel_path, _SHARE_SECONDS)
        kernel = times.pop("kernel", None)
        for name, samples in times.items():
            self._best[name] = min(self._best.get(name, math.inf), samples.min())
        limits = dict(self._best)
        if seconds := limits.pop("arithmetic", None):
            self.peak = self._operations / seconds
            if _counts_operations_exactly(self._task):
                limits["arithmetic"] = self._task.compute_dag.flop_ct / self.peak
        if kernel is None:
            return {}
        return {name: limit / float(np.median(kernel)) for name, limit in limits.items()}

    def measure_peak(self, kernel_seconds: float) -> float | None:
        """The most operations a second. A busy moment's, below a kernel's rate, is taken again."""
        rate = self._task.compute_dag.flop_ct / kernel_seconds
        for _ in range(_PEAK_ATTEMPTS if _counts_operations_exactly(self._task) else 1):
            self.shares(None)
            if self.peak is None or self.peak >= rate:
                break
        return self.peak


def measure_roofs(target: object, threads: int, runner: TimingRunner) -> tuple[float, float] | None:
    """A CPU's float32 operations a second, and the bytes a second that it moves through memory."""
    source = te.placeholder((_ROOF_ELEMENTS,), name="source")
    dag = ComputeDAG([source, te.compute(source.shape, lambda i: source[i] + 1, name="result")])
    task = Task.of(Problem.of(dag), Device.of(target, threads))
    multiplying, operations = _multiplying(task)
    files = _build({"arithmetic": multiplying, "memory": _moving(task)}, task)
    if len(files) < 2:
        return None
    save_cases(cases := scratch_path_for(task, ".npz"), parameters(dag.definition), [[None, None]])
    with runner.holding(task.device) as kernels:
        samples = kernels.samples([f.path for f in files.values()], str(cases), 10, _ROOF_SECONDS)
    return (operations / min(samples[0]), task.problem.bytes / min(samples[1])) if samples else None
