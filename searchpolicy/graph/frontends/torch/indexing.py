"""Operators whose indices are data. Each becomes one of Relax's, whose indices are then tested."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from tvm import relax, te, tirx

from searchpolicy.graph.frontends.ops.scalars import Scalar, lowest, select
from searchpolicy.graph.frontends.ops.sizes import any_varies, as_tir
from searchpolicy.graph.frontends.ops.stages import (
    Index,
    broadcast_read,
    broadcast_shapes,
    compute,
    reduce_axis,
    replaced,
    shape_of,
)
from searchpolicy.graph.frontends.ops.values import Value, emit, layer, stage
from searchpolicy.ir.definition.dims import Extent, NotFixed
from searchpolicy.ir.definition.expr import CHECKED_INDEX, is_float

from .call import (
    Call,
    Changed,
    Converters,
    Extents,
    at_least_1d,
    broadcast,
    cast,
    number,
    widened,
    with_axis,
)
from .deferred import Deferred, Read, broadcast_index, lies_within, mapped, staged
from .narrow import Unpacked

Item = TypeVar("Item")
Indices = Sequence[Value | None]  # For each of the first dimensions. None stands for `:`.
converts = Converters()
_REDUCTIONS = {
    None: "update", "add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul",
    "amax": "max", "amin": "min",
}  # fmt: skip


def _never_negative(index: Value, size: Extent) -> Value:
    """Put negative indices out of range, as they are to most of torch's operators."""
    return mapped("index", lambda i: select(i < 0, size, i.to("int64")), index)


def _checked(index: Scalar, size: Extent) -> Scalar:
    """An index as counted from the start. One that is out of range ends the call with an error."""
    place = select(index < 0, index.to("int64") + size, index.to("int64"))
    return Scalar(tirx.call_pure_extern("int64", CHECKED_INDEX, place.expr, as_tir(size)))


def _looked_up(table: Value, index: Value, dim: int) -> Value:
    """As `take`, of a table that is never stored."""
    places, end = mapped("index", lambda i: _checked(i, table.shape[dim]), index), dim + index.rank

    def element(at: Index, read: Read) -> Scalar:
        return read(table, [*at[:dim], read(places, at[dim:end]).expr, *at[end:]])

    return staged("take", replaced(table.shape, dim, *index.shape), element, [table, places])


def provided(x: Value, condition: Value) -> Value:
    """`x` again, through an index that is out of range unless the condition holds."""
    index = mapped("assertion", lambda holds: (~holds.to("bool")).to("int64"), condition)
    return x.reshape((1, *x.shape)).take(index.reshape(()), 0)


@converts("index_select")
def _index_select(op: Call, x: Value, dim: int, index: Value) -> Value:
    x, dim = with_axis(x, dim)
    if lies_within(index, x.shape[dim]):
        return _at_positions(x, _Subscript(x, [*[None] * dim, index]))
    index = _never_negative(index, x.shape[dim])
    return _looked_up(x.formula, index, dim) if isinstance(x, Unpacked) else x.take(index, dim)


