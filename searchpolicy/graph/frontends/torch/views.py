"""Operators that move elements by their positions alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from tvm import te, tirx

from searchpolicy.graph.frontends.ops.sizes import as_index, require_equal
from searchpolicy.graph.frontends.ops.spans import Span
from searchpolicy.graph.frontends.ops.stages import Index, pad, replaced
from searchpolicy.graph.frontends.ops.values import Value, concatenated, layer, stage
from searchpolicy.ir.definition.dims import Dim, Extent, NotFixed, limits

from .call import (
    Call,
    Constant,
    Converters,
    Extents,
    Ints,
    Results,
    at_least_1d,
    broadcast,
    cast,
    number,
)
from .deferred import Deferred, joined

Bound = Extent | None
_SAME_ELEMENTS = (
    "view", "_unsafe_view", "view_copy", "unsqueeze", "clone", "alias", "detach",
    "prims_copy_strided",
)  # fmt: skip
converts = Converters(
    dict.fromkeys(_SAME_ELEMENTS, lambda op, x, *sizes: x),
    copy=lambda op, old, new, non_blocking=False: broadcast(new, op.shape),
    expand=lambda op, x, size, implicit=False: x.broadcast(op.shape),
    permute=lambda op, x, dims: x.transposed([*map(x.axis, dims)]),
)


@converts("squeeze")
def _squeeze(op: Call, x: Value, dims: Ints | int | None = None) -> Value:
    listed = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    for size in (at_least_1d(x).shape[dim] for dim in listed):
        if isinstance(size, Dim) and limits(size)[0] <= 1:
            raise NotFixed(f"it drops a dimension only when {size} is 1")
    return x


def _require_length(span: Span, length: Extent) -> Span:
    """torch works a slice's length out as if no size were 0 or 1."""
    words = f"it takes {span.count} elements, which is not always {length}. Narrow the ranges"
    require_equal(span.count, length, words)
    return Span(span.start, length, span.step)


@converts("slice")
def _slice(
    op: Call, x: Value, dim: int = 0, start: Bound = 0, end: Bound = None, step: int = 1
) -> Value:
    span = Span.of_slice(x.shape[dim], start, end, step)
    return x.sliced({x.axis(dim): _require_length(span, op.shape[dim])})


def _position(index: Extent, size: Extent) -> Extent:
    """An index as counted from the start."""
    position = index + size if index < 0 else index
    if not 0 <= position < size:
        raise ValueError(f"the index {index} is out of range for the size {size}")
    return position


@converts("select")
def _select(op: Call, x: Value, dim: int, index: Extent) -> Value:
    dim, place = x.axis(dim), as_index(_position(index, x.shape[dim]))
    return x.viewed(op.name, op.shape, lambda at: (*at[:dim], place, *at[dim:]))


@converts("split_with_sizes")
def _split(op: Call, x: Value, sizes: Extents, dim: int = 0) -> Results:
    require_equal(sum(sizes), x.shape[dim], f"the parts {[*sizes]} do not make {x.shape[dim]}")
    spans = map(Span, accumulate(sizes, initial=0), sizes)
    return [partial(x.sliced, {x.axis(dim): span}) for span in spans]


@converts("flip")
def _flip(op: Call, x: Value, dims: Ints) -> Value:
    def source(at: Index) -> Index:
        return [as_index(x.shape[n] - 1) - i if n in axes else i for n, i in enumerate(at)]

    axes = {*map(at_least_1d(x).axis, dims)}
    return x.viewed(op.name, x.shape, source)


@converts("repeat")
def _repeat(op: Call, x: Value, repeats: Extents) -> Value:
    def source(at: Index) -> Index:
        return [i % as_index(size) for i, size in zip(at[len(at) - x.rank :], x.shape, strict=True)]

    return x.viewed(op.name, op.shape, source)


