"""What all the schedules of one sketch have in common."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from searchpolicy.ir.definition.expr import Hole, Var, itemsize
from searchpolicy.ir.schedule.loops import PLAIN, Kind, Location
from searchpolicy.ir.schedule.preparing import prepared_stages, prepared_tensors
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.support.errors import ScheduleError

from .work import Operand, Widening, Work, body_work, operands_of, unpacking_work


@dataclass(frozen=True)
class Slot:
    """One loop, or one piece of a fused loop. `closes` marks a loop's last piece."""

    stage_id: int
    position: int
    uid: int
    spatial: bool
    closes: bool


def axis_hole(number: int) -> Hole:
    """Stands for the extent that a stage's axis has once the stage is placed."""
    return Hole(-1, number)


class StageOutline:
    """One stage of a sketch. Its `slots` are all those of its last reader, then its own.

    So a place for the stage, or for a pack, is a depth: the number of slots that enclose it.
    """

    def __init__(self, state: StateObject, stage_id: int, parent: StageOutline | None) -> None:
        self.state, self.stage_id, self.parent = state, stage_id, parent
        self.stage = stage = state.stages[stage_id]
        inner = []
        for position, it in enumerate(stage.iters):
            pieces = stage.pieces(it.uid)
            for uid in pieces:
                spatial = stage.kinds[uid] in (Kind.SPATIAL, Kind.SPECIAL)
                inner.append(Slot(stage_id, position, uid, spatial, uid == pieces[-1]))
        self.first = len(parent.slots) if parent else 0
        self.slots: list[Slot] = [*(parent.slots if parent else ()), *inner]
        self.inner = inner  # The slots of its own loops.
        self.spatial = np.array([slot.spatial for slot in self.slots], bool)
        sized = [any(axis.bound for axis in stage.axes_of(slot.uid)) for slot in inner]
        # Which slots run along an axis whose length varies at run time.
        self.sized: np.ndarray = np.array([*(parent.sized if parent else ()), *sized], bool)
        self.positions = np.array([slot.position for slot in inner], int)
        self.marks = np.array([stage.iters[slot.position].annotation for slot in inner], int)
        # The annotations that the sketch gives to all the slots.
        self.bindings: np.ndarray = np.concatenate(
            [parent.bindings if parent else [], self.marks]
        ).astype(int)
        self.is_shared = stage.compute.outputs[0].scope.startswith("shared")

        self.extents = stage.extents([axis_hole(n) for n in range(len(stage.axes))])
        variables = {slot.uid: Var(stage.names[slot.uid]) for slot in inner}
        self.slot_of = {variables[slot.uid]: self.first + n for n, slot in enumerate(inner)}
        self.axis_values = stage.axis_values(self.extents, variables)

        self.depth = self.depth_of(stage.location)
        self.bindings[self.depth : self.first] = PLAIN
        self.packs = {read_id: self.depth_of(location) for read_id, location in stage.packs}

    def depth_of(self, location: Location | None) -> int:
        if location is None:
            return 0
        place = self.state.resolve(location)
        for depth, slot in enumerate(self.slots, 1):
            if slot.closes and (slot.stage_id, slot.position) == place:
                return depth
        raise ScheduleError(f"{self.stage.name} is placed in a loop that its reader is not inside.")

    @cached_property
    def operands(self) -> list[Operand]:
        return operands_of(self.state, self.stage_id)

    @cached_property
    def prepared_bytes(self) -> int:
        """The size of what the kernel reads of stages that are computed ahead."""
        if self.parent:
            return self.parent.prepared_bytes
        packs = prepared_tensors(self.state).values()
        return sum(max(t.size * itemsize(t.dtype) for t in tensors) for tensors in packs)

    @cached_property
    def work(self) -> Work:
        return body_work(self.stage.compute, self.state.vector_math)

    @cached_property
    def unpacking(self) -> list[Widening]:
        return unpacking_work(self.stage, self.state.vector_math)


def outline_of(state: StateObject) -> dict[int, StageOutline]:
    """The stages that have loops in the kernel, by id, consumers first."""
    stages: dict[int, StageOutline] = {}
    ahead = prepared_stages(state)
    for stage_id, stage in reversed(list(enumerate(state.stages))):
        if stage.has_loops and stage_id not in ahead:
            readers = [] if state.is_argument(stage_id) else state.readers[stage_id]
            parent = stages[max(reader for reader, _ in readers)] if readers else None
            stages[stage_id] = StageOutline(state, stage_id, parent)
    return stages
