"""Lower `prefetch` for a tile that goes through an input by blocks of its outermost rows.

The tile reads a block in strips, which a CPU cannot foresee. So each of its steps fetches a share
of a later block, in the order of memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from math import prod

from searchpolicy.codegen.lowering.digits import flat_index
from searchpolicy.codegen.lowering.statements import Address, Intrinsic
from searchpolicy.ir.definition.affine import Affine, span
from searchpolicy.ir.definition.expr import ZERO, Const, Load, itemsize
from searchpolicy.ir.schedule.bounds import Loop

_LINE_BYTES, _MOST_LINES = 64, 8
_ROWS_AHEAD = 8
_EVERY_CACHE, _DATA = Const(3), Const(1)


def later_block(read: Load, loops: Sequence[Loop], tile_start: int) -> list[Intrinsic]:
    """Prefetches for a step of a tile. `loops` end with the last that is not unrolled."""
    if len(read.indices) < 2:
        return []
    row, size = Affine.of(read.indices[0]), itemsize(read.dtype)
    outside = [*takewhile(lambda loop: row.variables() >= {*loop.pieces}, loops[:tile_start])]
    picks = [piece for loop in outside for piece in loop.pieces]
    steps = [piece for loop in loops[len(outside) :] for piece in loop.pieces]
    block = span(row, row.variables().difference(picks))
    if block is None or not picks or not steps or (stride := row.factor(picks[-1])) <= 0:
        return []
    later = (block.base + -(-_ROWS_AHEAD // stride) * stride).expr()
    share = -(-block.extent * read.tensor.strides[0] // prod(piece.extent for piece in steps))
    middle = [ZERO] * (len(read.indices) - 2)
    lines = (
        Address(Load(read.tensor, (later, *middle, (flat_index(steps) * share + first).expr())))
        for first in range(0, share, _LINE_BYTES // size)[:_MOST_LINES]
    )
    return [Intrinsic("prefetch", (line, ZERO, _EVERY_CACHE, _DATA)) for line in lines]
