"""Reductions and normalisations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax

from searchpolicy.graph.frontends.ops.formulas import called
from searchpolicy.graph.frontends.ops.scalars import select
from searchpolicy.graph.frontends.ops.spans import Span
from searchpolicy.graph.frontends.ops.values import Operator, Value, arange, emit, mapped, zeros
from searchpolicy.ir.definition.dims import fixed
from searchpolicy.support.errors import DefinitionError

from .elementwise import power, through_floats
from .node import MICROSOFT, Converters, Node, Operand, widening

converts = Converters()
Axes = Sequence[int]
_Reduction = Callable[[Value, Axes], Value]


def _over(operator: Operator) -> _Reduction:
    return lambda x, axes: x.reduced(operator, axes)


total, mean, greatest = _over(relax.op.sum), _over(relax.op.mean), _over(relax.op.max)


def _log_sum_exp(x: Value, axes: Axes) -> Value:
    shift = mapped("shift", lambda top: select(abs(top) < np.inf, top, 0), greatest(x, axes))
    return emit(relax.op.log, total(emit(relax.op.exp, x - shift), axes)) + shift


_OF_ANY_NUMBER: dict[str, _Reduction] = {
    "ReduceSum": total,
    "ReduceProd": _over(relax.op.prod),
    "ReduceMax": greatest,
    "ReduceMin": _over(relax.op.min),
    "ReduceL1": lambda x, axes: total(emit(relax.op.abs, x), axes),
    "ReduceSumSquare": lambda x, axes: total(x * x, axes),
}
_OF_REALS: dict[str, _Reduction] = {
    "ReduceMean": mean,
    "ReduceL2": lambda x, axes: emit(relax.op.sqrt, total(x * x, axes)),
    "ReduceLogSum": lambda x, axes: emit(relax.op.log, total(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@converts(*_OF_ANY_NUMBER, *_OF_REALS, via=widening)
def _reduce(node: Node) -> Value:
    x = node[0]
    axes = sorted({*map(x.axis, node.numbers(1, "axes"))})
    if not axes and not node.get("noop_with_empty_axes"):
        axes = [*range(x.rank)]
    if node.op in _OF_REALS:
        result = through_floats(lambda x: _OF_REALS[node.op](x, axes), x)
    else:
        result = _OF_ANY_NUMBER[node.op](x.cast("uint8") if x.dtype == "bool" else x, axes)
    if node.get("keepdims"):
        return result
    return result.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("LogSoftmax", via=widening)
def _log_softmax(node: Node) -> Value:
    x, axis = node[0], node.axis()
    axes = [axis] if node.opset >= 13 else range(axis, x.rank)
    below = x - greatest(x, axes)
    # The largest term is 1, and is left out of the sum so that it does not swallow the others.
    lesser = mapped("exp", lambda d: select(d >= 0, 0, d.call("exp")), below)
    tops = mapped("is_top", lambda d: select(d >= 0, d.like(1), 0), below)
    return below - mapped("log1p", called("log1p"), total(tops, axes) - 1 + total(lesser, axes))


def lp_norm(x: Value, p: float, add_up: Callable[[Value], Value]) -> Value:
    """The norm of order `p`, over whatever `add_up` sums."""
    if p == 1:
        return add_up(emit(relax.op.abs, x))
    if p == 2:
        return emit(relax.op.sqrt, add_up(x * x))
    return power(add_up(power(emit(relax.op.abs, x), p)), 1 / p)


@converts("LpNormalization", via=widening)
def _unit_norm(node: Node) -> Value:
    norm = lp_norm(node[0], node.get("p"), lambda terms: total(terms, [node.axis()]))
    return mapped("normalise", lambda x, norm: select(norm.equals(0), 0, x / norm), node[0], norm)


@converts("CumProd", via=widening)
def _cumulative_product(node: Node) -> Value:
    x, axis = node[0], node[0].axis(node.numbers(1)[0])
    order = {axis: range(fixed(x.shape[axis]))[:: -1 if node.get("reverse") else 1]}
    products = emit(relax.op.cumprod, x.sliced(order), axis, x.dtype, bool(node.get("exclusive")))
    return products.sliced(order)


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", via=widening)
def _global_pool(node: Node) -> Value:
    x, axes = node[0], range(2, node[0].rank)
    if node.op == "GlobalLpPool":
        return lp_norm(x, node.get("p"), lambda terms: total(terms, axes))
    return mean(x, axes) if node.op == "GlobalAveragePool" else greatest(x, axes)


def _moments(x: Value, axes: Axes) -> tuple[Value, Value, Value]:
    """`x` less its mean, the mean and the variance.

    The rounding of a large mean can exceed the spread, so what it leaves is taken off too.
    """
    rough = mean(x, axes)
    shifted = x - rough
    centred = shifted - mean(shifted, axes)
    return centred, rough, mean(centred * centred, axes)


def _standardised(x: Value, axes: Axes, epsilon: float) -> Value:
    centred, _, variance = _moments(x, axes)
    return centred / emit(relax.op.sqrt, variance + epsilon)


@converts("MeanVarianceNormalization", via=widening)
def _mean_variance_norm(node: Node) -> Value:
    x = node[0]
    centred, _, variance = _moments(x, [*map(x.axis, node.get("axes"))] or range(x.rank))
    return centred / (emit(relax.op.sqrt, variance) + node.get("epsilon", 1e-9))


@converts("InstanceNormalization", via=widening)
def _instance_norm(node: Node) -> Value:
    x, scale, bias = node.tensors
    normal = _standardised(x, range(2, x.rank), node.get("epsilon"))
    return normal * scale.along(1, x.rank) + bias.along(1, x.rank)


@converts("GroupNormalization", via=widening)
def _group_norm(node: Node) -> Value:
    (x, scale, bias), groups = node.tensors, node.get("num_groups")
    grouped = x.reshape([x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    normal = _standardised(grouped, range(2, grouped.rank), node.get("epsilon"))
    # Before opset 21 there is a weight for each group, and not for each channel.
    scale, bias = (
        w.reshape([groups, w.size // groups]).along(1, normal.rank) for w in (scale, bias)
    )
    return (normal * scale + bias).reshape(x.shape)


@converts("BatchNormalization", via=widening)
def _batch_norm(node: Node) -> tuple[Value, ...]:
    dtype = max(each.dtype for each in node.tensors)
    x, *weights = (each.cast(dtype) for each in node.tensors)
    scale, bias, centre, variance = (each.along(1, x.rank) for each in weights)
    running = []
    if node.get("training_mode"):
        centred, *batch = _moments(x, [0, *range(2, x.rank)])
        for old, new in zip(weights[2:], batch, strict=True):
            kept = node.get("momentum")
            running.append(old * kept + new.reshape(old.shape) * (1 - kept))
        variance = batch[1]
    elif any(node.proto.output[1:]):
        raise DefinitionError("its outputs for training are supported only from opset 14")
    else:
        centred = x - centre
    return centred / emit(relax.op.sqrt, variance + node.get("epsilon")) * scale + bias, *running


def _layer_norm(x: Value, scale: Value, bias: Value | None, axis: int, epsilon: float) -> Value:
    axes = [*range(axis, x.rank)]
    is_plain = all(w.shape == x.shape[axis:] for w in (scale, bias) if w)
    if is_plain and x.dtype == "float32":
        bias = bias or zeros(scale.shape, x.dtype)
        return emit(relax.op.nn.layer_norm, x, scale, bias, axes, epsilon)
    scaled = _standardised(x, axes, epsilon) * scale
    return scaled + bias if bias else scaled


def _statistics(x: Value, axis: int, epsilon: float) -> tuple[Value, Value]:
    """The mean and the inverse of the deviation."""
    _, centre, variance = _moments(x, range(axis, x.rank))
    return centre, x.like(1) / emit(relax.op.sqrt, variance + epsilon)


@converts("LayerNormalization")
def _standard_layer_norm(node: Node) -> tuple[Value, ...]:
    wide = node.widened()
    x, epsilon = wide[0], node.get("epsilon", 1e-5)
    axis = node.axis(-1)
    y = _layer_norm(x, wide[1], wide.optional(2), axis, epsilon).cast(node[0].dtype)
    return y, *(_statistics(x, axis, epsilon) if any(node.proto.output[1:]) else ())


def _root_mean_square(x: Value, axis: int, epsilon: float) -> Value:
    return emit(relax.op.sqrt, mean(x * x, range(axis, x.rank)) + epsilon)


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def _root_mean_square_norm(node: Node) -> tuple[Operand, ...]:
    x, scale = node.widened().tensors
    root = _root_mean_square(x, node.axis(-1), node.get("epsilon", 1e-5))
    y = (x / root).cast(scale.dtype) * scale
    if node.op == "RMSNormalization":
        return (y,)
    return y.cast(node[1].dtype), (x.like(1) / root).cast("float32") if node.wants(1) else None


def _skipped(node: Node, bias: int) -> Value:
    """The sum of the input, the skip connection and the bias at this position."""
    x = node[0] + node[1]
    return x + node[bias] if node.optional(bias) else x


@converts(f"{MICROSOFT}SkipLayerNormalization")
def _skip_layer_norm(node: Node) -> tuple[Operand, ...]:
    wide, dtype, epsilon = node.widened(), node[0].dtype, node.get("epsilon", 1e-12)
    x = _skipped(wide, 4)
    y = _layer_norm(x, wide[2], wide.optional(3), x.rank - 1, epsilon)
    wanted = node.wants(1) or node.wants(2)
    statistics = _statistics(x, x.rank - 1, epsilon) if wanted else (None, None)
    return y.cast(dtype), *statistics, x.cast(dtype)


@converts(f"{MICROSOFT}SkipSimplifiedLayerNormalization")
def _skip_root_mean_square_norm(node: Node) -> tuple[Operand, ...]:
    x, dtype = _skipped(node.widened(), 3), node[0].dtype
    root = _root_mean_square(x, x.rank - 1, node.get("epsilon", 1e-12))
    centre = zeros(root.shape, x.dtype)
    return (x / root * node[2].widened()).cast(dtype), centre, x.like(1) / root, x.cast(dtype)


@converts(f"{MICROSOFT}EmbedLayerNormalization")
def _embedding_layer_norm(node: Node) -> tuple[Operand, ...]:
    def looked_up(table: int, indices: Value) -> Value:
        return node[table].take(indices, 0).widened()

    (batch, length), dtype = node[0].shape, node[2].dtype
    x = looked_up(2, node[0]) + looked_up(3, node.optional(8) or arange(Span(0, length)))
    x = x + looked_up(4, node[1]) if node.optional(1) else x
    y = _layer_norm(x, node[5].widened(), node[6].widened(), 2, node.get("epsilon", 1e-12))
    counts = zeros([batch], "int32")
    if mask := node.optional(7):
        counts = emit(relax.op.sum, emit(relax.op.equal, mask, mask.like(1)).cast("int32"), [1])
    return y.cast(dtype), counts, x.cast(dtype)
