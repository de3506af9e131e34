"""The rule that runs attention a block of queries at a time, with the queries in the lanes."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from cost_models.machine import Machine
from searchpolicy.codegen.sketches.rewrite_rule import RewriteRule
from searchpolicy.codegen.sketches.rule import Branch
from searchpolicy.codegen.sketches.tiling import fuse_all, split_open
from searchpolicy.ir.definition.expr import free_vars, is_float, itemsize, loads
from searchpolicy.ir.definition.graph import Op
from searchpolicy.ir.rewrites.attention import Attention, find_attention
from searchpolicy.ir.rewrites.masks import GUARD
from searchpolicy.ir.rewrites.online_softmax import Role, Skipping
from searchpolicy.ir.schedule.packs import packable_reads
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.ir.schedule.steps import Rewrite

_FEWEST_KEYS = 16
_VECTORS = (2, 3, 4, 6, 8)  # Of a block of queries. Each can be cut into good register tiles.
_MOST_QUERIES, _BLOCKS_TRIED = 96, 2
_RELOADING = 0.2  # What it costs to stream the keys and values, beside their use on one vector.
_MOST_COST = 1.5
_LONGER = 4
_KEYS_A_BLOCK = 256
_PARALLEL_POINTS = 1 << 18
_IN_PARTS = (Role.DOTS, Role.PEAK, Role.POWER, Role.TOTAL, Role.MIXED, Role.BIAS)


class QueryBlocks(RewriteRule[Machine]):
    """Rewrites attention as an online softmax, and gives its stages their places and tiles.

    parallel h, i.0
      pack Q
      for each block of keys that is not dead         one, if all the scores fit the second cache
        dots, peak, power, total, mixed               vectors along the queries
      join the blocks, and divide
    """

    def _attention(self, state: StateObject) -> tuple[int, Attention] | None:
        assert state.definition
        constants = {state.definition.arguments[n] for n in self.settings.constants}
        for stage_id, stage in enumerate(state.stages):
            if found := find_attention(state.definition, stage.compute):
                reads = loads(found.queries, found.keys, found.values)
                is_plain = all(is_float(r.dtype) and r.tensor not in constants for r in reads)
                has_many = found.query.extent >= 2 * self._lanes(found)
                if is_plain and has_many and found.key.extent >= _FEWEST_KEYS:
                    return stage_id, found
        return None

    def _lanes(self, found: Attention) -> int:
        return self.device.lanes(itemsize(found.mixed.dtype))

    def _cost(self, found: Attention, queries: int) -> float:
        """Roughly, the work with such blocks over the work that is needed."""
        longer = _LONGER if _serves_longer(found) else 1
        count, cores = found.query.extent * longer, self.device.cores
        blocks = (count + queries / 2) / queries if found.query.bound else -(-count // queries)
        tasks = prod(axis.extent for axis in found.batch) * -(-count // queries)
        idle = blocks * queries / count * -(-tasks // cores) * cores / tasks
        ragged = queries / (found.key.extent * longer) if found.dead_keys else 0
        return idle * (1 + ragged + _RELOADING * self._lanes(found) / queries)

    def offers(self, state: StateObject) -> Iterator[Rewrite]:
        if not (match := self._attention(state)):
            return
        stage_id, found = match
        sizes = (n * self._lanes(found) for n in _VECTORS)
        best = sorted((n for n in sizes if n <= _MOST_QUERIES), key=lambda n: self._cost(found, n))
        for queries in best[:_BLOCKS_TRIED]:
            count = found.key.extent
            held = 2 * queries * count * itemsize(found.mixed.dtype)
            keys = -(-count // -(-count // _KEYS_A_BLOCK))
            if _serves_longer(found):
                keys = _KEYS_A_BLOCK
            elif found.key.bound or held <= self.device.l2_bytes // 4:
                keys = 0
            options = (queries, keys, int(Skipping.needed_by(found)))
            yield Rewrite(stage_id, "online_softmax", options)

    def is_always_better(self, state: StateObject) -> bool:
        """Where it skips much, or whole rows of scores would leave the cache."""
        match, queries = self._attention(state), next(self.offers(state)).options[0]
        assert match
        found, lanes = match[1], self._lanes(match[1])
        row_bytes = 2 * found.key.extent * itemsize(found.mixed.dtype)
        is_long = _serves_longer(found) or row_bytes * _VECTORS[-1] * lanes > self.device.l2_bytes
        skips = found.dead_keys and 2 * found.query.extent >= max(found.key.extent, 8 * queries)
        return bool(is_long or skips) and self._cost(found, queries) < _MOST_COST

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        return [(self.scheduled(form), last) for form, last in super().apply(state, stage_id)]

    def scheduled(self, form: StateObject) -> StateObject:
        state, ops = State(form), [stage.compute for stage in form.stages]
        ids = {op.tag: n for n, op in enumerate(ops)}
        host, dots = ids[Role.RESULT], ops[ids[Role.DOTS]]
        block = self._in_blocks(state, host, ops[ids.get(Role.SUMS, ids[Role.MIXED])], dots)
        for n, op in enumerate(ops):
            if op.tag == Role.SCORES:
                state.compute_inline(n)
            elif op.tag == GUARD and op.axes:
                each = state.split(n, state.stages[n].iters[-1], [1])[0]
                for tensor in op.input_tensors:
                    state.compute_at(form.producer_of[tensor], n, each)
            elif op.tag in tuple(Role) and n != host and not _is_shared(op, dots):
                if op.reducer:
                    self._tile(state, n)
                if op.tag in _IN_PARTS and (parts := ids.get(Role.PARTS)):
                    state.compute_at(n, parts, state.stages[parts].iters[-3])
                else:
                    state.compute_at(n, host, state.stages[host].iters[block])
        for read_id in packable_reads(dots):
            if dots.axes[-1] in free_vars(dots.reads[read_id]):
                state.pack(ids[Role.DOTS], read_id, host, state.stages[host].iters[block])
        return state.state_object

    def _in_blocks(self, state: State, host: int, sums: Op, dots: Op) -> int:
        """Give the result a loop over the blocks of queries. Returns that loop's position."""
        stage = state.stages[host]
        read = next(read for read in stage.compute.reads if read.tensor is sums.outputs[0])
        (query,), channel = free_vars(read.indices[-2]), read.indices[-1]
        loops = dict(zip(stage.axes, stage.iters, strict=True))
        outer = [it for axis, it in loops.items() if axis not in (query, channel)]
        block, loops[query] = state.split(host, loops[query], [dots.axes[-1].extent])
        inner = [it for axis, it in loops.items() if axis in (query, channel)]
        state.reorder(host, [*outer, block, *inner])
        if self.device.cores == 1 or dots.outputs[0].size * dots.reduction_size < _PARALLEL_POINTS:
            return len(outer)
        state.parallel(host, fuse_all(state, host, [*outer, block]))
        return 0

    def _tile(self, state: State, stage_id: int) -> None:
        """Keep a reduction's results in registers: whole vectors, for some rows if it has them."""
        stage = state.stages[stage_id]
        op, (*outer, terms) = stage.compute, stage.iters
        width = self.device.lanes(itemsize(op.outputs[0].dtype))
        if op.tag not in (Role.DOTS, Role.MIXED, Role.SUMS):
            straight = state.split(stage_id, outer.pop(), [width])
        else:
            along, across = outer.pop(), outer.pop()
            if op.tag == Role.SUMS or op.axes[-1].extent % width:
                along, across = across, along
            rows, row = split_open(state, stage_id, across, 2)
            columns, *vectors = state.split(stage_id, along, [None, width])
            straight = [row, *vectors]
            if op.tag == Role.MIXED:
                some_terms, terms = split_open(state, stage_id, terms, 2)
                outer += [some_terms, columns, rows]
            else:
                outer += [rows, columns]
        state.reorder(stage_id, [*outer, terms, *straight])
        state.accumulate(stage_id, terms)
        for it in straight[:-1]:
            state.unroll(stage_id, it)
        state.vectorize(stage_id, straight[-1])


def _serves_longer(found: Attention) -> bool:
    """Whether it is tuned for the top of a length that varies, which calls may far exceed."""
    return found.key.bound is not None and found.key.extent > _KEYS_A_BLOCK


def _is_shared(op: Op, dots: Op) -> bool:
    """Whether it is a mask that several heads read, and whose copy is no larger than its source."""
    size = op.outputs[0].size
    is_small = size <= 2 * max(tensor.size for tensor in op.input_tensors)
    return op.tag == Role.BIAS and is_small and len(op.axes) < len(dots.axes)
