"""Lower `prefetch`: while a stage computes, fetch what the stages round it will wait for."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from searchpolicy.codegen.lowering.digits import flat_index
from searchpolicy.codegen.lowering.statements import Address, Intrinsic
from searchpolicy.codegen.sketches.predicates import swept_input
from searchpolicy.ir.definition.affine import Affine, span
from searchpolicy.ir.definition.expr import (
    ZERO,
    Const,
    Load,
    Tensor,
    Var,
    index_op,
    is_float,
    itemsize,
    substitute,
)
from searchpolicy.ir.schedule.bounds import Guard, Loop, StageBounds
from searchpolicy.ir.schedule.loops import PARALLEL
from searchpolicy.ir.schedule.state_object import StateObject

_LINE_BYTES, _PAGE_BYTES = 64, 4096
_EVERY_CACHE, _SECOND_CACHE, _DATA = Const(3), Const(2), Const(1)
_LARGEST_PANEL = 640 << 10  # Two must fit in a second-level cache, or nearly.
_MOST_LINES, _MOST_PINNED_LINES = 4, 8


def elements_ahead(
    state: StateObject, stage_id: int, bounds: StageBounds, written: Tensor
) -> tuple[Address, ...]:
    """What to fetch of arguments of the stage's shape: this output element, the next input.

    For a reduction, that is the shape of the input that it goes through. The buffer that is
    `written` needs no help.
    """
    assert state.definition
    op, found = state.inlined_op(stage_id), []
    region = prod(part.extent for part in bounds.region) * op.reduction_size
    element = swept_input(state, stage_id) if op.reducer else Load(op.outputs[0], op.axes)
    for tensor in (tensor for tensor in state.definition.arguments if tensor is not written):
        if element and element.indices and tensor.shape == element.tensor.shape:
            writes = state.definition.is_output(tensor)
            *outer, last = (substitute(index, bounds.values) for index in element.indices)
            last = (Affine.of(last) + (0 if writes else region)).expr()
            found.append(Address(Load(tensor, (*outer, last)), writes))
    return tuple(found)


def prefetches(addresses: tuple[Address, ...], lane: Var) -> list[Intrinsic]:
    """A prefetch for each cache line of a vector. An address past the end does no harm."""
    calls = []
    for address in addresses:
        load = address.element
        for first in range(0, lane.extent, _LINE_BYTES // itemsize(load.dtype)):
            indices = tuple(Affine.of(index).at(lane, first).expr() for index in load.indices)
            line = Address(Load(load.tensor, indices), address.writes)
            calls.append(
                Intrinsic("prefetch", (line, Const(int(line.writes)), _EVERY_CACHE, _DATA))
            )
    return calls


def next_panel(element: Load, loops: Sequence[Loop], tile: Sequence[Loop]) -> list[Intrinsic]:
    """Prefetches for a step of a register tile, inside `loops`, reading a pack at `element`.

    A panel of the pack is used several times over, and memory would be idle after the first. So
    each step fetches its share of the next panel. Integers that are read only once take so long to
    unpack that the hardware's prefetcher falls behind, so a step fetches those a page further on.
    """
    used, size = element.indices, itemsize(element.dtype)
    pieces = [piece for loop in loops for piece in loop.pieces]
    shared = {piece for o in loops if o.iterator.annotation == PARALLEL for piece in o.pieces}
    in_tile = [piece for loop in tile for piece in loop.pieces]
    if used != tuple(piece for piece in (*pieces, *in_tile) if piece in used):
        return []
    if used and not is_float(element.dtype) and shared.union(used).issuperset(pieces):
        length = prod(piece.extent for piece in in_tile if piece in used)
        start = [ZERO if index in in_tile else index for index in used]
        later = (
            Load(element.tensor, (*start[:-1], (Affine.of(start[-1]) + first // size).expr()))
            for first in range(_PAGE_BYTES, _PAGE_BYTES + length * size, _LINE_BYTES)
        )
        return [Intrinsic("prefetch", (Address(at), ZERO, _SECOND_CACHE, _DATA)) for at in later]
    for n, piece in enumerate(pieces):
        panel = prod(inner.extent for inner in (*pieces[n:], *in_tile) if inner in used)
        is_reuse = piece not in used and piece not in shared
        if is_reuse and panel * size <= _LARGEST_PANEL and panel < element.tensor.size:
            break
    else:
        return []
    step = flat_index(pieces[n:])
    share = -(-panel // prod(piece.extent for piece in pieces[n:]))
    start = [index if index in pieces[:n] else ZERO for index in used[:-1]]
    lines = (
        Address(Load(element.tensor, (*start, (step * share + (panel + first)).expr())))
        for first in range(0, share, _LINE_BYTES // size)[:_MOST_LINES]
    )
    return [Intrinsic("prefetch", (line, ZERO, _SECOND_CACHE, _DATA)) for line in lines]


def _fewest_steps(piece: Var, guards: Sequence[Guard]) -> int:
    """How many steps a loop takes when the sizes that vary are at their least."""
    slacks = (guard.slack for guard in guards if guard.slack.factor(piece) < 0)
    counts = (slack.const // -slack.factor(piece) + 1 for slack in slacks)
    return max(min([piece.extent, *counts]), 1)


def next_pinned_panel(
    element: Load, loops: Sequence[Loop], tile: Sequence[Loop], bounds: StageBounds
) -> list[Intrinsic]:
    """As `next_panel`, for a pinned layout, whose digits need not be the loops' counters.

    The panel is what the outermost loop that reuses it covers. If none does, it is what a tile
    reads. One row of floats has no arithmetic to hide that behind, and is faster left alone.
    """
    tensor, size = element.tensor, itemsize(element.dtype)
    place = sum(map(Affine.__mul__, map(Affine.of, element.indices), tensor.strides), Affine())
    pieces = [piece for loop in loops for piece in loop.pieces]
    shared = {piece for o in loops if o.iterator.annotation == PARALLEL for piece in o.pieces}
    in_tile, used = [piece for loop in tile for piece in loop.pieces], place.variables()
    starts = [n for n, piece in enumerate(pieces) if piece not in used and piece not in shared]
    if not (is_float(element.dtype) and used.issuperset(in_tile)):
        starts += [n for n in range(len(pieces)) if bounds.reducing.issuperset(pieces[n:])]
    for n in starts:
        inner = [piece for piece in (*pieces[n:], *in_tile) if piece in used]
        panel = span(place, inner)
        is_dense = panel and panel.extent == prod(piece.extent for piece in inner)
        if panel and is_dense and panel.extent * size <= _LARGEST_PANEL:
            break
    else:
        return []
    step, steps = Affine(), 1
    for piece in pieces[n:]:
        count = _fewest_steps(piece, bounds.guards)
        counter = piece if count == piece.extent else index_op("min", piece, Const(count - 1))
        step, steps = step * count + Affine.of(counter), steps * count
    share, first = -(-panel.extent // steps), panel.base + panel.extent
    lines = (
        Load(tensor, (*[ZERO] * (len(tensor.shape) - 1), (first + step * share + line).expr()))
        for line in range(0, share, _LINE_BYTES // size)[:_MOST_PINNED_LINES]
    )
    return [Intrinsic("prefetch", (Address(line), ZERO, _SECOND_CACHE, _DATA)) for line in lines]
