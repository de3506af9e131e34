"""Resize along axes whose sizes vary, with tables that each call makes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from operator import add, mul

import numpy as np
from tvm import te, tirx

from searchpolicy.graph.frontends.ops.scalars import Scalar, select
from searchpolicy.graph.frontends.ops.sizes import as_tir
from searchpolicy.graph.frontends.ops.stages import Index
from searchpolicy.graph.frontends.ops.values import Value, stage
from searchpolicy.ir.definition.dims import Dim, Extent, NotFixed, largest, limits, long_division

from .node import Node

_ROUNDINGS: dict[str, Callable[[Scalar], Scalar]] = {
    "round_prefer_floor": lambda at: (at - 0.5).call("ceil"),
    "round_prefer_ceil": lambda at: (at + 0.5).call("floor"),
    "floor": lambda at: at.call("floor"),
    "ceil": lambda at: at.call("ceil"),
}
# With a whole factor, these repeat each element.
_REPEATING = {
    ("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor"),
    ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil"),
    ("pytorch_half_pixel", "round_prefer_floor"), ("pytorch_half_pixel", "round_prefer_ceil"),
}  # fmt: skip
_MOST_TERMS = 16
_LARGEST_EXACT = 1 << 24  # In float32.


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `old` to `new` elements, by a `scale` if the file gives one."""

    old: Extent
    new: Extent
    scale: float | None

    @property
    def whole_factor(self) -> int:
        """How many times longer it becomes, or 0 if that is not one whole number."""
        times, rest = long_division(self.new, self.old)
        return times if isinstance(times, int) and not rest and self.scale in (None, times) else 0

    def source(self, i: tirx.Expr, transformation: str) -> Scalar:
        """Where a new element lies among the old ones, in float32 as in ONNX Runtime."""
        at = Scalar(i).to("float32")
        old, new = at.like(self.old), at.like(self.new)
        scale = new / old if self.scale is None else at.like(self.scale)
        centred = (at + 0.5) / scale - 0.5
        sources = {
            "asymmetric": at / scale,
            "tf_half_pixel_for_nn": (at + 0.5) / scale,
            "half_pixel": centred,
            "pytorch_half_pixel": select(new > 1, centred, 0),
            "align_corners": at * (old - 1) / (new - 1).maximum(1),
            "half_pixel_symmetric": old / 2 * (1 - new / (scale * old)) + centred,
        }
        if transformation not in sources:
            raise NotFixed(
                f"its coordinate transformation {transformation!r:.80} needs fixed sizes"
            )
        return sources[transformation]


def _scaled(old: Extent, scale: float) -> Extent:
    if not isinstance(old, Dim):
        return int(np.float32(old) * np.float32(scale))
    exact = Fraction(scale)
    if largest(old) * exact.numerator > _LARGEST_EXACT:
        raise NotFixed(f"its scale {scale:g} rounds a size that varies. Export it with sizes")
    return old * exact.numerator // exact.denominator


def _axes(node: Node) -> dict[int, _Axis]:
    x = node[0]
    axes = [*map(x.axis, node.get("axes", range(x.rank)))]
    has_region = node.op == "Resize" and node.opset > 10
    if scales := node.numbers(2 if has_region else 1, "scales"):
        news = [_scaled(x.shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    elif node.get("keep_aspect_ratio_policy", "stretch") == "stretch":
        news, scales = node.numbers(3), [None] * len(axes)
    else:
        raise NotFixed("its attribute keep_aspect_ratio_policy needs fixed sizes")
    if min(limits(size)[0] for size in news) < 1:
        raise NotFixed(f"its new sizes, {news}, must be at least 1")
    found = zip(axes, news, scales, strict=True)
    return {n: _Axis(x.shape[n], new, s) for n, new, s in found if (new, s or 1) != (x.shape[n], 1)}


def _cubic(distance: Scalar, a: float) -> Scalar:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return select(distance <= 1, near, a * (distance - 1) * (distance - 2) * (distance - 2))


def _first_tap(node: Node, axis: _Axis, i: tirx.Expr) -> tuple[Scalar, Scalar]:
    """The first old position that a new element is made of, and where that element lies."""
    source = axis.source(i, node.get("coordinate_transformation_mode", "asymmetric"))
    if node.get("mode") == "nearest":
        return _ROUNDINGS[_rounding(node, axis)](source), source
    if node.get("mode") == "cubic":
        return source.call("floor") - 1, source
    source = source.maximum(0).minimum(axis.old - 1)
    return source.call("floor"), source


def _rounding(node: Node, axis: _Axis) -> str:
    return str(node.get("nearest_mode", "floor" if (axis.scale or 1) >= 1 else "ceil"))


def _repeats(node: Node, axis: _Axis) -> int:
    """How often each old element is copied, if that is all that happens. Otherwise 0."""
    way = node.get("coordinate_transformation_mode", "asymmetric"), _rounding(node, axis)
    return axis.whole_factor if node.get("mode") == "nearest" and way in _REPEATING else 0


def _tables(node: Node, axis: _Axis, taps: int) -> list[Value]:
    """Each new element's first tap and, if there are several, the weights of all."""

    def weight(at: Index) -> tirx.Expr:
        first, source = _first_tap(node, axis, at[0])
        distance = abs(first + Scalar(at[1]).to("float32") - source)
        return (1 - distance if taps == 2 else _cubic(distance, node.get("cubic_coeff_a"))).expr

    firsts = stage("taps", [axis.new], lambda at: _first_tap(node, axis, at[0])[0].to("int64").expr)
    return [firsts, stage("weights", [axis.new, taps], weight)] if taps > 1 else [firsts]


def resized(node: Node) -> Value:
    x, axes, mode = node[0], _axes(node), node.get("mode")
    for option in filter(node.get, ("antialias", "exclude_outside", "height_scale")):
        raise NotFixed(f"its attribute {option} needs fixed sizes")
    taps = {"nearest": 1, "cubic": 4}.get(mode, 2)
    if taps > 1 and (not x.is_float or taps ** len(axes) > _MOST_TERMS):
        raise NotFixed(f"with sizes that vary, it interpolates floats, from {_MOST_TERMS} at most")
    tables = {n: _tables(node, axis, taps) for n, axis in axes.items() if not _repeats(node, axis)}

    def element(at: Index, source: te.Tensor, *given: te.Tensor) -> tirx.Expr:
        terms = []
        for chosen in itertools.product(range(taps), repeat=len(axes)):
            index, factors, table = [*at], [], iter(given)
            for (n, axis), tap in zip(axes.items(), chosen, strict=True):
                if n not in tables:
                    index[n] = at[n] // _repeats(node, axis)
                    continue
                index[n] = tirx.max(tirx.min(next(table)[at[n]] + tap, as_tir(axis.old - 1)), 0)
                factors += [next(table)[at[n], tap].astype(source.dtype)] if taps > 1 else []
            terms.append(reduce(mul, [*factors, source(*index)]))
        return reduce(add, terms)

    shape = [axes[n].new if n in axes else size for n, size in enumerate(x.shape)]
    operands = x.widened() if taps > 1 else x, *itertools.chain(*tables.values())
    return stage("resize", shape, element, *operands) if axes else x
