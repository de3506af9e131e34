"""Time each layer's finalists where they will run: in the model, between the other layers.

Alone, a layer finds its weights and its input in other caches than it does in the model.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from measure.workers import scratch_path
from searchpolicy.graph.backends.scheduled import SearchBackend, as_config
from searchpolicy.graph.graph import Graph
from searchpolicy.graph.points import Equation, solved, tuned_extents
from searchpolicy.graph.programs.linking import Linker
from searchpolicy.graph.tactics.compiler import Choice
from searchpolicy.graph.tactics.listing import tactic_of
from searchpolicy.ir.definition.sizing import Point
from searchpolicy.support import progress
from searchpolicy.support.errors import ScheduleError, TuningError
from searchpolicy.tasks.task import Task
from searchpolicy.trials.candidate import Candidate
from searchpolicy.trials.checker import NAIVE_TIMEOUT
from searchpolicy.trials.retiming import Groups, Times, retime
from searchpolicy.tuning.run import TuningRun

from .checking import ModelCheck

_ESTIMATED = 12


def _link(linker: Linker, picks: Mapping[Task, Candidate], library: Path) -> None:
    compiler, tactics = linker.compiler, {}
    search = compiler.backends[SearchBackend.name]
    for first, *_ in linker.graph.layer_groups.values():
        layer = compiler.extract(first)
        config = as_config(picks[layer.task].input.state)
        tactics[first.identity] = tactic_of(compiler, layer, search, config)
    choices = [
        Choice(layer, compiler.blank_entry(layer), tactics[layer.identity])
        for layer in linker.graph.layers
    ]
    linker.link(choices, library, for_timing=True)


def tuning_calls(graph: Graph, usual: Point) -> list[tuple[Point, list[int]]]:
    """Few points, each with the numbers of the layers that have their tuned shapes there.

    Only at those shapes is a layer's time in the model a time of its task. Fixed layers have them
    at any point, and are timed at the first.
    """
    if not graph.sizing:
        return [(usual, [*range(len(graph.layers))])]
    extents = [tuple(tuned_extents(layer)) for layer in graph.layers]
    calls: list[list[Equation]] = []
    places = {}
    for equations in sorted(dict.fromkeys(extents), key=len, reverse=True):
        for n, shared in enumerate([*calls, []]):
            if solved(graph.sizing, [*shared, *equations]):
                calls[n : n + 1], places[equations] = [[*dict.fromkeys([*shared, *equations])]], n
                break
    return [
        (
            solved(graph.sizing, shared) or usual,
            [n for n, e in enumerate(extents) if places.get(e) == at],
        )
        for at, shared in enumerate(calls)
    ]


def _time_in_model(linker: Linker, finalists: Groups, check: ModelCheck, seconds: float) -> Times:
    """Profile several builds of the model in turns. The n-th has each task's n-th finalist."""
    compiler, calls = linker.compiler, tuning_calls(linker.graph, check.timed_point)
    assert compiler.runner
    tasks = [compiler.extract(layer).task for layer in linker.graph.layers]
    builds = [
        {task: group[n % len(group)] for task, group in finalists.items()}
        for n in range(max(map(len, finalists.values())))
    ]
    libraries = [scratch_path(".so") for _ in builds]
    found = np.full((len(builds), len(tasks)), np.nan)
    with suppress(TuningError), ExitStack() as stack:  # The build will then say what is wrong.
        for picks, library in zip(builds, libraries, strict=True):
            stack.callback(library.unlink, missing_ok=True)
            _link(linker, picks, library)
        paths, share = [*map(str, libraries)], seconds / max(len(calls), 1)
        with compiler.runner.holding(linker.task.device) as device:
            for point, numbers in calls:
                inputs = check.timed if point == check.timed_point else check.inputs_at(point)
                if profiles := device.profile(paths, inputs.path, NAIVE_TIMEOUT, share, len(tasks)):
                    found[:, numbers] = np.array(profiles)[:, numbers]
    times: Times = {}
    for picks, profile in zip(builds, found, strict=True):
        for task, candidate in picks.items():
            own = profile[np.array([other is task for other in tasks]) & ~np.isnan(profile)]
            if own.size:
                mean = max(float(own.mean()), 1e-9)
                times[candidate] = min([mean], times.get(candidate, [np.inf]))
    return times


def _best_estimated(run: TuningRun) -> Candidate:
    """The estimate counts what no timing of a lone layer shows: data in other cores' caches."""

    def estimate(candidate: Candidate) -> float:
        with suppress(ScheduleError):
            state = run.task.compute_dag.replay(candidate.input.state)
            return run.task.generator_of(state).estimate(state)
        return np.inf

    return min(run.leaders[:_ESTIMATED], key=estimate)


@progress.phase("timing the finalists in the model")
def confirm_in_model(
    linker: Linker, runs: Sequence[TuningRun], check: ModelCheck, count: int, seconds: float
) -> None:
    """Time `count` finalists of each layer's run on the check's inputs, and log the winners."""
    if not all(run.best for run in runs):
        return
    winners = retime(
        {run.task: run.leaders for run in runs},
        lambda finalists: _time_in_model(linker, finalists, check, seconds),
        count=count,
        in_model=True,
        favourites=[*map(_best_estimated, runs)] if count > 1 else (),
    )
    for run in runs:
        for old in winners.keys() & run.leaders:
            measured, result = winners[old].record
            result.loops = str(measured.state)
            for callback in run.measurer.callbacks:
                callback.confirmed(run.policy, [measured], [result])
