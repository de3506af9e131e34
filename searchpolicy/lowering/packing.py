"""Lower `pack`: copy an operand into the order in which its reader's loops visit it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..definition.affine import Affine
from ..definition.expr import (
    Expr,
    Load,
    Tensor,
    Var,
    children,
    free_vars,
    loads,
    replace_loads,
    substitute,
)
from ..definition.graph import Op
from ..errors import ScheduleError
from ..schedule.bounds import Loop, StageBounds
from ..schedule.loops import PARALLEL, PLAIN, VECTORIZE
from ..schedule.state_object import StateObject
from .guards import specialised
from .statements import For, Statement, Store
from .storage import Storage, temporary


@dataclass(frozen=True)
class Pack:
    element: Load  # In the packed buffer; its indices are the pieces that the read depends on.
    source: Expr
    pieces: tuple[Var, ...]
    outer: tuple[Loop, ...]
    inner: tuple[Loop, ...]


class Packs:
    def __init__(
        self, state: StateObject, bounds: dict[int, StageBounds], storage: Storage
    ) -> None:
        self._state, self._bounds, self._storage = state, bounds, storage
        self.plans = {
            (stage_id, read_id): self._plan(stage_id, read_id, place)
            for place, packs in state.packed.items()
            for stage_id, read_id in packs
        }

    def _plan(self, stage_id: int, read_id: int, place: tuple[int, int] | None) -> Pack:
        state, bounds = self._state, self._bounds[stage_id]
        op = state.stages[stage_id].compute
        read = op.reads[read_id]
        depth = 0
        if place is not None:
            loop = self._bounds[place[0]].loops[place[1]]
            if loop not in bounds.chain:
                raise ScheduleError(
                    f"{read.tensor.name} is packed in a loop that {op.name} is not in."
                )
            depth = bounds.chain.index(loop) + 1
        value = state.inline(read)
        if any(state.stages[state.producer_of[load.tensor]].location for load in loads(value)):
            raise ScheduleError(f"{read.tensor.name} cannot be both attached and packed.")
        # Beyond the tensor's edge the pack repeats the last real element.
        source = self._storage.place_all(substitute(value, bounds.clamped))
        return self._laid_out(stage_id, f"{read.tensor.name}.packed", source, depth)

    def _laid_out(self, stage_id: int, name: str, source: Expr, depth: int) -> Pack:
        bounds = self._bounds[stage_id]
        inner, used = bounds.chain[depth:], free_vars(source)
        pieces = tuple(piece for loop in inner for piece in loop.pieces if piece in used)
        shape = tuple(piece.extent for piece in pieces)
        buffer = temporary(name, shape, source.dtype)
        if not _has_parallel(bounds.chain[:depth]):
            buffer = replace(buffer, scope="global")
        return Pack(Load(buffer, pieces), source, pieces, bounds.chain[:depth], inner)

    def buffer(self, stage_id: int, read_id: int) -> Tensor:
        return self.plans[stage_id, read_id].element.tensor

    def packed_op(self, stage_id: int) -> Op:
        """The stage's op with inlined stages expanded, reading its packs."""
        stage = self._state.stages[stage_id]
        if not stage.packs:
            return self._state.inlined_op(stage_id)
        swaps = {stage.compute.reads[n]: self.plans[stage_id, n].element for n, _ in stage.packs}
        return stage.compute.with_expressions(lambda e: self._state.inline(replace_loads(e, swaps)))

    def copy(self, stage_id: int, read_id: int) -> Statement:
        """Read the source in its own order, but write the innermost dimension as a vector."""
        pack = self.plans[stage_id, read_id]
        body: Statement = Store(pack.element.tensor.name, (pack.element,), (pack.source,))
        if not pack.pieces:
            return body
        *rest, last = pack.pieces
        vector = any(last in o.pieces and o.iterator.annotation == VECTORIZE for o in pack.inner)
        body = specialised(For((last,), body, VECTORIZE if vector and last.extent <= 64 else PLAIN))
        rest.sort(key=lambda piece: -source_stride(pack.source, piece))
        shared: list[Var] = []
        if _has_parallel(pack.inner) and not _has_parallel(pack.outer):
            # Threads that later read one part of the pack had better have written it.
            shared = [p for o in pack.inner if _has_parallel([o]) for p in o.pieces if p in rest]
            shared = shared or rest[:1]
        for piece in reversed(rest):
            body = body if piece in shared else For((piece,), body)
        return For(tuple(shared), body, PARALLEL) if shared else body


def _has_parallel(loops: tuple[Loop, ...] | list[Loop]) -> bool:
    return any(loop.pieces and loop.iterator.annotation == PARALLEL for loop in loops)


def source_stride(source: Expr, piece: Var) -> int:
    return max((element_stride(load, piece) for load in loads(source)), default=0)


def element_stride(load: Load, piece: Var) -> int:
    """How far `load` moves in memory with one step of `piece`, looking through clamps."""
    pairs = zip(load.indices, load.tensor.strides, strict=True)
    return sum(stride * _slope(index, piece) for index, stride in pairs)


def _slope(index: Expr, piece: Var) -> int:
    return sum(
        abs(factor) * (1 if atom is piece else max(_slope(a, piece) for a in children(atom)))
        for atom, factor in Affine.of(index).terms
        if piece in free_vars(atom)
    )
