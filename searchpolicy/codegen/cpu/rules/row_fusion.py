"""Rules that run a chain of reductions a few rows at a time, while those rows are in cache."""

from __future__ import annotations

from math import lcm, prod

from cost_models.machine import Machine
from searchpolicy.codegen.sketches.predicates import (
    is_strictly_inlinable,
    is_untouched,
    may_inline,
    needs_tiling,
    streamed_reads,
)
from searchpolicy.codegen.sketches.rule import APPLY, APPLY_AND_SKIP_REST, PASS, Branch, Rule
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import Const, Expr, Load, Var, free_vars, is_op
from searchpolicy.ir.definition.flops import count_points
from searchpolicy.ir.rewrites.folds import GATHERING
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject

from .lane_reductions import vector_tiles

# For each row axis of the host, by number, the axis of a stage that runs along with it.
Rows = dict[int, Var]
_ROWS_A_THREAD = 4  # With fewer, the threads may be better used inside each stage.
_ROWS_A_TILE = 8


def _group_size(index: Expr, axis: Var) -> int | None:
    """1 if the index is `axis`, and `n` if it is `axis // n`, as in a group norm."""
    plain = Affine.of(index).expr()
    if is_op(plain, "floordiv") and plain.args[0] is axis and isinstance(plain.args[1], Const):
        return int(plain.args[1].value)
    return 1 if plain is axis else None


def _dimension(read: Load, axis: Var, in_groups: bool) -> int | None:
    found = [n for n, index in enumerate(read.indices) if axis in Affine.of(index).variables()]
    size = _group_size(read.indices[found[0]], axis) if found else None
    return found[0] if size and (len(found) == 1 if size == 1 else in_groups) else None


def _chain(state: StateObject, host_id: int) -> tuple[list[int], dict[int, Rows]]:
    """The host's row axes, and the earlier stages of which one row needs only the same row."""
    host = state.stages[host_id].compute
    members: dict[int, Rows] = {host_id: {n: a for n, a in enumerate(host.axes) if a.extent > 1}}
    rows = set(members[host_id])
    # A product's operands are better made once, than for each of the rows that share them.
    in_groups = not any(s.compute.reducer and needs_tiling(s.compute) for s in state.stages)
    for stage_id in reversed(range(host_id)):
        stage, readers = state.stages[stage_id], state.readers[stage_id]
        free = is_untouched(stage) and not stage.location and not state.is_argument(stage_id)
        if not free or not readers or any(reader not in members for reader, _ in readers):
            continue
        shared: Rows = {}
        for row in rows:
            found = {_dimension(r, members[n][row], in_groups and n == host_id) for n, r in readers}
            if len(found) == 1 and (dimension := found.pop()) is not None:
                shared[row] = stage.compute.axes[dimension]
        if shared:
            members[stage_id], rows = shared, set(shared)
    del members[host_id]
    return sorted(rows), members


def _blocked_rows(state: StateObject, host_id: int) -> list[int]:
    """The row axis to cut into blocks, and the later ones that a block should hold whole.

    Rows that share an operand of a product belong together, as queries share their keys.
    """
    (rows, members), axes = _chain(state, host_id), state.stages[host_id].compute.axes
    ops = {n: state.stages[n].compute for n in members}
    products = [n for n, op in ops.items() if op.reducer and needs_tiling(op)]
    shared = [
        row
        for row in rows
        if any(
            members[n][row] not in free_vars(read) and free_vars(read) & {*ops[n].reduce_axes}
            for n in products
            for read in ops[n].reads
        )
    ]
    if not shared:
        return rows[-1:]
    cut = max(reversed(shared), key=lambda row: min(axes[row].extent, _ROWS_A_TILE))
    return shared[shared.index(cut) :]


class RowFusion(Rule[Machine]):
    """Moves the stages of a softmax, a normalisation or attention into their last one's row loop.

    for i, k: M[i] = max(A[i, k])            ->    for i.0
    for i, k: S[i] += exp(A[i, k] - M[i])            for i.1, k: M[i] = ...
    for i, j: Y[i, j] = ... / S[i]                   for i.1, k: S[i] += ...
                                                     for i.1, j: Y[i, j] = ...
    """

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        stage = state.stages[stage_id]
        if not is_untouched(stage) or stage.location or stage.compute.reducer:
            return PASS
        is_kept = state.is_argument(stage_id) or stage.compute.tag == GATHERING
        if not is_kept and is_strictly_inlinable(stage.compute):
            return PASS
        rows, members = _chain(state, stage_id)
        reductions = [state.stages[n].compute for n in members if state.stages[n].compute.reducer]
        if all(map(needs_tiling, reductions)):
            # A lone contraction is better off with its consumer inside its own tiles.
            return APPLY if len(reductions) > 1 else PASS
        count = prod(stage.compute.axes[n].extent for n in rows)
        return APPLY_AND_SKIP_REST if count >= _ROWS_A_THREAD * self.device.cores else APPLY

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        new, iters = State(state), state.stages[stage_id].iters
        rows, members = _chain(state, stage_id)
        cut, *whole = _blocked_rows(state, stage_id)
        host = state.inlined_op(stage_id)
        reads = (read for read in host.reads if state.producer_of[read.tensor] in members)
        group = lcm(*(_group_size(i, host.axes[cut]) or 1 for read in reads for i in read.indices))
        block, *inside = new.split(stage_id, iters[cut], [None, group] if group > 1 else [None])
        outer = [n for n in rows if n != cut and n not in whole]
        parts = (inside if n == cut else [it] for n, it in enumerate(iters) if n not in outer)
        inner = [it for part in parts for it in part]
        new.reorder(stage_id, [*(iters[n] for n in outer), block, *inner])
        for member in sorted(members):
            op = state.stages[member].compute
            readers = (state.stages[n].compute for n, _ in state.readers[member])
            repeated = max(map(count_points, readers)) > prod(op.outputs[0].shape)
            if repeated or not (is_strictly_inlinable(op) and may_inline(new.state_object, member)):
                new.compute_at(member, stage_id, block)
            else:
                new.compute_inline(member)
        return [(new.state_object, stage_id - 1)]


class InRows(Rule[Machine]):
    """Leaves a stage that is already placed where it is, with the vector tile that suits it.

    A product with few rows, such as one query against its keys, gets a branch for each kind.

    for i.0                  ->    for i.0
      for i.1, k: S += ...           for i.1.0: accumulate: for k.0: unroll ...: vectorize k.2
    """

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        stage = state.stages[stage_id]
        return APPLY_AND_SKIP_REST if stage.location and is_untouched(stage) else PASS

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        tiles, op = vector_tiles(self, state, stage_id), state.stages[stage_id].compute
        if not streamed_reads(op):
            tiles = tiles[-1:]
        branches = [branch for tile in tiles for branch in tile.apply(state, stage_id)]
        return branches or [(state, stage_id - 1)]
