"""Gathers, scatters and selections by index."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx

from searchpolicy.graph.frontends.ops.formulas import sort_key
from searchpolicy.graph.frontends.ops.placing import overwritten
from searchpolicy.graph.frontends.ops.scalars import select
from searchpolicy.graph.frontends.ops.size_values import SizeValue
from searchpolicy.graph.frontends.ops.sizes import any_varies, as_index
from searchpolicy.graph.frontends.ops.spans import Span
from searchpolicy.graph.frontends.ops.stages import Index, replaced
from searchpolicy.graph.frontends.ops.values import Value, arange, concatenated, emit, mapped, stage
from searchpolicy.ir.definition.dims import Extent, NotFixed, fixed, largest, limits, product
from searchpolicy.support.errors import DefinitionError

from .coordinates import gathered_view, written_slice
from .elementwise import cast
from .movement import unsqueezed
from .node import MICROSOFT, Converters, Node, widening

converts = Converters()
_COMBINED = {
    "add": relax.op.add, "mul": relax.op.multiply, "max": relax.op.maximum, "min": relax.op.minimum,
}  # fmt: skip


def _checked(indices: Value, sizes: Extent | Sequence[Extent]) -> Value:
    """Constant indices, counted from the start. Others are tested when the model is called."""
    if indices.data is None:
        return indices
    listed = sizes if isinstance(sizes, Sequence) else [sizes]
    data, tops = indices.data.astype("int64"), np.array([*map(largest, listed)])
    tops = tops if listed is sizes else tops[0]
    if (outside := (data < -tops) | (data >= tops)).any():
        size = np.broadcast_to(tops, data.shape)[outside][0]
        raise DefinitionError(f"its index {data[outside][0]} is outside an axis of {size}")
    return indices if any_varies(*listed) else Value(data % tops)


def unwrapped(indices: Value, size: Extent) -> Value:
    """Indices into an axis of `size`, for which a negative one is an error too."""
    if indices.data is not None:
        return _checked(Value(np.where(indices.data < 0, largest(size), indices.data)), size)
    return mapped("index", lambda n: select(n < 0, size, n), indices.cast("int64"))


def within(counts: Value, low: Extent, high: Extent) -> Value:
    """The same whole numbers, as int64. One outside `low` to `high` is an error, as an index is."""
    if any_varies(low, high):
        tested = mapped("index", lambda n: select(n < low, high + 1, n), counts.cast("int64"))
        return arange(Span(0, high + 1)).take(tested, 0)
    low, high = fixed(low), fixed(high)
    if counts.data is None:
        return Value(np.arange(low, high + 1)).take(unwrapped(counts - low, high + 1 - low), 0)
    if (outside := (counts.data < low) | (counts.data > high)).any():
        raise DefinitionError(f"its length {counts.data[outside][0]} is not from {low} to {high}")
    return counts.cast("int64")


def _positions(shape: Sequence[Extent], axis: int) -> Value:
    """Each element's position along one axis."""
    return stage("arange", shape, lambda at: at[axis].astype("int64"))


def _only_position(indices: Value, size: Extent) -> Extent | None:
    """The index, if there is one, it is known, and it always lies inside an axis of `size`."""
    known = indices.formulas if isinstance(indices, SizeValue) else indices.data
    if known is None or indices.size != 1:
        return None
    index: Extent = known.item()
    index = index + size if largest(index) < 0 else index
    return index if min(limits(index)[0], limits(size - 1 - index)[0]) >= 0 else None


@converts("Gather")
def _gather(node: Node) -> Value:
    x, axis = node[0], node.axis()
    indices = _checked(node[1], x.shape[axis])
    if (first := _only_position(indices, x.shape[axis])) is None:
        return (gathered_view(node, axis) if node.varies else None) or x.take(indices, axis)
    return x.sliced({axis: Span(first, 1)}).reshape(replaced(x.shape, axis, *indices.shape))


@converts("GatherElements")
def _gather_elements(node: Node) -> Value:
    return node[0].gather(_checked(node[1], node[0].shape[node.axis()]), node.axis())


def _gathered(x: Value, indices: Value, batch: int, depth: int) -> Value:
    """GatherND with no reshape, which would merge sizes that vary."""
    last = indices.rank - 1
    columns = [
        arange(Span(0, x.shape[batch + n])).take(indices.sliced({last: Span(n, 1)}), 0)
        for n in range(depth)
    ]

    def element(at: Index, source: te.Tensor, *tested: te.Tensor) -> tirx.Expr:
        return source(*at[:batch], *(column(*at[:last], 0) for column in tested), *at[last:])

    return stage("gather", [*indices.shape[:-1], *x.shape[batch + depth :]], element, x, *columns)


@converts("GatherND", f"{MICROSOFT}GatherND")
def _gather_by_coordinates(node: Node) -> Value:
    (x, indices), batch = node.tensors, node.get("batch_dims", 0)
    depth = fixed(indices.shape[-1])
    if node.varies:
        return gathered_view(node, batch, batch) or _gathered(x, indices, batch, depth)
    rest = x.shape[batch + depth :]
    # Relax's operator is sure only of one batch axis and one list of int64 coordinates.
    table = x.reshape([product(x.shape[:batch]), *x.shape[batch:]])
    indices = _checked(indices, x.shape[batch : batch + depth]).cast("int64")
    rows = indices.reshape([table.shape[0], product(indices.shape[batch:-1]), depth])
    return emit(relax.op.gather_nd, table, rows, 1).reshape([*indices.shape[:-1], *rest])