@converts("unfold")
def _unfold(op: Call, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return x
    dim = x.axis(dim)
    if size > x.shape[dim]:
        raise ValueError(f"a window of {size} does not fit in {x.shape[dim]}")
    return x.viewed(op.name, op.shape, lambda at: replaced(at[:-1], dim, at[dim] * step + at[-1]))


@converts("diagonal")
def _diagonal(op: Call, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    starts = {x.axis(dim1): max(-offset, 0), x.axis(dim2): max(offset, 0)}

    def source(at: Index) -> Index:
        rest = iter(at)
        return [at[-1] + starts[n] if n in starts else next(rest) for n in range(x.rank)]

    return x.viewed(op.name, op.shape, source)


@converts("diagonal_scatter")
def _diagonal_scatter(
    op: Call, x: Value, new: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    row, column = x.axis(dim1), x.axis(dim2)

    def element(at: Index, old: te.Tensor, diagonal: te.Tensor) -> tirx.Expr:
        rest = [i for n, i in enumerate(at) if n not in (row, column)]
        along = tirx.min(at[row if offset >= 0 else column], as_index(new.shape[-1] - 1))
        is_on = tirx.EQ(at[column], at[row] + offset)
        return tirx.if_then_else(is_on, diagonal(*rest, along), old(*at))

    return stage(op.name, x.shape, element, x, cast(new, x.dtype)) if new.size else x


@converts("slice_scatter")
def _slice_scatter(
    op: Call, x: Value, new: Value, dim: int = 0, start: Bound = 0, end: Bound = None, step: int = 1
) -> Value:
    dim = x.axis(dim)
    taken = _require_length(Span.of_slice(x.shape[dim], start, end, step), new.shape[dim])
    if taken.count in (0, x.shape[dim]):
        return new if taken.count else x
    first, last = as_index(taken.start), as_index(taken.start + (taken.count - 1) * step)

    def element(at: Index, old: te.Tensor, part: te.Tensor) -> tirx.Expr:
        place = at[dim] - first
        is_inside = tirx.all(at[dim] >= first, at[dim] <= last)
        if step > 1:
            is_inside = tirx.all(is_inside, tirx.EQ(place % step, tirx.const(0, "int64")))
        return tirx.if_then_else(is_inside, part(*replaced(at, dim, place // step)), old(*at))

    return stage(op.name, x.shape, element, x, cast(new, x.dtype))


@converts("select_scatter")
def _select_scatter(op: Call, x: Value, new: Value, dim: int, index: Extent) -> Value:
    dim, index = x.axis(dim), _position(index, x.shape[dim])
    return _slice_scatter(op, x, new.reshape(replaced(x.shape, dim, 1)), dim, index, index + 1)


@converts("cat")
def _cat(op: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    filled = [cast(part, op.dtype) for part in parts if part.size]
    if all(isinstance(part, Deferred) and not part.varies for part in filled):
        return joined(filled, filled[0].axis(dim))
    return concatenated(filled, dim)


@converts("constant_pad_nd")
def _pad(op: Call, x: Value, pads: Extents, value: float = 0) -> Value:
    before, fill = [*[0] * (x.rank - len(pads) // 2), *pads[-2::-2]], number(value, x.dtype)
    if not x.size:
        return fill.broadcast(op.shape)
    return layer(op.name, lambda x, fill: pad(x, before, op.shape, fill()), x, fill)


@converts("tril", "triu")
def _triangle(op: Call, x: Value, diagonal: Extent = 0) -> Value:
    def element(at: Index, data: te.Tensor) -> tirx.Expr:
        above, edge = at[-1] - at[-2], as_index(diagonal)
        is_kept = above <= edge if op.name == "tril" else above >= edge
        return tirx.Select(is_kept, data(*at), tirx.const(0, x.dtype))

    return stage(op.name, x.shape, element, x)


def _offset(at: Index, strides: Ints) -> tirx.Expr:
    return sum(i * stride for i, stride in zip(at, strides, strict=True))


def _in_memory(op: Call, size: Ints, strides: Ints, start: Bound) -> tuple[list[int], int]:
    """The operand's dimensions from the slowest to the fastest, and where a view starts in it."""
    example, reach = op.examples[0], _offset([n - 1 for n in size], strides)
    order = sorted(range(example.dim()), key=lambda dim: -example.stride(dim))
    start = 0 if start is None else start - example.storage_offset()
    if not example.permute(order).is_contiguous() or not 0 <= start < example.numel() - reach:
        raise ValueError("it reads memory outside its operand. Apply it to a contiguous tensor")
    return order, start


@converts("as_strided", "as_strided_copy")
def _as_strided(op: Call, x: Value, size: Ints, strides: Ints, start: Bound = None) -> Value:
    order, first = _in_memory(op, size, strides, start)
    memory = x.transposed(order).flat()
    return memory.viewed(op.name, size, lambda at: [first + _offset(at, strides)])


@converts("as_strided_scatter")
def _as_strided_scatter(
    op: Call, x: Value, new: Value, size: Ints, strides: Ints, start: Bound = None
) -> Value:
    order, first = _in_memory(op, size, strides, start)
    # Where each element lies in the old and the new, joined.
    places = torch.arange(x.size).as_strided(size, strides, first).reshape(-1)
    sources = torch.arange(x.size).index_put((places,), x.size + torch.arange(len(places)))
    sources = sources.reshape([x.shape[dim] for dim in order])
    sources = sources.permute([order.index(dim) for dim in range(x.rank)])
    return _cat(op, [x.transposed(order).flat(), new.flat()]).take(Constant(sources), 0)
