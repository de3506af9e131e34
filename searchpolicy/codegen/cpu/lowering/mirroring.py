"""Fill the upper half of a symmetric tensor from the lower, in blocks that turn in registers."""

from __future__ import annotations

from searchpolicy.codegen.lowering.guards import guarded_nest, holds
from searchpolicy.codegen.lowering.statements import NOTHING, For, If, Statement, Store
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import Const, Expr, Load, Tensor, Var, itemsize
from searchpolicy.ir.definition.graph import Op
from searchpolicy.ir.schedule.loops import PARALLEL, PLAIN, UNROLL

from .masking import vector_loop
from .transposing import LEAST_LANES, transposed

_BLOCKS_A_SIDE = 4  # Of a square that is copied at once, so that its cache lines are used whole.


def mirrored(op: Op, buffer: Tensor, register_bytes: int, is_parallel: bool) -> Statement:
    """`buffer[r, c] = buffer[c, r]` wherever `c > r`, along the op's `mirror` and its last axis."""
    assert op.mirror is not None
    name, side, last = f"{op.name}.mirror", op.axes[-1], len(op.axes) - 1
    across = op.mirror
    lanes = max(register_bytes // itemsize(buffer.dtype), LEAST_LANES)
    squares = -(-side.extent // (lanes * _BLOCKS_A_SIDE))
    (r0, r1, r2), (c0, c1, c2) = (
        [Var(f"{stem}.{n}", extent) for n, extent in enumerate((squares, _BLOCKS_A_SIDE, lanes))]
        for stem in ("row", "column")
    )
    top, left = (
        (Affine.of(square) * _BLOCKS_A_SIDE + Affine.of(block)) * lanes
        for square, block in ((r0, r1), (c0, c1))
    )
    row, column = top + Affine.of(r2), left + Affine.of(c2)
    batch = {n: Var(a.name, a.extent) for n, a in enumerate(op.axes[:-1]) if n != across}

    def element(first: Affine, second: Affine) -> Load:
        places: dict[int, Expr] = {**batch, across: first.expr(), last: second.expr()}
        return Load(buffer, tuple(places[n] for n in range(last + 1)))

    def copy(value: Expr) -> Store:
        return Store(name, (element(row, column),), (value,))

    def end_of(axis: Var) -> Affine:
        return Affine.of(axis.bound or Const(axis.extent)) - 1

    above, inside = column - row - 1, end_of(side) - column
    turned = transposed(
        name, c2, r2, element(column, row), lambda v: For((r2,), vector_loop(c2, copy(v)), UNROLL)
    )
    one_by_one = guarded_nest([For((r2,)), For((c2,))], [above, inside], copy(element(column, row)))
    is_whole = holds([left - top - lanes, end_of(side) - left - (lanes - 1)])
    loops = [For((*batch.values(), r0), NOTHING, PARALLEL if is_parallel else PLAIN)]
    loops += [For((piece,)) for piece in (c0, c1, r1)]
    slacks = [left - top, end_of(side) - left, end_of(side) - top]
    slacks += [end_of(op.axes[n]) - Affine.of(piece) for n, piece in batch.items()]
    return guarded_nest(loops, slacks, If(is_whole, turned, one_by_one))