@converts("ReverseSequence")
def _reverse_sequences(node: Node) -> Value:
    x, time, batch = node[0], node.get("time_axis"), node.get("batch_axis")
    node.require_shape(1, [x.shape[batch]])

    def element(at: Index, source: te.Tensor, lengths: te.Tensor) -> tirx.Expr:
        mirrored = lengths[at[batch]] - 1 - at[time]
        position = tirx.Select(mirrored < 0, at[time], mirrored)
        return source(
            *replaced(at, time, tirx.max(tirx.min(position, as_index(x.shape[time] - 1)), 0))
        )

    return stage("reverse", x.shape, element, x, within(node[1], 0, x.shape[time]))


def _reduction(node: Node) -> str:
    name = str(node.get("reduction", "none"))
    if node[0].dtype == "bool":
        name = {"add": "max", "mul": "min"}.get(name, name)
    return "update" if name == "none" else name


def _as_numbers(node: Node) -> list[Value]:
    """The data, indices and updates of a scatter. Relax cannot combine bools."""
    return [x.cast("uint8") if x.dtype == "bool" else x for x in node.tensors]


def _scattered(x: Value, indices: Value, updates: Value, reduction: str) -> Value:
    if reduction == "mean":  # Of an element's old value and all its updates.
        ones = [x.like(1).broadcast(each.shape) for each in (x, updates)]
        counts = _scattered(ones[0], indices, ones[1], "add")
        divide = relax.op.divide if x.is_float else relax.op.floor_divide
        return emit(divide, _scattered(x, indices, updates, "add"), counts)
    count, depth = product(indices.shape[:-1]), fixed(indices.shape[-1])
    rows = _checked(indices, x.shape[:depth]).cast("int64").reshape([count, depth])
    return emit(relax.op.scatter_nd, x, rows, updates.reshape([count, *x.shape[depth:]]), reduction)


@converts("ScatterND", via=widening)
def _scatter_by_coordinates(node: Node) -> Value:
    if node.varies and node[2].size:
        spans, new = written_slice(node)
        if (reduction := _reduction(node)) != "update":
            new = emit(_COMBINED[reduction], node[0].sliced(spans), new)
        return overwritten(node[0], spans, new)
    x, indices, updates = _as_numbers(node)
    return _scattered(x, indices, updates, _reduction(node)) if updates.size else x


@converts("ScatterElements", "Scatter", via=widening)
def _scatter_elements(node: Node) -> Value:
    x, indices, updates = _as_numbers(node)
    if not updates.size:
        return x
    if node.varies:
        raise NotFixed(f"it cannot take sizes that vary, as in {[*x.shape]} or {[*updates.shape]}")
    axis = node.axis()
    indices = _checked(indices, x.shape[axis]).cast("int64")
    is_full = all(indices.shape[n] == x.shape[n] for n in range(x.rank) if n != axis)
    if is_full and _reduction(node) != "mean":
        return emit(relax.op.scatter_elements, x, indices, updates, axis, _reduction(node))
    # Relax's operator takes the other axes to be as long as the data's, and has no true mean.
    column = indices.reshape([*indices.shape, 1])
    columns = [column if n == axis else _positions(column.shape, n) for n in range(x.rank)]
    return _scattered(x, concatenated(columns, x.rank), updates, _reduction(node))


@converts("MaxUnpool", via=widening)
def _unpool(node: Node) -> Value:
    x, indices, kernel = node[0], node[1], node.get("kernel_shape")
    strides, pads = node.get("strides", [1] * len(kernel)), node.get("pads", [0] * 2 * len(kernel))
    shape = [*x.shape[:2]]
    for n, size in enumerate(x.shape[2:]):
        shape.append((size - 1) * strides[n] + kernel[n] - pads[n] - pads[n + len(kernel)])
    shape = node.numbers(2) or shape
    zeros = x.like(0).broadcast([product(shape)])
    return _scattered(zeros, indices.reshape([indices.size, 1]), x, "update").reshape(shape)


def _one_hot(indices: Value, depth: Extent, axis: int, values: Value) -> Value:
    """Add an axis that has `values[1]` at each index, and `values[0]` everywhere else."""
    indices = unsqueezed(indices, [axis])
    axis = indices.axis(axis)

    def element(at: Index, index: te.Tensor, choices: te.Tensor) -> tirx.Expr:
        is_on = tirx.EQ(index(*replaced(at, axis, 0)), at[axis])
        return tirx.Select(is_on, choices[1], choices[0])

    return stage("one_hot", replaced(indices.shape, axis, depth), element, indices, values)


@converts("OneHot")
def _one_hot_of_classes(node: Node) -> Value:
    indices, (depth,) = cast(node[0], "int64"), node.numbers(1)
    depth = depth if any_varies(depth) else int(depth)
    if node.opset >= 11:
        indices = mapped("wrap", lambda i: select(i < 0, i + depth, i), indices)
    return _one_hot(indices, depth, node.get("axis"), node[2])


@converts("Hardmax", via=widening)
def _hardmax(node: Node) -> Value:
    x, axis = node[0], node.axis()
    if node.opset < 13:  # All the later axes count as one.
        x = x.reshape([*x.shape[:axis], product(x.shape[axis:])])
    hot = _one_hot(emit(relax.op.argmax, x, axis), x.shape[axis], axis, x.like([0, 1]))
    return hot.reshape(node[0].shape)


@converts("TopK")
def _top(node: Node) -> tuple[Value, Value]:
    x, axis = node[0], node.axis()
    (count,) = node.numbers(1) or [node.get("k")]
    keys = mapped("sort_key", sort_key, x.widened())
    order = emit(relax.op.topk, keys, count, axis, "indices", node.get("largest", 1), "int64")
    return x.gather(order, axis), order
