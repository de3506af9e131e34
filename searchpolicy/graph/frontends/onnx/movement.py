"""Constants, shapes, and the operators that only move elements about."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from math import ceil

import numpy as np
import onnx
from onnx.numpy_helper import to_array
from tvm import relax, te, tirx

from searchpolicy.graph.frontends.ops.scalars import constant
from searchpolicy.graph.frontends.ops.size_values import size_value
from searchpolicy.graph.frontends.ops.sizes import Unequal, any_varies, as_index
from searchpolicy.graph.frontends.ops.spans import Span
from searchpolicy.graph.frontends.ops.stages import Index, broadcast_shapes, pad
from searchpolicy.graph.frontends.ops.values import Value, arange, concatenated, emit, layer, stage
from searchpolicy.ir.definition.dims import (
    Dim,
    Extent,
    NotFixed,
    always_equal,
    fixed,
    largest,
    least,
    limits,
    long_division,
    most,
    product,
)
from searchpolicy.support.errors import DefinitionError

from .node import MICROSOFT, Converters, Node, Operand, dtype_of, widening

_MOST_JOINED = 8  # Each element of a concatenation tests for every part.
OF_UNKNOWN_SIZE = ("NonZero", "Unique", "NonMaxSuppression")
UNKNOWN_SIZE = "the shape of its result depends on the model's data"
converts = Converters(
    Concat=lambda node: concatenated(node.tensors, node.axis(1)),
    Expand=lambda node: node[0].broadcast(broadcast_shapes(node[0].shape, node.numbers(1))),
    OptionalHasElement=lambda node: Value(np.array(any(x is not None for x in node.operands))),
    Shape=lambda node: size_value(node[0].shape[node.get("start") : node.get("end")], "int64"),
    Size=lambda node: size_value(node[0].size, "int64"),
    Unsqueeze=lambda node: unsqueezed(node[0], node.numbers(1, "axes")),
)


def dense(sparse: onnx.SparseTensorProto) -> np.ndarray:
    values, indices = to_array(sparse.values), to_array(sparse.indices)
    data = np.zeros(sparse.dims, values.dtype)
    flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, data.shape)
    data.flat[flat] = values
    return data


@converts("Constant")
def _constant(node: Node) -> Value:
    ((kind, given),) = node.attributes.items()
    if kind in ("value", "sparse_value"):
        return Value(to_array(given) if kind == "value" else dense(given))
    dtypes = {"value_float": "float32", "value_int": "int64", "value_string": "object"}
    return Value(np.array(given, dtypes[kind.removesuffix("s")]))


@converts("ConstantOfShape")
def _filled(node: Node) -> Value:
    fill = to_array(node.get("value")) if "value" in node.attributes else np.zeros((), "float32")
    return Value(fill.reshape(())).broadcast(node.numbers(0))


@converts("Range", f"{MICROSOFT}Range", via=widening)
def _range(node: Node) -> Value:
    (start,), (limit,), (step,) = map(node.numbers, range(3))
    if any_varies(start, limit, step):
        if isinstance(step, Dim) or any(n % 1 for n in (start, limit, step)):
            raise NotFixed("with ends that vary, it needs whole numbers and a fixed step")
        low, end = (n if isinstance(n, Dim) else int(n) for n in (start, limit))
        return arange(Span.between(low, end, int(step)), node[0].dtype)

    def element(at: Index, start: te.Tensor, step: te.Tensor) -> tirx.Expr:
        return start() + at[0].astype(start.dtype) * step()

    first, stride = node[0].reshape([]), node[2].reshape([])
    return stage("arange", [ceil((limit - start) / step)], element, first, stride)


@converts("EyeLike")
def _eye(node: Node) -> Value:
    dtype = dtype_of(node.get("dtype")) if "dtype" in node.attributes else node[0].dtype
    ones = stage("eye", node[0].shape, lambda at: tirx.EQ(at[0] + node.get("k"), at[1]))
    return ones.widened().cast(dtype)


@converts(*OF_UNKNOWN_SIZE, "Compress")
def _of_unknown_size(node: Node) -> Value:
    if node.op != "Compress":
        raise DefinitionError(UNKNOWN_SIZE)
    x = node[0] if "axis" in node.attributes else node[0].flat()
    axis, kept = x.axis(node.get("axis", 0)), np.flatnonzero(node.constant(1))
    return x.take(Value(kept), axis) if kept.size else x.sliced({axis: range(0)})


@converts("Identity", "Optional", "OptionalGetElement")
def _same(node: Node) -> Operand:
    return node.operands[0] if node.operands else None


@converts("Dropout")
def _dropout(node: Node) -> tuple[Operand, ...]:
    if any(node.numbers(2)) and node.numbers(1) != [0]:
        raise DefinitionError("in training mode its result is random")
    return node[0], Value(np.array(True)).broadcast(node[0].shape) if node.wants(1) else None


@converts("Reshape")
def _reshape(node: Node) -> Value:
    x, shape = node[0], node.numbers(1, "shape")
    if not node.get("allowzero"):
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    if shape.count(-1) == 1 and all(shape):
        others = -product(shape)
        exact, rest = long_division(x.size, others)  # This holds even where `others` is 0.
        shape[shape.index(-1)] = x.size // others if rest else exact
    return x.reshape(shape)


@converts("Flatten")
def _flatten(node: Node) -> Value:
    x, axis = node[0], node.get("axis")
    return x.reshape([product(x.shape[:axis]), product(x.shape[axis:])])


@converts("Squeeze")
def _squeeze(node: Node) -> Value:
    x, axes = node[0], node.numbers(1, "axes")
    if not axes and any(isinstance(size, Dim) and limits(size)[0] <= 1 for size in x.shape):
        raise NotFixed(f"it names no axes, so its rank changes with the sizes in {list(x.shape)}")
    gone = [*map(x.axis, axes)] or [axis for axis, size in enumerate(x.shape) if size == 1]
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in gone])


def unsqueezed(x: Value, axes: Sequence[int]) -> Value:
    """With new axes of size 1, at these positions of the result."""
    shape = [*x.shape]
    for axis in sorted(axis % (x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return x.reshape(shape)


def stacked(parts: Sequence[Value], axis: int = 0) -> Value:
    """Join any number of like tensors along a new axis."""
    parts = [unsqueezed(x, [axis]) for x in parts]
    while len(parts) > 1:
        starts = range(0, len(parts), _MOST_JOINED)
        parts = [concatenated(parts[n : n + _MOST_JOINED], axis) for n in starts]
    return parts[0]


def _tiled(x: Value, repeats: Sequence[Extent]) -> Value:
    shape = [size * times for size, times in zip(x.shape, repeats, strict=True)]
    if all(1 in pair for pair in zip(x.shape, repeats, strict=True)):
        return x.broadcast(shape)

    def source(at: Index) -> Index:
        rows = zip(at, x.shape, repeats, strict=True)
        return [i if times == 1 else i % as_index(most(size, 1)) for i, size, times in rows]

    return x.viewed("tile", shape, source)


@converts("Tile")
def _tile(node: Node) -> Value:
    x, repeats = node[0], node.numbers(1)
    if node.opset < 6:
        along = x.axis(int(node.numbers(2)[0]))
        repeats = [int(repeats[0]) if axis == along else 1 for axis in range(x.rank)]
    if node.varies:
        return _tiled(x, repeats)
    return emit(relax.op.tile, x, repeats) if x.rank else x


def pieces(x: Value, axis: int, sizes: Sequence[Extent]) -> list[Value]:
    """Cut `x` along an axis into parts of these sizes."""
    if not always_equal(sum(sizes), x.shape[axis]) or any(limits(n)[0] < 0 for n in sizes):
        words = f"an axis of {x.shape[axis]} cannot be cut into {list(sizes)}"
        raise Unequal(words, sum(sizes), x.shape[axis])
    starts = itertools.accumulate(sizes, initial=0)
    return [x.sliced({axis: Span(*pair)}) for pair in zip(starts, sizes, strict=False)]


@converts("Split")
def _split(node: Node) -> tuple[Value, ...]:
    axis, count = node.axis(0), len(node.proto.output)
    length = node[0].shape[axis]
    each = -(-length // count)
    even = [most(0, least(each, length - n * each)) for n in range(count)]
    given = [n if isinstance(n, Dim) else int(n) for n in node.numbers(1, "split")]
    return tuple(pieces(node[0], axis, given or even))


def slice_spans(node: Node) -> dict[int, Span]:
    """The positions that a Slice keeps."""
    x, starts, ends = node[0], node.numbers(1, "starts"), node.numbers(2, "ends")
    axes, steps = node.numbers(3, "axes") or range(len(starts)), node.numbers(4)
    spans = {}
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(ends), strict=True):
        size = x.shape[axis]
        if not fixed(step):
            raise DefinitionError("its step is 0")
        span = Span.of_slice(size, start, end, step)
        # Unlike Python, ONNX moves a start that lies before the axis up to 0 going backwards too.
        if step < 0 and limits(span.start)[0] < 0:
            span = Span.of_slice(size, most(span.start, 0), end, step)
        spans[x.axis(axis)] = span
    return spans


@converts("Slice")
def _slice(node: Node) -> Value:
    return node[0].sliced(slice_spans(node))


def _folded_back(i: tirx.Expr, extent: Extent, reach: Extent, mode: str) -> tirx.Expr:
    """The position inside an axis that position `i`, at most `reach` outside it, repeats."""
    size, period = as_index(extent), as_index(2 * extent - 2)
    if mode == "wrap":
        return i % size
    if mode == "edge" or extent == 1:
        return tirx.min(tirx.max(i, 0), size - 1)
    if mode != "reflect":
        raise DefinitionError(f"its mode {mode!r:.80} is unknown")
    # A reader can take in an index that has no division.
    is_near = largest(reach - extent) < 0
    turn = tirx.max(i, -i) if is_near else i % as_index(most(2 * extent - 2, 1))
    return tirx.max(tirx.min(tirx.min(turn, period - turn), size - 1), 0)


@converts("Pad", f"{MICROSOFT}Pad")
def _pad(node: Node) -> Value:
    x, pads = node[0], node.numbers(1, "pads" if node.opset > 1 else "paddings")
    before, after = (list[Extent]([0] * x.rank) for _ in range(2))
    for n, axis in enumerate(node.numbers(3) or range(x.rank)):
        before[axis], after[axis] = pads[n], pads[n + len(pads) // 2]
    shape = [a + size + b for a, size, b in zip(before, x.shape, after, strict=True)]
    if (mode := node.get("mode", "constant")) == "constant":
        if not any(pads):
            return x
        if (fill := node.optional(2)) and fill.size:
            return layer("pad", lambda x, fill: pad(x, before, shape, fill()), x, fill.reshape([]))
        literal = constant(node.get("value", 0), x.dtype).expr
        return layer("pad", lambda x: pad(x, before, shape, literal), x)
    cuts = zip(before, x.shape, after, strict=True)
    ends = ((most(-a, 0), size + least(b, 0)) for a, size, b in cuts)
    kept = x.sliced({axis: Span.between(*pair) for axis, pair in enumerate(ends)})

    def source(at: Index) -> Index:
        return [
            _folded_back(i - as_index(most(a, 0)), size, most(a, b), mode)
            if largest(most(a, b)) > 0
            else i
            for i, a, b, size in zip(at, before, after, kept.shape, strict=True)
        ]

    return kept.viewed("pad", shape, source)


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Value:
    (n, c, h, w), block = node[0].shape, node.get("blocksize")
    blocks = node[0].reshape([n, c, h // block, block, w // block, block])
    order = (0, 1, 3, 5, 2, 4) if node.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return blocks.transposed(order).reshape([n, c * block**2, h // block, w // block])
