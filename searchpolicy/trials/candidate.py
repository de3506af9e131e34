"""Candidate: a program that has had its trial, and may become a task's kernel."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from searchpolicy.ir.schedule.steps import Rewrite, Step
from searchpolicy.records.ranking import Rank
from searchpolicy.records.record import MeasureInput, MeasureResult, Record, Seconds

from .runners.drift import KeptFile

_LEAD = 0.999  # Enough to show in the digits that a log keeps.


@dataclass(eq=False)
class Candidate:
    """A schedule or a tactic, and its result. One from a log has no `library` until it is built."""

    input: MeasureInput
    result: MeasureResult
    library: KeptFile | None = None

    scratch_bytes = 0

    @property
    def record(self) -> Record:
        return Record(self.input, self.result)

    @property
    def rank(self) -> Rank:
        return self.result.rank

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.input.state.transform_steps

    @property
    def is_rewritten(self) -> bool:
        """Whether its maths has another form, which may take fewer operations than are counted."""
        return Rewrite in map(type, self.steps)

    def with_result(self, result: MeasureResult) -> Candidate:
        return Candidate(self.input, result, self.library)

    def confirmed(self, costs: Sequence[float] | None = None) -> Candidate:
        """This candidate with a result that supersedes its own, with new times if there are any."""
        result = copy.copy(self.result)
        # Another machine's clock may have been ahead.
        result.confirmed, result.timestamp = True, max(time.time(), result.timestamp + 0.002)
        if costs is not None:
            result.costs, result.in_model, result.ranks_as = [*map(Seconds, costs)], False, 0.0
        return self.with_result(result)

    def keep_ahead_of(self, rivals: Iterable[Candidate | Record]) -> None:
        """Keep a winner first in the log, though its rivals' times are from a faster moment."""
        for rival in rivals:
            if _LEAD * rival.result.rank_cost < self.result.rank_cost:
                self.result.ranks_as = _LEAD * rival.result.rank_cost
