"""ProgramMeasurer: builds, runs and reports batches of trials, and keeps the score."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..records.record import MeasureInput, MeasureResult, Record
from ..tasks.task import Task
from .builder import ProgramBuilder
from .callbacks import MeasureCallback
from .runner import LocalRunner, ProgramRunner, remove_files

FINALISTS = 6
# A candidate this close to the best may have lost by luck alone.
CONTENDER_RATIO = 1.15
_LEADERS_KEPT = 32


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

    def leaders(self, task: Task) -> list[Record]:
        """The task's fastest schedules so far, fastest first."""
        return self._leaders.get(task, [])

    def rank(self, task: Task, records: Iterable[Record]) -> None:
        """Enter records as leaders. Each replaces any earlier one of its schedule."""
        by_steps = {r[0].state.transform_steps: r for r in (*self.leaders(task), *records)}
        good = sorted((r for r in by_steps.values() if r[1].is_good), key=lambda r: r[1].mean_cost)
        self._leaders[task] = good[:_LEADERS_KEPT]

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
                    finished = self.runner.run([measured], [built], self.verbose)
                    if not finished:
                        break
                    results += finished
        finally:  # Ctrl-C must not lose the trials that have finished.
            done = list(batch[: len(results)])
            for record in zip(done, results, strict=True):
                self._count(task, record)
            for callback in self.callbacks if results else ():
                callback.callback(policy, done, results)
        return results

    def _count(self, task: Task, record: Record) -> None:
        measured, result = record
        leaders = self.leaders(task)
        if result.is_good:
            self._errors_in_a_row = 0
            if not leaders or result.mean_cost < leaders[0][1].mean_cost:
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
        """Time the finalists again, in turns, until the leader is one that has been."""
        if not isinstance(self.runner, LocalRunner):
            return
        settled: set[Any] = set()
        for attempt in range(4):
            leaders = self.leaders(task)
            if len(leaders) < 2 or leaders[0][0].state.transform_steps in settled:
                return
            ceiling = leaders[0][1].mean_cost * CONTENDER_RATIO
            inputs = [m for m, result in leaders if result.mean_cost <= ceiling][:FINALISTS]
            if attempt:  # The machine has slowed down: race those left out against the winner.
                winner = next(m for m, _ in leaders if m.state.transform_steps in settled)
                inputs = [winner, *(m for m in inputs if m.state.transform_steps not in settled)]
            with self._bounded():
                builds = self.builder.build(inputs, self.verbose)
                try:
                    share = min(seconds / (1 + attempt), (self.deadline - time.monotonic()) / 2)
                    results = self.runner.compare(task, builds, share)
                finally:
                    remove_files(builds)
            if len(results) < len(inputs):
                return
            for measured, result in zip(inputs, results, strict=True):
                result.confirmed = True
                settled.add(measured.state.transform_steps)
            self.rank(task, zip(inputs, results, strict=True))
            for callback in self.callbacks:
                callback.confirmed(policy, inputs, results)
            if not any(result.is_good for result in results):
                return
