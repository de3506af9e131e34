"""Those of Ansor's rules that are alike on every device."""

from __future__ import annotations

from searchpolicy.ir.definition.expr import has_polynomial, walk
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject

from .predicates import (
    CONSTANT_INDICES,
    can_tile,
    fusible_consumer,
    has_cache_write,
    is_strictly_inlinable,
    listed,
    may_inline,
)
from .rule import APPLY, APPLY_AND_SKIP_REST, PASS, Branch, Device, Rule
from .tiling import split_open


class Inline(Rule[Device]):
    """Makes a cheap elementwise stage part of its readers.

    for i: B[i] = A[i] + 1      ->    for i: C[i] = (A[i] + 1) * 2
    for i: C[i] = B[i] * 2
    """

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        is_cheap = is_strictly_inlinable(op := state.stages[stage_id].compute)
        if is_cheap and any(map(has_polynomial, walk(*op.body))):
            # A rewritten argmax would hold some twenty copies, which take seconds to compile.
            readers = (state.stages[n].compute for n, _ in state.readers[stage_id])
            is_cheap = not any(reader.keeps_order and reader.lengths for reader in readers)
        return APPLY_AND_SKIP_REST if is_cheap and may_inline(state, stage_id) else PASS

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        new = State(state)
        new.compute_inline(stage_id)
        return [(new.state_object, stage_id - 1)]


class ConstantTensor(Rule[Device]):
    """Unrolls the loops that index a constant tensor, so that its elements fold into the code.

    for e, p, c, r: V += B[r, e] * D      ->    for p.0, c.0, p.1, c.1
                                                  unroll e, r: V += B[r, e] * D
    """

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        is_marked = CONSTANT_INDICES in state.stages[stage_id].compute.attrs
        return APPLY_AND_SKIP_REST if is_marked else PASS

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        new, stage = State(state), state.stages[stage_id]
        names = listed(stage.compute, CONSTANT_INDICES)
        unrolled = [new.unroll(stage_id, it) for it in stage.iters if it.name in names]
        pairs = [split_open(new, stage_id, it, 2) for it in stage.iters if it.name not in names]
        new.reorder(stage_id, [*(pair[level] for level in (0, 1) for pair in pairs), *unrolled])
        return [(new.state_object, stage_id - 1)]


class CacheWrite(Rule[Device]):
    """Gives a stage that has no consumer to fuse with a copy to stand in for one.

    for i, j, k: C += A * B      ->    for i, j, k: C.local += A * B
                                       for i, j: C = C.local
    """

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        is_alone = can_tile(state, stage_id) and fusible_consumer(state, stage_id) is None
        return APPLY if is_alone and not has_cache_write(state, stage_id) else PASS

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        new = State(state)
        new.cache_write(stage_id, "local")
        return [(new.state_object, stage_id)]


class Skip(Rule[Device]):
    """Leaves the stage's loops as they are."""

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        return APPLY

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        return [(state, stage_id - 1)]
