"""Compute a register tile again, as it was written, if a quicker form left it not finite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from searchpolicy.codegen.lowering.guards import guarded_nest
from searchpolicy.codegen.lowering.statements import (
    NOTHING,
    For,
    If,
    Intrinsic,
    Scope,
    Statement,
    Store,
    with_parts,
)
from searchpolicy.codegen.lowering.storage import temporary
from searchpolicy.ir.definition.expr import Apply, Const, Expr, Load, compare, replace_loads
from searchpolicy.ir.schedule.loops import PLAIN, UNROLL

FLOAT = "float32"
NOUGHT = Const(0.0, FLOAT)


def plus(a: Expr, b: Expr) -> Expr:
    return Apply("add", (a, b), FLOAT)


def fill(target: Load, value: Expr, loops: Sequence[For]) -> Statement:
    return guarded_nest(loops, [], Store(target.tensor.name, (target,), (value,)))


def tile_like(tile: Load, suffix: str) -> Load:
    return Load(replace(tile.tensor, name=f"{tile.tensor.name}.{suffix}"), tile.indices)


def _rolled(statement: Statement, tile: Load, spare: Load) -> Statement:
    """The same loops in as little code as may be, on another tile, which need not be registers."""
    if isinstance(statement, Store) and statement.targets == (tile,):
        total = replace_loads(statement.values[0], {tile: spare})
        return replace(statement, targets=(spare,), values=(total,))
    inner = with_parts(statement, lambda part: _rolled(part, tile, spare))
    if isinstance(inner, For):
        kind = PLAIN if inner.annotation == UNROLL else inner.annotation
        return replace(inner, annotation=kind, max_unroll=0)
    return NOTHING if isinstance(inner, Intrinsic) else inner


def mended(
    tile: Load, loops: Sequence[For], update: Statement, otherwise: Statement = NOTHING
) -> Statement:
    """Fill the tile anew by `update`, unless the sum of its elements is finite.

    The last of the tile's `loops` is a vector.
    """
    spare, (lane,) = tile_like(tile, "again"), loops[-1].pieces
    sums = Load(temporary(f"{tile.tensor.name}.sums", (lane.extent,), FLOAT), (lane,))
    parts: list[Expr] = [Load(sums.tensor, (Const(n),)) for n in range(lane.extent)]
    while parts[1:]:
        parts = [*parts[2:], plus(*parts[:2])]
    is_finite = compare("lt", Apply("tirx.fabs", (*parts,), FLOAT), Const(math.inf, FLOAT))
    again = fill(spare, NOUGHT, loops), _rolled(update, tile, spare), fill(tile, spare, loops)
    branch = If(is_finite, otherwise, Scope(again, (spare.tensor,)))
    steps = fill(sums, NOUGHT, loops[-1:]), fill(sums, plus(sums, tile), loops), branch
    return Scope(steps, (sums.tensor,))
