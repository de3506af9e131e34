"""Copy a block whose source is adjacent along one loop and whose target is along another."""

from __future__ import annotations

from collections.abc import Callable

from ...definition.expr import Expr, Load, Tensor, Var
from ...schedule.loops import UNROLL
from ..statements import For, Scope, Statement, Store, Transpose
from .masking import power_of_two, vector_loop

LEAST_LANES, MOST_ROWS = 4, 32


def transposed(
    name: str, row: Var, lane: Var, value: Expr, write: Callable[[Load], Statement]
) -> Statement:
    """Evaluates `value` as a vector for each row, then calls `write` for the turned element.

    `write` supplies the loops over `lane` and `row`. The extent of `lane` is a power of two.
    """
    block = Tensor(f"{name}.block", (row.extent, lane.extent), value.dtype, "local")
    turned = Tensor(f"{name}.turned", (lane.extent, power_of_two(row.extent)), value.dtype, "local")
    fill = Store(block.name, (Load(block, (row, lane)),), (value,))
    steps = (
        For((row,), vector_loop(lane, fill), UNROLL),
        Transpose(turned, block),
        write(Load(turned, (lane, row))),
    )
    return Scope(steps, (block, turned))
