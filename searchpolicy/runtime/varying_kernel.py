"""VaryingKernel: one size varies at run time. Each part of its range has its own schedule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from searchpolicy.codegen.cpu.lowering.edges import edges_of
from searchpolicy.codegen.cpu.lowering.functions import lower_varying
from searchpolicy.ir.definition.graph import Definition
from searchpolicy.ir.definition.sizing import SizeRange
from searchpolicy.ir.schedule.bounds import infer_bounds
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.records.check import Lengths
from searchpolicy.records.record import Record
from searchpolicy.support.formatting import duration
from searchpolicy.tasks.task import Task

from .kernel import Kernel
from .manifest import LayerFacts


@dataclass(frozen=True)
class Winner:
    """The best record at the top of a part. `state` has its steps, over the whole part."""

    part: SizeRange
    task: Task
    record: Record
    state: StateObject

    @property
    def lengths(self) -> Lengths:
        """What its record's check gains, once the code for all these lengths has passed."""
        return Lengths(self.part.low, self.part.high)

    @property
    def is_checked(self) -> bool:
        return self.lengths in self.record.result.checked

    def awkward_lengths(self) -> list[int]:
        """The ends, and the shortest length that reaches each version of a partial tile."""
        low, high = self.part.low, self.part.high
        lengths = {low, high, min(low + 2, high) | 1}
        for stage_id, bounds in infer_bounds(self.state).items():
            for edge in edges_of(self.state.stages[stage_id], bounds):
                lengths |= {low + (end - low) % edge.width for end in (*edge.ends, 0)}
        return sorted(length for length in lengths if length <= high)


class VaryingKernel(Kernel):
    """A kernel that picks a schedule by the size of its arguments.

    `times` has the seconds that were measured at each length that it was tuned at. `seconds`,
    `task` and `state` are those of the longest.
    """

    def __init__(self, sizing: SizeRange, whole: Definition, winners: Sequence[Winner]) -> None:
        self.winners = sorted(winners, key=lambda winner: winner.part.high)
        self.sizes = {sizing.name: (sizing.low, sizing.high)}
        self.times = {w.part.high: w.record.result.mean_cost for w in self.winners}
        func = lower_varying(sizing, whole, {w.part: w.state for w in self.winners})
        top = self.winners[-1]
        self._adopt(top.task, top.record, func, whole, sizing)

    def __repr__(self) -> str:
        times = ", ".join(f"{duration(seconds)} at {n}" for n, seconds in self.times.items())
        return f"VaryingKernel({self._signature}; measured at {times})"

    def _layer_facts(self) -> tuple[LayerFacts, ...]:
        return tuple(
            self._facts_of(w.task, w.record, f" at {w.part.name} = {w.part.high}")
            for w in self.winners
        )

    def source(self, view: str = "loops") -> str:
        if view != "loops":
            return super().source(view)
        return "\n".join(
            f"{w.part.name} from {w.part.low} to {w.part.high}:\n{w.record.input.state}"
            for w in self.winners
        )
