"""The rule that shares the keys of an attention with few queries among the threads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from cost_models.machine import Machine
from searchpolicy.codegen.sketches.predicates import (
    is_plain_reduction,
    may_inline,
    streamed_reads,
    wide_axes,
)
from searchpolicy.codegen.sketches.rule import APPLY, APPLY_AND_SKIP_REST, PASS, Branch, Rule
from searchpolicy.codegen.sketches.tiling import split_open
from searchpolicy.ir.definition.affine import element_step
from searchpolicy.ir.definition.expr import Load, Var, free_vars, itemsize
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject

from .lane_reductions import LaneReduction

_KEYS_A_TURN = 32  # Their values stay in the first cache while every tile reads them.


class _Stream(NamedTuple):
    """A product that reads an input once or nearly. `axis` picks the input's outermost rows."""

    stage_id: int
    read: Load
    axis: Var


def _streams(state: StateObject) -> Iterator[_Stream]:
    for stage_id, stage in enumerate(state.stages):
        if stage.has_loops and is_plain_reduction(state, stage_id):
            for read in streamed_reads(stage.compute):
                axis = read.indices[0] if read.indices else None
                is_input = state.stages[state.producer_of[read.tensor]].compute.is_input
                if is_input and isinstance(axis, Var) and axis.extent >= 2 * _KEYS_A_TURN:
                    yield _Stream(stage_id, read, axis)


class SharedKeys(Rule[Machine]):
    """Gives each thread some keys of all the heads, where positions are outermost in memory.

    A thread for each head would read strips of every row, which memory serves at half the speed.

    for h, s, d: S += Q * K[s, h, d]     ->    parallel s.0: for h: accumulate d ...
    ...                                        ...
    for h, d, s: Y += P * V[s, h, d]           parallel s.1: for s.0, h: accumulate s.2: Y.rf += ...
                                               for h, d, s.1: Y += Y.rf
    """

    def _products(self, state: StateObject) -> tuple[_Stream, _Stream] | None:
        """The product with the keys, and the later one with the values."""
        streams = [*_streams(state)]
        if len(streams) != 2:
            return None
        keys, values = streams
        first, second = (state.stages[stream.stage_id].compute for stream in streams)
        wide = wide_axes(state, values.stage_id)
        in_lanes = LaneReduction(self.device, self.settings).meet_condition(state, keys.stage_id)
        if keys.axis in first.axes and in_lanes and second.reduce_axes == (values.axis,) and wide:
            return (keys, values) if element_step(values.read, second.axes[wide[-1]]) == 1 else None
        return None

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        is_first = stage_id == len(state.stages) - 1 and not self.settings.has_custom_rules
        products = self._products(state) if is_first and self.device.cores > 1 else None
        if not products:
            return PASS
        _, read, axis = products[1]
        if axis.bound and self.device.is_cold:  # It is tuned on few keys, and must serve many.
            return APPLY_AND_SKIP_REST
        return APPLY if read.tensor.size * itemsize(read.dtype) > self.device.l2_bytes else PASS

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        products = self._products(state)
        assert products
        keys, values = products
        ((tiled, _),) = LaneReduction(self.device, self.settings).apply(state, keys.stage_id)
        new, stage = State(tiled), tiled.stages[keys.stage_id]
        rows = next(it for it in stage.iters if stage.axes_of(it.uid) == {keys.axis})
        new.reorder(keys.stage_id, [rows, *(it for it in stage.iters if it is not rows)])
        new.parallel(keys.stage_id, rows)
        new.prefetch(keys.stage_id)
        self._in_parts(new, values)
        return [(new.state_object, stage_id + 1)]

    def _in_parts(self, state: State, values: _Stream) -> None:
        """Sum a part of the terms on each thread. They take turns, so any length is shared out."""
        stage_id, wide = values.stage_id, wide_axes(state.state_object, values.stage_id)
        terms = state.stages[stage_id].iters[-1]
        state.rfactor(
            stage_id, state.split(stage_id, terms, [self.device.cores, _KEYS_A_TURN])[1], 0
        )
        stage = state.stages[stage_id]
        part, *outer, turns, terms = stage.iters
        unrolled = []
        for n in wide[:-1]:
            if stage.axes[n + 1] not in free_vars(values.read):
                outer[n], inner = split_open(state, stage_id, outer[n], 2)
                unrolled.append(inner)
        outer[wide[-1]], vectors, lanes = split_open(state, stage_id, outer[wide[-1]], 3)
        state.reorder(stage_id, [part, turns, *outer, terms, *unrolled, vectors, lanes])
        state.accumulate(stage_id, terms)
        for it in (*unrolled, vectors):
            state.unroll(stage_id, it)
        state.vectorize(stage_id, lanes)
        state.parallel(stage_id, part)
        state.prefetch(stage_id)
        now = state.state_object
        for source in (now.producer_of[tensor] for tensor in stage.compute.input_tensors):
            if may_inline(now, source) and {n for n, _ in now.readers[source]} == {stage_id}:
                state.compute_at(source, stage_id, turns)