@converts("gather")
def _gather(op: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x, dim = with_axis(x, dim)
    return x.gather(_never_negative(at_least_1d(index), x.shape[dim]), dim)


class _Subscript:
    """Tensors as the indices of some dimensions, as in `x[:, i, j]`."""

    def __init__(self, x: Value, indices: Indices) -> None:
        self.dims = [dim for dim, index in enumerate(indices) if index]
        self.indices = [index for index in indices if index]
        self.others = [dim for dim in range(x.rank) if dim not in self.dims]
        self.shape = broadcast_shapes(*(index.shape for index in self.indices))
        # The indices' dimensions take the place of the indexed ones, if those are neighbours.
        are_neighbours = self.dims[-1] - self.dims[0] == len(self.dims) - 1
        self.place = self.dims[0] if are_neighbours else 0

    def in_place(self, leading: Sequence[Item]) -> list[Item]:
        """From an order with the indices' dimensions first, to that of the result."""
        count = len(self.shape)
        return [*leading[count:][: self.place], *leading[:count], *leading[count:][self.place :]]


def _at_positions(x: Value, at: _Subscript) -> Value:
    """A look-up by indices that are no data, and so a view."""
    x, end = x.formula if isinstance(x, Unpacked) else x, at.place + len(at.shape)

    def element(index: Index, read: Read) -> Scalar:
        found = dict(zip(at.others, [*index[: at.place], *index[end:]], strict=True))
        for dim, places in zip(at.dims, at.indices, strict=True):
            found[dim] = read(places, broadcast_index(places, index[at.place : end])).expr
        return read(x, [found[dim] for dim in range(x.rank)])

    shape = at.in_place([*at.shape, *(x.shape[dim] for dim in at.others)])
    return Deferred("take", shape, x.dtype, element, [x, *at.indices])


@converts("index")
def _index(op: Call, x: Value, indices: Indices) -> Value:
    at = _Subscript(x, indices)
    if all(
        lies_within(index, x.shape[dim]) for dim, index in zip(at.dims, at.indices, strict=True)
    ):
        return _at_positions(x, at)
    if len(at.dims) == 1:
        return x.take(at.indices[0], at.dims[0])
    parts = [cast(index, "int64").broadcast(at.shape or (1,)).expr for index in at.indices]
    picked = emit(relax.op.index_tensor, x.transposed(at.dims + at.others), parts)
    return picked.transposed(at.in_place(range(picked.rank))) if at.shape else picked


def _coordinates(shape: Extents, parts: Sequence[Value | int]) -> Value:
    """A row of `parts` for each element of `shape`. An int stands for the position on that axis."""

    def element(at: Index, *tensors: te.Tensor) -> tirx.Expr:
        reads = (broadcast_read(tensor, at[:-1]).to("int64").expr for tensor in tensors)
        *earlier, chosen = (at[part] if isinstance(part, int) else next(reads) for part in parts)
        for n, value in reversed([*enumerate(earlier)]):
            chosen = tirx.Select(at[-1] <= n, value, chosen)
        return chosen

    given = (part for part in parts if isinstance(part, Value))
    rows = stage("coordinates", (*shape, len(parts)), element, *given)
    return rows.reshape((math.prod(shape), len(parts)))


def _scattered(op: Call, x: Value, coordinates: Value, new: Value, how: str | None) -> Value:
    x = widened(x)
    new = cast(cast(new, op.dtype), x.dtype)
    return emit(relax.op.scatter_nd, x, coordinates, new, _REDUCTIONS[how])


def _masked_put(op: Call, x: Value, at: Indices, new: Value, adds: bool) -> Value:
    *whole, mask = at
    rest = x.rank - len(whole) - mask.rank if mask else -1
    if any(whole) or not mask or math.prod(new.shape[: max(new.rank - rest, 0)]) > 1:
        raise ValueError("with a mask, it must write one value, and have no other index")

    def formula(holds: Scalar, old: Scalar, value: Scalar) -> Scalar:
        value = value.to(old.dtype)
        return select(holds.to("bool"), old + value if adds else value, old)

    new = cast(new, x.dtype).reshape(new.shape[max(new.rank - rest, 0) :])
    return mapped(op.name, formula, mask.along(len(whole), x.rank), widened(x) if adds else x, new)


def _put_rows(x: Value, index: Value, new: Value, dim: int) -> Value:
    """`x` with its rows at `index` replaced. Of two that go to one place, the later stays."""

    def stages(old: te.Tensor, places: te.Tensor, rows: te.Tensor) -> te.Tensor:
        def last(at: Index) -> tirx.Expr:
            k = reduce_axis(index.size)
            goes_here = _checked(Scalar(places(k)), x.shape[dim]).equals(Scalar(at[0]))
            return te.max(select(goes_here, Scalar(k.var), -1).expr, k)

        def element(at: Index) -> tirx.Expr:
            row = rows(*replaced(at, dim, tirx.max(source(at[dim]), 0)))
            return tirx.Select(source(at[dim]) >= 0, row, old(*at))

        source = compute("source", [x.shape[dim]], last)
        return compute("put_rows", shape_of(old), element)

    return layer("put_rows", stages, x, index, cast(new, x.dtype))


@converts("index_put")
def _index_put(op: Call, x: Value, indices: Indices, new: Value, accumulate: bool = False) -> Value:
    if any(not index.size for index in indices if index):
        return x
    if any(index.dtype in ("bool", "uint8") for index in indices if index):
        return _masked_put(op, x, indices, new, accumulate)
    at = _Subscript(x, indices)
    rest, order = [x.shape[dim] for dim in at.others], at.dims + at.others
    new = broadcast(new, at.in_place((*at.shape, *rest)))
    varies = any_varies(*x.shape, *at.shape)
    if (varies or isinstance(x, Changed)) and len(at.dims) == len(at.shape) == 1 and not accumulate:
        return _put_rows(x, at.indices[0], new, at.dims[0])
    if varies:
        raise NotFixed(
            "with sizes that vary, it takes one index of one dimension, and does not add"
        )
    new = new.transposed(np.argsort(at.in_place(range(new.rank))).tolist())
    coordinates, how = _coordinates(at.shape, at.indices), "add" if accumulate else None
    new = new.reshape((coordinates.shape[0], *rest))
    result = _scattered(op, x.transposed(order), coordinates, new, how)
    return result.transposed(np.argsort(order).tolist())


def _identity(reduce: str | None, dtype: str) -> float:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype == "bool":
        return reduce == "amin"
    if reduce == "amax":
        return lowest(dtype)
    return math.inf if is_float(dtype) else int(np.iinfo(dtype).max)


@converts("scatter", "scatter_reduce")
def _scatter(
    op: Call,
    x: Value,
    dim: int,
    index: Value,
    source: Value | float,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if not index.size:
        return x
    x, index = at_least_1d(x), at_least_1d(index)
    parts: list[Value | int] = [*range(x.rank)]
    parts[dim] = _never_negative(index, x.shape[dim])
    coordinates = _coordinates(index.shape, parts)

    def scattered(into: Value, new: Value | float, how: str | None) -> Value:
        if isinstance(new, Value):  # It may be larger than the index.
            new = at_least_1d(new).sliced(dict(enumerate(map(range, index.shape)))).flat()
        else:
            new = number(new, op.dtype).broadcast([index.size])
        return _scattered(op, into, coordinates, new, how)

    start = x if include_self else scattered(x, _identity(reduce, x.dtype), None)
    result = scattered(start, source, reduce)
    if reduce != "mean":
        return result
    counts = scattered(number(int(include_self), x.dtype).broadcast(x.shape), 1, "add")
    divide = Scalar.__truediv__ if result.is_float else Scalar.__floordiv__
    return mapped(op.name, lambda total, count: divide(total, count.maximum(1)), result, counts)


converts.update(
    embedding=lambda op, table, index, *for_gradients: _index_select(op, table, 0, index),
    scatter_add=lambda op, x, dim, index, source: _scatter(op, x, dim, index, source, "add"),
    take=lambda op, x, index: x.flat().take(index, 0),
)
