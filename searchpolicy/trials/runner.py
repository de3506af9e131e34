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
from ..records.record import FAILURE_COST, MeasureInput, MeasureResult
from ..tasks.task import Task
from .builder import BuildResult
from .checker import checker_for
from .pace import Pace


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
        self._paces: weakref.WeakKeyDictionary[Task, Pace] = weakref.WeakKeyDictionary()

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
        pace = self._paces.setdefault(task, Pace())
        if not built.error_no:
            checker = checker_for(task)
            outcome = self._runner_for(task).run(
                built.filename,
                checker.path,
                self.timeout,
                best=pace.best,
                anchor=pace.anchor,
                fixed=self._fixed_timing(),
                deadline=self.deadline,
            )
            if not outcome.error:
                pace.note(built.filename, statistics.fmean(outcome.costs), outcome.anchor_seconds)
                check = checker.name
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
            slowdown=pace.slowdown,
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

    def race(self, task: Task, paths: list[str], seconds: float) -> list[list[float]] | None:
        """The costs of programs that are already checked, timed in turns for about `seconds`."""
        runner, cases = self._runner_for(task), checker_for(task).path
        try:
            if self._adaptive:
                race = runner.race(paths, cases, self.timeout, seconds, self.deadline)
                return race and [[statistics.median(samples)] for samples in race]
            options: dict[str, Any] = {"fixed": self._fixed_timing(), "deadline": self.deadline}
            outcomes = [runner.run(path, cases, self.timeout, **options) for path in paths]
        except OutOfTime:
            return None
        return None if any(o.error for o in outcomes) else [list(o.costs) for o in outcomes]

    def slowdown(self, task: Task) -> float:
        return self._paces.get(task, Pace()).slowdown


def remove_files(builds: Sequence[BuildResult]) -> None:
    for built in builds:
        if built.filename:
            Path(built.filename).unlink(missing_ok=True)
