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

from searchpolicy.codegen.lowering.guards import guarded_nest
from searchpolicy.codegen.lowering.statements import (
    NOTHING,
    For,
    If,
    Intrinsic,
    Registers,
    Scope,
    Statement,
    Store,
    statements_in,
    stores,
    with_parts,
)
from searchpolicy.codegen.lowering.storage import temporary
from searchpolicy.ir.definition.expr import (
    Apply,
    Const,
    Expr,
    Load,
    Var,
    compare,
    free_vars,
    is_op,
    replace_loads,
)
from searchpolicy.ir.schedule.loops import PLAIN, UNROLL, VECTORIZE
from searchpolicy.ir.schedule.quantised import LEAST_GROUP, scaled_codes

from .masking import power_of_two

_FLOAT = "float32"
_ZERO = Const(0.0, _FLOAT)


def _plus(a: Expr, b: Expr) -> Expr:
    return Apply("add", (a, b), _FLOAT)


def _times(a: Expr, b: Expr) -> Expr:
    return Apply("mul", (a, b), _FLOAT)


def _set(target: Load, value: Expr, loops: list[For]) -> Statement:
    return guarded_nest(loops, [], Store(target.tensor.name, (target,), (value,)))


def _group_loop(update: Statement, reducing: frozenset[Var], scale: Expr) -> For | None:
    """The outermost loop inside which the terms share their scale, if they are enough."""
    loops = [loop for loop in statements_in(update) if isinstance(loop, For)]
    group, terms = None, 1
    for loop in reversed(loops):
        pieces = reducing.intersection(loop.pieces)
        if pieces & free_vars(scale):
            break
        group, terms = loop, terms * math.prod(piece.extent for piece in pieces)
    return group if terms >= LEAST_GROUP else None


def _swapped(statement: Statement, old: Statement, new: Statement) -> Statement:
    if statement is old:
        return new
    return with_parts(statement, lambda part: _swapped(part, old, new))


def _rolled(statement: Statement) -> Statement:
    """The same loops in as little code as may be."""
    inner = NOTHING if isinstance(statement, Intrinsic) else with_parts(statement, _rolled)
    if not isinstance(inner, For):
        return inner
    kind = PLAIN if inner.annotation == UNROLL else inner.annotation
    return replace(inner, annotation=kind, max_unroll=0)


def _unless_finite(tile: Load, loops: list[For], then: Statement, otherwise: Statement) -> Scope:
    """A branch on the sum of the tile's elements."""
    name, (lane,) = tile.tensor.name, loops[-1].pieces
    sums = Load(temporary(f"{name}.sums", (lane.extent,), _FLOAT), (lane,))
    parts: list[Expr] = [Load(sums.tensor, (Const(n),)) for n in range(lane.extent)]
    while parts[1:]:
        parts = [*parts[2:], _plus(*parts[:2])]
    is_finite = compare("lt", Apply("tirx.fabs", (*parts,), _FLOAT), Const(math.inf, _FLOAT))
    steps = _set(sums, _ZERO, loops[-1:]), _set(sums, _plus(sums, tile), loops)
    return Scope((*steps, If(is_finite, otherwise, then)), (sums.tensor,))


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

    def like_tile(suffix: str) -> Load:
        buffer = temporary(f"{tile.tensor.name}.{suffix}", tile.tensor.shape, _FLOAT)
        return Load(Registers(**vars(buffer)), tile.indices)

    part, again = like_tile("group"), like_tile("again")
    # With this factor a scale overflows if its product with any code would.
    margin = float(power_of_two(found.largest))
    unscaled = _plus(part, _times(found.other, found.code))
    in_group = (
        _set(part, _ZERO, loops),
        _swapped(group, store, replace(store, targets=(part,), values=(unscaled,))),
        _set(tile, _plus(tile, _times(part, _times(found.scale, Const(margin, _FLOAT)))), loops),
    )
    as_written = replace(store, targets=(again,), values=(replace_loads(total, {tile: again}),))
    anew = _set(again, _ZERO, loops), _rolled(_swapped(update, store, as_written))
    mended = Scope((*anew, _set(tile, again, loops)), (again.tensor,))
    kept = _set(tile, _times(tile, Const(1 / margin, _FLOAT)), loops)
    fast = _swapped(update, group, Scope(in_group, (part.tensor,)))
    return Scope((fast, _unless_finite(tile, loops, mended, kept)))
