"""ProgramMeasurer: builds, runs and reports batches of trials, and keeps the score."""

from __future__ import annotations

import copy
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..records.record import MeasureInput, MeasureResult, Record, Seconds
from ..tasks.task import Task
from .builder import BuildResult, ProgramBuilder
from .callbacks import MeasureCallback
from .pace import KeptFile
from .runner import LocalRunner, ProgramRunner

FINALISTS = 6
_LEADERS_KEPT = 64


class ProgramMeasurer:
    def __init__(
        self,
        builder: ProgramBuilder,
        runner: ProgramRunner,
        callbacks: Sequence[MeasureCallback] | None,
        verbose: int,
        max_continuous_error: int | None = None,
    ) -> None:
        self.builder, self.runner, self.callbacks = builder, runner, list(callbacks or ())
        self.verbose = verbose
        self.max_continuous_error = max_continuous_error or 150
        self.deadline = math.inf  # On the clock of `time.monotonic`.
        self.trials = 0
        self.best_trial: int | None = None  # The index of the trial that set the best time.
        self.failures: Counter[str] = Counter()
        self.failure_examples: dict[str, Record] = {}
        self._errors_in_a_row = 0
        self._leaders: dict[Task, list[Record]] = {}
        self._files: dict[MeasureInput, KeptFile] = {}  # Of the leaders, for the final race.

    def leaders(self, task: Task) -> list[Record]:
        """The task's fastest schedules so far, fastest first."""
        return self._leaders.get(task, [])

    def rank(self, task: Task, records: Iterable[Record]) -> None:
        """Enter records as leaders. Each replaces any earlier one of its schedule."""
        by_steps = {r[0].state.transform_steps: r for r in (*self.leaders(task), *records)}
        good = sorted((r for r in by_steps.values() if r[1].is_good), key=lambda r: r[1].mean_cost)
        steadiest = sorted(good, key=lambda record: record[1].steady_cost)[:FINALISTS]
        self._leaders[task] = [r for n, r in enumerate(good) if n < _LEADERS_KEPT or r in steadiest]
        kept = {measured for leaders in self._leaders.values() for measured, _ in leaders}
        self._files = {measured: file for measured, file in self._files.items() if measured in kept}

    @contextmanager
    def _bounded(self) -> Iterator[None]:
        self.builder.deadline = self.runner.deadline = self.deadline
        try:
            yield
        finally:
            self.builder.deadline = self.runner.deadline = math.inf

    def measure(
        self, task: Task, policy: Any, inputs: Sequence[MeasureInput]
    ) -> list[MeasureResult]:
        """Results for the first inputs: all of them, unless the deadline passes."""
        results: list[MeasureResult] = []
        while len(results) < len(inputs):
            # A small first batch gets a checked kernel into the log early.
            size = self.builder.n_parallel * (4 if self.trials else 1)
            batch = inputs[len(results) : len(results) + size]
            finished = self._measure_batch(task, policy, batch)
            results += finished
            if len(finished) < len(batch):
                break
        return results

    def _measure_batch(
        self, task: Task, policy: Any, batch: Sequence[MeasureInput]
    ) -> list[MeasureResult]:
        results: list[MeasureResult] = []
        try:
            with self._bounded():
                for measured, built in zip(
                    batch, self.builder.build(batch, self.verbose), strict=False
                ):
                    finished = self._run(measured, built)
                    if not finished:
                        break
                    results += finished
        finally:  # Ctrl-C must not lose the trials that have finished.
            done = list(batch[: len(results)])
            files = dict(self._files)
            for record in zip(done, results, strict=True):
                self._files = dict(files)  # Ranking one result must not drop the files of the next.
                self._count(task, record)
            for callback in self.callbacks if results else ():
                callback.callback(policy, done, results)
        return results

    def _run(self, measured: MeasureInput, built: BuildResult) -> list[MeasureResult]:
        if isinstance(self.runner, LocalRunner) and os.path.isfile(built.filename):
            self._files[measured] = KeptFile(built.filename)
        return self.runner.run([measured], [built], self.verbose)

    def _count(self, task: Task, record: Record) -> None:
        measured, result = record
        leaders = self.leaders(task)
        if result.is_good:
            self._errors_in_a_row = 0
            if not leaders or result.steady_cost < min(r.steady_cost for _, r in leaders):
                self.best_trial = self.trials
        else:
            self._errors_in_a_row += 1
            self.failures[result.error_name] += 1
            self.failure_examples.setdefault(result.error_name, record)
        self.rank(task, [record])
        self.trials += 1
        if self.verbose >= 2 or (
            self.verbose and self._errors_in_a_row > self.max_continuous_error
        ):
            print(f"Trial {self.trials}: {result}\n{measured.state}", flush=True)

    def confirm(self, task: Task, policy: Any, seconds: float) -> None:
        """Time the finalists again, in turns, so that luck does not choose the winner.

        Whatever has a lower time on record than the winner then gets must race too.
        """
        runner, leaders = self.runner, self.leaders(task)
        if not isinstance(runner, LocalRunner) or len(leaders) < 2:
            return
        steadiest = sorted(leaders, key=lambda record: record[1].steady_cost)
        best = steadiest[0][1].steady_cost
        field = [m for m, r in steadiest[:FINALISTS] if r.steady_cost < 1.25 * best]
        to_beat = best * runner.slowdown(task)
        most = max(int(seconds / (3 * to_beat + 2e-3)), FINALISTS)
        for _ in range(3):
            lucky = [m for m, r in self.leaders(task) if r.mean_cost < to_beat and m not in field]
            field = [*field[: max(most - len(lucky), 2)], *lucky][:most]
            with self._bounded():
                raced = self._race(task, policy, field, seconds)
            if not raced or self.leaders(task)[0][0] is raced[0][0]:
                return
            field, to_beat = [measured for measured, _ in raced], 1.03 * raced[0][1].mean_cost

    def _race(
        self, task: Task, policy: Any, field: list[MeasureInput], seconds: float
    ) -> list[Record]:
        """Returns the new records, fastest first."""
        assert isinstance(self.runner, LocalRunner)
        earlier = dict(self.leaders(task))
        unbuilt = [measured for measured in field if measured not in self._files][:FINALISTS]
        failed = []
        for measured, built in zip(
            unbuilt, self.builder.build(unbuilt, self.verbose), strict=False
        ):
            for result in self._run(measured, built):
                if not result.is_good:
                    result.confirmed = True
                    failed.append((measured, result))
                    self._files.pop(measured, None)
        field = [measured for measured in field if measured in self._files]
        seconds = min(seconds, (self.deadline - time.monotonic()) / 2)
        paths = [self._files[measured].path for measured in field]
        race = self.runner.race(task, paths, seconds) if paths else None
        raced = []
        for measured, costs in zip(field, race or (), strict=False):
            result = copy.copy(earlier[measured])
            result.costs, result.confirmed = list(map(Seconds, costs)), True
            result.timestamp, result.slowdown = time.time(), self.runner.slowdown(task)
            raced.append((measured, result))
        self.supersede(task, policy, [*failed, *raced])
        return sorted(raced, key=lambda record: record[1].mean_cost)

    def supersede(self, task: Task, policy: Any, records: list[Record]) -> None:
        """Replace earlier results. These are not new trials."""
        self.rank(task, records)
        for callback in self.callbacks if records else ():
            callback.confirmed(policy, [r[0] for r in records], [r[1] for r in records])
