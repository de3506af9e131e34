"""Baseline: the naive build, which a run's winner has to beat."""

from __future__ import annotations

from functools import cached_property

from searchpolicy.ir.definition.flops import count_points
from searchpolicy.records.record import MeasureInput
from searchpolicy.tasks.task import Task
from searchpolicy.trials.builder import BuildResult, LocalBuilder, ProgramBuilder
from searchpolicy.trials.candidate import Candidate
from searchpolicy.trials.checker import naive_build_fits
from searchpolicy.trials.runners.drift import KeptFile
from searchpolicy.trials.runners.timing import TimingRunner
from searchpolicy.trials.verification import built_library

# Plain loops take at least this long for a point, even where LLVM vectorises them.
_LEAST_SECONDS_A_POINT = 2e-11


class Baseline:
    """The task's definition with no schedule. It is no trial, and counts against no budget."""

    def __init__(self, task: Task, builder: ProgramBuilder, runner: TimingRunner) -> None:
        self._input, self._runner = MeasureInput(task, task.compute_dag.init_state), runner
        self._builder = LocalBuilder(1, 1, getattr(builder, "build_func", "default"))

    @cached_property
    def library(self) -> KeptFile | None:
        return built_library(self._builder, self._input)

    def may_beat(self, seconds: float) -> bool:
        definition = self._input.task.compute_dag.definition
        points = sum(map(count_points, definition.ops))
        return seconds > points * _LEAST_SECONDS_A_POINT and naive_build_fits(definition)

    def measure(self) -> Candidate | None:
        """Check and time it as a trial is. None if it fails, or is stopped as hopeless."""
        if self.library is None:
            return None
        copy = KeptFile(self.library.path)  # A runner removes what it has run.
        (result,) = self._runner.run([self._input], [BuildResult(copy.path, (), 0, "", 0)], 0)
        result.baseline = True
        return Candidate(self._input, result, self.library) if result.is_good else None
