"""Runners: check and time built programs."""

from __future__ import annotations

import math
import statistics
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from measure import host
from measure.local import KernelRunner, OutOfTime
from measure.outcome import MeasureErrorNo, Outcome

from ..errors import UsageError
from ..records.record import FAILURE_COST, MeasureInput, MeasureResult, Seconds
from ..tasks.task import Task
from .builder import BuildResult
from .checker import checker_for


class ProgramRunner:
    """The base of runners. Past `deadline`, a runner may return fewer results than inputs."""

    deadline = math.inf

    def run(
        self,
        measure_inputs: Sequence[MeasureInput],
        build_results: Sequence[BuildResult],
        verbose: int = 1,
    ) -> list[MeasureResult]:
        raise NotImplementedError


class LocalRunner(ProgramRunner):
    """Checks and times one program at a time, in a worker process.

    By default a program is timed for longer the nearer it is to the best, and its cost is the
    median. Given `number`, `repeat` or `min_repeat_ms`, every program is timed that way instead.
    """

    def __init__(
        self,
        timeout: float = 10,
        number: int | None = None,
        repeat: int | None = None,
        min_repeat_ms: int | None = None,
        cooldown_interval: float = 0.0,
        enable_cpu_cache_flush: bool = False,
        device: int = 0,
    ) -> None:
        if not timeout > 0 or any(count is not None and count < 1 for count in (number, repeat)):
            raise UsageError("A runner's timeout, number and repeat must be positive.")
        self.timeout, self.cooldown_interval, self.device = timeout, cooldown_interval, device
        self.enable_cpu_cache_flush = enable_cpu_cache_flush
        self._adaptive = (number, repeat, min_repeat_ms) == (
            None,
        ) * 3 and not enable_cpu_cache_flush
        self.number = 1 if enable_cpu_cache_flush else number or 3
        self.repeat = repeat or 1
        self.min_repeat_ms = 0 if enable_cpu_cache_flush else int(min_repeat_ms or 0)
        self._runner = KernelRunner(1)
        self._best: weakref.WeakKeyDictionary[Task, float] = weakref.WeakKeyDictionary()

    @property
    def cache(self) -> str:
        return "cold" if self.enable_cpu_cache_flush else "hot"

    def _runner_for(self, task: Task) -> KernelRunner:
        if self._runner.threads != task.threads:
            self._runner = KernelRunner(task.threads)
        return self._runner

    def _fixed_timing(self) -> dict[str, Any] | None:
        flush = "cache_flush_cpu_non_first_arg" if self.enable_cpu_cache_flush else ""
        counts = {"number": self.number, "repeat": self.repeat, "min_repeat_ms": self.min_repeat_ms}
        return None if self._adaptive else {**counts, "f_preproc": flush}

    def _trial(self, task: Task, built: BuildResult) -> MeasureResult:
        outcome, check = Outcome(MeasureErrorNo(built.error_no), built.error_msg), ""
        if not built.error_no:
            checker, best = checker_for(task), self._best.get(task, math.inf)
            outcome = self._runner_for(task).run(
                built.filename,
                checker.path,
                self.timeout,
                best=best,
                fixed=self._fixed_timing(),
                deadline=self.deadline,
            )
            if not outcome.error:
                self._best[task], check = min(best, statistics.fmean(outcome.costs)), checker.name
            time.sleep(self.cooldown_interval)
        return MeasureResult(
            outcome.costs or [FAILURE_COST],
            outcome.error,
            outcome.message,
            built.time_cost + outcome.seconds,
            time.time(),
            check=check,
            device=host.cpu_name(),
            cache=self.cache,
        )

    def _trials(self, tasks: Sequence[Task], builds: Sequence[BuildResult]) -> list[MeasureResult]:
        results = []
        try:
            for task, built in zip(tasks, builds, strict=True):
                results.append(self._trial(task, built))
        except OutOfTime:
            pass
        return results

    def run(
        self,
        measure_inputs: Sequence[MeasureInput],
        build_results: Sequence[BuildResult],
        verbose: int = 1,
    ) -> list[MeasureResult]:
        try:
            return self._trials([measured.task for measured in measure_inputs], build_results)
        finally:
            remove_files(build_results)

    def compare(
        self, task: Task, builds: Sequence[BuildResult], seconds: float
    ) -> list[MeasureResult]:
        """Check programs again, and time them in turns for about `seconds`."""
        self._best.pop(task, None)
        results = self._trials([task] * len(builds), builds)
        good = [
            (result, built)
            for result, built in zip(results, builds, strict=False)
            if result.is_good
        ]
        if good and self._adaptive:
            paths, cases = [built.filename for _, built in good], checker_for(task).path
            try:
                race = self._runner_for(task).race(
                    paths, cases, self.timeout, seconds, self.deadline
                )
            except OutOfTime:
                race = None
            if race is None:
                return []
            for (result, _), samples in zip(good, race, strict=True):
                result.costs = [Seconds(statistics.median(samples))]
        return results


def remove_files(builds: Sequence[BuildResult]) -> None:
    for built in builds:
        if built.filename:
            Path(built.filename).unlink(missing_ok=True)
