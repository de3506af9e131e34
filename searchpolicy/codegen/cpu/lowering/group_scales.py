"""Multiply by a scale once for each group of quantised weights, and not once for each weight.

    for g, k: T += x * (code * scale[g])    ->    for g
                                                    for k: P += x * code
                                                    T += P * scale[g]

The two agree while all is finite. So a tile that ends with a NaN or an infinity is computed again
as it was written.
"""

from __future__ import annotations

import math
from dataclasses import replace

from searchpolicy.codegen.lowering.statements import (
    For,
    Scope,
    Statement,
    statements_in,
    stores,
    with_parts,
)
from searchpolicy.ir.definition.expr import Apply, Const, Expr, Load, Var, free_vars, is_op
from searchpolicy.ir.schedule.loops import VECTORIZE
from searchpolicy.ir.schedule.quantised import scaled_codes

from .masking import power_of_two
from .mending import FLOAT, NOUGHT, fill, mended, plus, tile_like

_LEAST_GROUP = 8  # Fewer terms than this gain nothing by sharing a multiplication.


def _times(a: Expr, b: Expr) -> Expr:
    return Apply("mul", (a, b), FLOAT)


def _group_loop(update: Statement, reducing: frozenset[Var], scale: Expr) -> For | None:
    """The outermost loop inside which the terms share their scale, if they are enough."""
    loops = [loop for loop in statements_in(update) if isinstance(loop, For)]
    group, terms = None, 1
    for loop in reversed(loops):
        pieces = reducing.intersection(loop.pieces)
        if pieces & free_vars(scale):
            break
        group, terms = loop, terms * math.prod(piece.extent for piece in pieces)
    return group if terms >= _LEAST_GROUP else None


def _swapped(statement: Statement, old: Statement, new: Statement) -> Statement:
    if statement is old:
        return new
    return with_parts(statement, lambda part: _swapped(part, old, new))


def with_scales_outside(update: Statement, tile: Load, loops: list[For]) -> Statement:
    """The `update` of a tile that starts at zero, with any scale taken out of its group's loops."""
    updates = [*stores(update)]
    if len(updates) != 1 or not loops or loops[-1].annotation != VECTORIZE:
        return update
    store, total = updates[0], updates[0].values[0]
    found = scaled_codes(total.args[1]) if is_op(total, "add") and total.args[0] == tile else None
    if not found:
        return update
    group = _group_loop(update, store.reducing, found.scale)
    inside = {p for loop in statements_in(group) if isinstance(loop, For) for p in loop.pieces}
    lanes = loops[-1].pieces
    if not group or not inside >= free_vars(tile) or free_vars(tile) & store.reducing or lanes[1:]:
        return update
    # With this factor a scale overflows if its product with any code would.
    part, margin = tile_like(tile, "group"), float(power_of_two(found.largest))
    unscaled = plus(part, _times(found.other, found.code))
    in_group = (
        fill(part, NOUGHT, loops),
        _swapped(group, store, replace(store, targets=(part,), values=(unscaled,))),
        fill(tile, plus(tile, _times(part, _times(found.scale, Const(margin, FLOAT)))), loops),
    )
    quick = _swapped(update, group, Scope(in_group, (part.tensor,)))
    without_margin = fill(tile, _times(tile, Const(1 / margin, FLOAT)), loops)
    return Scope((quick, mended(tile, loops, update, without_margin)))
