"""Running sums as plain reductions, for sizes that vary. TVM's scans need fixed ones."""

from __future__ import annotations

from tvm import te, tirx

from searchpolicy.ir.definition.dims import largest

from .scalars import constant
from .sizes import as_index
from .spans import Span
from .stages import Index, reduce_axis, replaced
from .values import Value, stage

_LONGEST_IN_ONE_PASS = 1024  # One pass takes time by the square of the length.
_BLOCK = 64


def _sum_of_earlier(x: Value, axis: int, is_exclusive: bool) -> Value:
    def element(at: Index, source: te.Tensor) -> tirx.Expr:
        k, zero = reduce_axis(x.shape[axis]), constant(0, x.dtype).expr
        counts = k < at[axis] if is_exclusive else k <= at[axis]
        return te.sum(tirx.Select(counts, source(*replaced(at, axis, k)), zero), k)

    return stage("cumsum", x.shape, element, x)


def _sum_in_blocks(x: Value, axis: int, is_exclusive: bool) -> Value:
    """The sum of the blocks before an element's own, and of what precedes it in that."""
    length, zero = x.shape[axis], constant(0, x.dtype).expr

    def block_sum(at: Index, source: te.Tensor, block: tirx.Expr, end: tirx.Expr) -> tirx.Expr:
        k = reduce_axis(_BLOCK)
        place = block * _BLOCK + k
        inside = tirx.min(place, as_index(length - 1))
        return te.sum(tirx.Select(place < end, source(*replaced(at, axis, inside)), zero), k)

    def whole(at: Index, source: te.Tensor) -> tirx.Expr:
        return block_sum(at, source, at[axis], as_index(length))

    def partial(at: Index, source: te.Tensor) -> tirx.Expr:
        return block_sum(at, source, at[axis] // _BLOCK, at[axis] + int(not is_exclusive))

    totals = stage("cumsum", replaced(x.shape, axis, (length + _BLOCK - 1) // _BLOCK), whole, x)
    before = _sum_of_earlier(totals, axis, is_exclusive=True)
    spread = before.viewed("repeat", x.shape, lambda at: replaced(at, axis, at[axis] // _BLOCK))
    return spread + stage("cumsum", x.shape, partial, x)


def running_sum(x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    """As `np.cumsum`. An `exclusive` one leaves each element out of its own sum."""
    length = x.shape[axis]
    if reverse:
        order = {axis: Span(length - 1, length, -1)}
        return running_sum(x.sliced(order), axis, exclusive).sliced(order)
    is_long = largest(length) > _LONGEST_IN_ONE_PASS
    return (_sum_in_blocks if is_long else _sum_of_earlier)(x, axis, exclusive)
