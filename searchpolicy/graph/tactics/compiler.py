"""TacticCompiler: extract layers, and turn their tactics into object files, each only once."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tvm

from measure import host
from measure.compiler import compile_function, find_linker, host_triple, named_module
from measure.cuda.launch_plan import launch_plan
from measure.errors import machine_errors
from measure.local import BuildPool
from measure.messages import TargetConfig
from measure.outcome import Failure, MeasureErrorNo, Outcome
from measure.parts import link_parts, remove_part, save_part
from measure.workers import scratch_path
from searchpolicy.codegen.build import packing_functions
from searchpolicy.graph.backends.applied import Applied, apply_config, calling
from searchpolicy.graph.backends.backend import Backend, LayerTask
from searchpolicy.graph.backends.registry import Backends
from searchpolicy.graph.backends.scheduled import best_estimated
from searchpolicy.graph.graph import Case, Graph, Layer
from searchpolicy.graph.options import BuildOptions
from searchpolicy.ir.schedule.layouts import Layout
from searchpolicy.ir.target import require_runnable, require_supported, short_text
from searchpolicy.records.cache.entries import Entry, LayerKey, Tactic
from searchpolicy.runtime.executable import MADE_BY
from searchpolicy.support import progress
from searchpolicy.support.errors import (
    DeviceError,
    PluginError,
    ScheduleError,
    TargetError,
    UsageError,
    last_line,
)
from searchpolicy.tasks.compute_dag import ComputeDAG
from searchpolicy.tasks.device import Device
from searchpolicy.tasks.problem import Problem
from searchpolicy.tasks.task import Task
from searchpolicy.trials.builder import (
    MOST_DEFAULT_WORKERS,
    as_program,
    require_cuda_tools,
)
from searchpolicy.trials.runners.timing import TimingRunner
from searchpolicy.tuning.placement import Placement
from searchpolicy.tuning.search_task import SearchTask, local_device

_BUILD_TIMEOUT = 300


@dataclass(frozen=True)
class Choice:
    """A layer's tactic, and the entry that it is from. `source` says how it came to be chosen."""

    layer: Layer
    entry: Entry
    tactic: Tactic
    source: str = ""

    @property
    def is_untuned(self) -> bool:
        return self.tactic.backend in ("default", "naive") and self.tactic.seconds is None


def function_name(tactic: Tactic) -> str:
    return f"kernel_{tactic.hash[2:]}"


