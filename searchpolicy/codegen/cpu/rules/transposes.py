"""The rule for an elementwise stage that reads across the rows of a tensor."""

from __future__ import annotations

from cost_models.machine import Machine
from searchpolicy.codegen.sketches.predicates import is_untouched
from searchpolicy.codegen.sketches.rule import APPLY, PASS, Branch, Rule
from searchpolicy.ir.definition.affine import element_step
from searchpolicy.ir.definition.graph import Op
from searchpolicy.ir.schedule.packs import packable_reads
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject

_SHORTEST_SIDE = 8
# A block's sides in the source's rows and in the result's, and whether it moves along the former.
_BLOCKS = ((8, 8, False), (16, 8, True), (16, 16, True))


def _crossing(op: Op) -> tuple[int, int, list[int]] | None:
    """An earlier axis, the last, and the reads that are adjacent along the first of these."""
    wide = [n for n, axis in enumerate(op.axes) if axis.extent > 1]
    if op.reducer or len(wide) < 2 or any(axis.bound for axis in op.axes):
        return None
    for along in reversed(wide[:-1]):
        sides = op.axes[along], op.axes[wide[-1]]
        steps = {n: [element_step(op.reads[n], a) or 0 for a in sides] for n in packable_reads(op)}
        reads = [n for n, (first, last) in steps.items() if first == 1 and last > 2]
        if reads and min(side.extent for side in sides) >= _SHORTEST_SIDE:
            return along, wide[-1], reads
    return None


class TransposedBlocks(Rule[Machine]):
    """Turns small blocks of the source in registers, so that loads and stores are whole vectors.

    for i, j: Y[i, j] = X[j, i]      ->    for i.0, j.0
                                             pack X
                                             for i.1: vectorize j.1: Y = X.packed
    """

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        stage = state.stages[stage_id]
        fits = is_untouched(stage) and not stage.location and _crossing(stage.compute)
        return APPLY if fits else PASS

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        stage, branches = state.stages[stage_id], []
        crossing = _crossing(stage.compute)
        assert crossing
        along, last, reads = crossing
        others = [it for n, it in enumerate(stage.iters) if n not in (along, last)]
        for height, width, follows_source in _BLOCKS:
            new = State(state)
            down, rows = new.split(stage_id, stage.iters[along], [height])
            across, lanes = new.split(stage_id, stage.iters[last], [width])
            blocks = [across, down] if follows_source else [down, across]
            new.reorder(stage_id, [*others, *blocks, rows, lanes])
            for read in reads:
                new.pack(stage_id, read, stage_id, blocks[-1])
            new.vectorize(stage_id, lanes)
            branches.append((new.state_object, stage_id - 1))
        return branches
