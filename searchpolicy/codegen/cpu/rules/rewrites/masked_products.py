"""Where a product is worth cutting down to its live tiles, or to one half."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from cost_models.machine import Machine
from searchpolicy.codegen.cpu.features.skipping import live_share
from searchpolicy.codegen.sketches.predicates import needs_tiling
from searchpolicy.codegen.sketches.rewrite_rule import RewriteRule
from searchpolicy.ir.definition.expr import free_vars, loads
from searchpolicy.ir.definition.flops import count_points
from searchpolicy.ir.rewrites.symmetric import mirrored_axis
from searchpolicy.ir.schedule.replay import apply
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.ir.schedule.steps import Rewrite
from searchpolicy.support.errors import ScheduleError

_MOST_LIVE = 0.8
_SHORTEST = 32  # Along a shorter axis, such as a window's, few whole tiles are dead.
_FEWEST_POINTS, _MANY_POINTS = 1 << 15, 1 << 21
_FEWEST_TERMS, _MANY_TERMS = 8, 96
_FEWEST_VECTORS, _MANY_VECTORS = 3, 12  # Along a side of a symmetric result.


class DeadTiles(RewriteRule[Machine]):
    """Leaves out the tiles of a triangular or banded product that add nothing, or are not read."""

    def offers(self, state: StateObject) -> Iterator[Rewrite]:
        assert state.definition
        constants = {state.definition.arguments[n] for n in self.settings.constants}
        for stage_id, op in enumerate(stage.compute for stage in state.stages):
            if not (op.reducer and needs_tiling(op) and count_points(op) >= _FEWEST_POINTS):
                continue
            with suppress(ScheduleError):
                marked = apply(state, step := Rewrite(stage_id, "dead_tiles"))
                new = marked.stages[marked.producer_of[op.outputs[0]]].compute
                # Constants must be packed alike for all of a size's range, or be read only once.
                changes_terms = new.guards or new.body != op.body or op.where
                if changes_terms and constants.intersection(op.input_tensors):
                    continue
                along = free_vars(*(live.slack for live in new.live)) & {*new.all_axes}
                along -= free_vars(*loads(*(live.slack for live in new.live)))
                if live_share(new) <= _MOST_LIVE and all(a.extent >= _SHORTEST for a in along):
                    yield step
                    return

    def is_always_better(self, state: StateObject) -> bool:
        ops = (state.stages[step.stage_id].compute for step in self.offers(state))
        return all(count_points(op) >= _MANY_POINTS for op in ops)


class Symmetric(RewriteRule[Machine]):
    """Computes half of a Gram matrix, a covariance or a table of distances."""

    def _pays(self, state: StateObject, stage_id: int, terms: int, vectors: int) -> bool:
        op = state.stages[stage_id].compute
        return op.reduction_size >= terms and op.axes[-1].extent >= vectors * self.device.lanes(4)

    def offers(self, state: StateObject) -> Iterator[Rewrite]:
        assert state.definition
        for stage_id, op in enumerate(stage.compute for stage in state.stages):
            if op.axes and self._pays(state, stage_id, _FEWEST_TERMS, _FEWEST_VECTORS):
                if mirrored_axis(state.definition, op):
                    yield Rewrite(stage_id, "symmetric")
                    return

    def is_always_better(self, state: StateObject) -> bool:
        offers = self.offers(state)
        return all(self._pays(state, step.stage_id, _MANY_TERMS, _MANY_VECTORS) for step in offers)