class TacticCompiler:
    """Makes each layer a task, and each of its tactics an object file.

    `runner` is None, and `device` empty, if there is no device to measure on.
    """

    def __init__(self, options: BuildOptions, graph: Graph, is_model: bool = False) -> None:
        self.options, self.backends, self.is_model = options, Backends(options.backends), is_model
        self._graph, self.device = graph, ""
        device = local_device(options.target or "llvm", options.threads)
        require_supported(device.target)
        placement = Placement.of(options.runner, options.cluster)
        self._device = replace(device, cache="cold" if _weights_are_cold(graph, device) else "hot")
        self.runner = _runner_for(placement, self._device)
        self.layer_options = replace(
            options.for_one_layer(), runner=self.runner, cluster=placement.cluster
        )
        self._pool = BuildPool(options.workers or min(host.usable_cores(), MOST_DEFAULT_WORKERS))
        self._counts = Counter(layer.identity for layer in graph.layers if is_model)
        self._tasks: dict[str, Task] = {}
        self._layouts: dict[tuple[ComputeDAG, frozenset[int]], dict[int, Layout]] = {}
        self._applied: dict[str, Applied] = {}
        self._parts: dict[str, Outcome] = {}
        self._packing: dict[tuple[str, str], tvm.runtime.Module] = {}
        weakref.finalize(self, _remove_parts, self._parts)

    def extract(self, layer: Layer) -> LayerTask:
        """The layer as its backends see it. Identical layers share one task."""
        if layer.identity not in self._tasks:
            problem = replace(
                Problem.of(layer.dag, layer.workload_key),
                name=layer.name,
                constants=layer.constants,
                has_weights=bool(layer.constants or not self._graph.constants),
                count_in_model=self._counts[layer.identity],
            )
            device = self.runner.complete(self._device) if self.runner else self._device
            if layer.case and layer.constants:
                problem = replace(
                    problem, layouts=self._shared_layouts(layer.case, problem, device)
                )
            task = SearchTask.of(problem, device)
            self.device = task.device.name
            if task.gpu:
                require_cuda_tools(task.target, to_run=True)
            if not find_linker(triple=(triple := host_triple(task.target.config))):
                raise TargetError(f"There is no linker for {triple}. Install binutils for it.")
            self._tasks[layer.identity] = task
        return LayerTask(layer.name, self._tasks[layer.identity], self.layer_options, layer.case)

    def _shared_layouts(self, case: Case, problem: Problem, device: Device) -> dict[int, Layout]:
        """The layouts that the analytic model picks for the leading case. All cases take them."""
        if (key := (case.leader, problem.constants)) not in self._layouts:
            leader = replace(Problem.of(case.leader), constants=problem.constants)
            task, layouts = SearchTask.of(leader, device), dict[int, Layout | None]()
            for state in best_estimated(task, 1):
                layouts = task.generator_of(state).packed_layouts(state)
            pins = {n: layouts.get(n, ()) for n in sorted(problem.constants)}
            self._layouts[key] = {n: pin for n, pin in pins.items() if pin is not None}
        return self._layouts[key]

    def count_tasks(self, layers: Sequence[Layer]) -> Counter[Task]:
        """The distinct tasks of these layers, and how often each occurs."""
        return Counter(self.extract(layer).task for layer in layers)

    def key(self, layer: Layer) -> LayerKey:
        """The key of an entry that is for this layer alone."""
        task = self.extract(layer).task
        threads = 0 if task.gpu else task.threads
        return LayerKey(layer.identity, short_text(task.target), threads, layer.name)

    def blank_entry(self, layer: Layer) -> Entry:
        return Entry(self.key(layer), (layer.name,), layer.shapes, self.device, MADE_BY)

    def applied(self, layer: LayerTask, tactic: Tactic) -> Applied:
        if tactic.hash not in self._applied:
            backend = self.backends[tactic.backend]
            self._applied[tactic.hash] = apply_config(backend, layer, tactic.config)
        return self._applied[tactic.hash]

    def compile(
        self, wanted: Sequence[tuple[LayerTask, Tactic]], instruments: Sequence[object] = ()
    ) -> list[Outcome]:
        """Compile tactics to object files or errors. With instruments, it is in this process."""
        queued, names = {}, {}
        for layer, tactic in {t.hash: (layer, t) for layer, t in wanted}.values():
            if tactic.hash in self._parts and not instruments:
                continue
            backend, name = self.backends[tactic.backend], function_name(tactic)
            try:
                func = self._launchable(layer, tactic)
                if instruments or type(backend).compile is not Backend.compile:
                    self._parts[tactic.hash] = _compile_here(
                        backend, layer, func, name, instruments
                    )
                else:
                    queued[tactic.hash] = replace(as_program(func, layer.target), part=name)
                    names[tactic.hash] = layer.name
            except (PluginError, ScheduleError, Failure) as error:
                self._parts[tactic.hash] = Outcome(MeasureErrorNo.COMPILE_HOST, str(error))
        programs = (queued[key] for key in progress.each("compiling", queued, names.__getitem__))
        outcomes = self._pool.build(programs, _BUILD_TIMEOUT)
        self._parts |= zip(queued, filter(None, outcomes), strict=True)
        return [self._parts[tactic.hash] for _, tactic in wanted]

    def _launchable(self, layer: LayerTask, tactic: Tactic) -> tvm.tirx.PrimFunc:
        applied = self.applied(layer, tactic)
        if applied.state:
            layer.task.generator_of(applied.state).require_launchable(applied.state)
        elif layer.task.gpu:
            try:
                launch_plan(applied.func, layer.target.config)
            except (ValueError, RuntimeError) as error:
                raise ScheduleError(f"It cannot run on a GPU: {last_line(error)}.") from None
        return applied.func

    def trial_library(self, layer: LayerTask, tactic: Tactic) -> Outcome:
        """The very code that a program would get, alone in a library, as `main`."""
        (part,), library = self.compile([(layer, tactic)]), scratch_path(".so")
        if part.error:
            return part
        needed, main = self.backends[tactic.backend].libraries, {"main": function_name(tactic)}
        objects = [Path(part.path)]
        if self.applied(layer, tactic).packers:
            objects.append(self.packing(layer, tactic, layer.target.config))
        try:
            with machine_errors():
                link_parts(objects, library, layer.target.config, main, needed)
        except RuntimeError as error:
            return Outcome(MeasureErrorNo.COMPILE_HOST, last_line(error))
        return replace(part, path=str(library))

    def packing(self, layer: LayerTask, tactic: Tactic, target: TargetConfig) -> tvm.runtime.Module:
        """The module that packs a tactic's constants. See `measure.constants`."""
        if (key := (tactic.hash, host_triple(target))) not in self._packing:
            applied = self.applied(layer, tactic)
            functions = packing_functions(len(applied.func.params), applied.packers)
            plain = {"kind": "llvm", "mtriple": key[1], "opt-level": 1}
            self._packing[key] = compile_function(named_module(functions), plain, "", False)
        return self._packing[key]

    @functools.cached_property
    def stand_in(self) -> TacticCompiler:
        """A compiler for this CPU, to check what is meant for another."""
        local = TacticCompiler(
            replace(self.options, target="llvm", runner="local", cluster=None), self._graph
        )
        local.backends, local._applied = self.backends, self._applied
        return local


def _compile_here(
    backend: Backend,
    layer: LayerTask,
    func: tvm.tirx.PrimFunc,
    name: str,
    instruments: Sequence[object],
) -> Outcome:
    path, target = scratch_path(".o"), layer.target.config
    with calling(backend, layer):
        if type(backend).compile is Backend.compile:
            module = compile_function(func, target, name, False, instruments)
        else:
            module = backend.compile(layer, func, name)
        return Outcome(path=str(path), resources=save_part(module, target, path))


def _remove_parts(parts: dict[str, Outcome]) -> None:
    for part in parts.values():
        if part.path:
            remove_part(Path(part.path))


def _weights_are_cold(graph: Graph, device: Device) -> bool:
    """Whether the weights would leave the caches between calls. Much else needs the last one."""
    if not graph.constants or device.gpu:
        return False
    machine = Device(device.target).machine
    size = sum(data.nbytes for data in graph.constants.values())
    return size > max(machine.l3_bytes / 4, machine.l2_bytes * machine.cores)


def _runner_for(placement: Placement, device: Device) -> TimingRunner | None:
    runner = placement.runner
    if runner == "local":
        try:
            if not placement.cluster:
                require_runnable(device.target)
        except (DeviceError, TargetError):
            return None
        runner = placement.make_runner(device.cache)
    if not isinstance(runner, TimingRunner | None):
        raise UsageError(
            f"The runner is 'local', a LocalRunner, an RPCRunner or None, not {runner!r:.80}."
        )
    return runner
