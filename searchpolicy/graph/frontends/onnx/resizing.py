"""Resize, as a weighted gather with tables that are made at import."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from math import ceil, prod
from operator import add, mul

import numpy as np
from tvm import relax, te, tirx

from searchpolicy.graph.frontends.ops.stages import Index
from searchpolicy.graph.frontends.ops.values import Value, emit, stage
from searchpolicy.ir.definition.dims import fixed
from searchpolicy.support.errors import DefinitionError

from .by_relax import by_relax
from .node import Converters, Node
from .resizing_sizes import resized

converts = Converters()
_CROPPING = "tf_crop_and_resize"
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_MOST_TERMS = 16  # As in a bicubic resize. With more, each axis takes a pass of its table.
_LONGEST_AXIS = 1 << 24  # Beyond this, float32 cannot tell positions apart.


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `old` to `new` elements. A crop keeps only a `region` of 0 to 1."""

    old: int
    new: int
    scale: float
    region: tuple[float, float]
    transformation: str

    def sources(self, real: type[np.floating]) -> np.ndarray:
        """Where each new element lies among the old ones."""
        at, scale, last = np.arange(self.new, dtype=real), real(self.scale), self.old - 1
        mode = self.transformation
        if mode == "asymmetric":
            return at / scale
        if mode == "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        if mode in ("align_corners", "pytorch_half_pixel") and self.new == 1:
            return at
        if mode == "align_corners":
            return at * last / (self.new - 1)
        if mode == _CROPPING:
            start, end = map(real, self.region)
            if self.new == 1:
                return at + (start + end) * last / 2
            return start * last + at * (end - start) * last / (self.new - 1)
        if mode == "half_pixel_symmetric":
            return self.old / 2 * (1 - self.new / (scale * self.old)) + (at + 0.5) / scale - 0.5
        if mode not in ("half_pixel", "pytorch_half_pixel"):
            raise DefinitionError(f"its coordinate transformation {mode!r:.80} is unknown")
        return (at + 0.5) / scale - 0.5


@dataclass(frozen=True)
class _Taps:
    """A row for each new element: the old ones that it is made of and, unless copied, how much."""

    picks: np.ndarray
    weights: np.ndarray | None

    @property
    def count(self) -> int:
        return int(self.picks.shape[1])

    def repeats(self, old: int) -> int:
        """How often each old element is copied, if that is all that happens. Otherwise 0."""
        times = len(self.picks) // old
        return times if np.array_equal(self.picks, np.arange(old).repeat(times)[:, None]) else 0


def _axes(node: Node, transformation: str) -> dict[int, _Axis]:
    x = node[0]
    axes = [*map(x.axis, node.get("axes", range(x.rank)))]
    olds = np.array([x.shape[axis] for axis in axes])
    if "height_scale" in node.attributes:
        scales = np.array([1, 1, node.get("height_scale"), node.get("width_scale")])
    else:
        has_region = node.op == "Resize" and node.opset > 10
        scales = np.array(node.numbers(2 if has_region else 1, "scales"))
    if scales.size:
        news = np.floor(scales.astype("float32") * olds.astype("float32"))
    else:
        news = np.array(node.numbers(3))
        scales, policy = news / olds, node.get("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            news = np.floor(scales * olds + 0.5)
    if not ((news >= 1) & (news <= _LONGEST_AXIS)).all():
        raise DefinitionError(f"its new sizes must be from 1 to {_LONGEST_AXIS}")
    region = node.numbers(1) if transformation == _CROPPING and node[1].data is not None else []
    region = region or [0] * len(axes) + [1] * len(axes)
    ends = [(region[n], region[n + len(axes)]) for n in range(len(axes))]
    return {
        axis: _Axis(fixed(x.shape[axis]), int(news[n]), scales[n], ends[n], transformation)
        for n, axis in enumerate(axes)
    }


def _nearest(node: Node, sizes: _Axis) -> _Taps:
    rounding = node.get("nearest_mode", "floor" if sizes.scale >= 1 else "ceil")
    # In float32, so that a position which is all but a tie falls as it does in ONNX Runtime.
    sources = _ROUNDINGS[rounding](sizes.sources(np.float32))
    return _Taps(np.clip(sources, 0, sizes.old - 1).astype("int64")[:, None], None)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _interpolated(node: Node, sizes: _Axis) -> _Taps:
    sources = sizes.sources(np.float64)[:, None]
    is_cubic = node.get("mode") == "cubic"
    # Against aliasing, the filter widens by as much as the axis shrinks.
    narrowing = min(sizes.scale, 1) if node.get("antialias") else 1
    reach = (2 if is_cubic else 1) / narrowing
    radius = ceil(reach)
    if not is_cubic and not node.get("antialias"):
        sources = sources.clip(0, sizes.old - 1)
    # Even those of no weight are ONNX Runtime's taps, so that a NaN spreads as it does there.
    taps = np.floor(sources) + np.arange(1 - radius, radius + 1)
    distance = (np.abs(taps - sources) * narrowing).round(14)  # A whole one has no weight.
    weights = _cubic(distance, node.get("cubic_coeff_a")) if is_cubic else (1 - distance).clip(0)
    if node.get("exclude_outside"):
        weights *= (taps >= 0) & (taps < sizes.old)
    sums = weights.sum(axis=1, keepdims=True)
    weights /= np.where(sums == 0, 1, sums)
    if node.get("antialias"):
        is_near = (taps > sources - reach) & (taps <= sources + reach)
        taps = np.where(is_near, taps, np.floor(sources + 0.5))
    picks = np.clip(taps, 0, sizes.old - 1).astype("int64")
    if node.get("antialias") or not is_cubic:
        # Taps that read one element share their weights evenly, so an infinity stays one.
        groups = picks - picks.min(axis=1, keepdims=True)
        groups = (groups + np.arange(sizes.new)[:, None] * 2 * radius).reshape(-1)
        shares = np.bincount(groups, weights.reshape(-1))[groups] / np.bincount(groups)[groups]
        weights = shares.reshape(picks.shape)
    return _Taps(picks, weights)


def _resampled(x: Value, taps: dict[int, _Taps]) -> Value:
    """Resize along several axes at once, with the terms written out."""
    operands = [Value(table.picks) for table in taps.values()]
    operands += [x.like(table.weights) for table in taps.values() if table.weights is not None]

    def element(at: Index, source: te.Tensor, *given: te.Tensor) -> tirx.Expr:
        terms = []
        for chosen in itertools.product(*(range(table.count) for table in taps.values())):
            index, factors = [*at], []
            for n, ((axis, table), tap) in enumerate(zip(taps.items(), chosen, strict=True)):
                if times := table.repeats(fixed(x.shape[axis])):
                    index[axis] = at[axis] // times
                else:  # The limits show the compiler that the read is in range.
                    index[axis] = tirx.max(tirx.min(given[n][at[axis], tap], x.shape[axis] - 1), 0)
                if table.weights is not None:
                    factors.append(given[len(taps) + n][at[axis], tap])
            terms.append(reduce(mul, [*factors, source(*index)]))
        return reduce(add, terms)

    shape = [len(taps[n].picks) if n in taps else size for n, size in enumerate(x.shape)]
    return stage("resize", shape, element, x, *operands)


def _filtered(x: Value, axis: int, taps: _Taps) -> Value:
    """Resize along one axis, by a sum of any length."""
    weights = x.like(np.asarray(taps.weights)).along(axis, x.rank + 1)
    return emit(relax.op.sum, x.take(Value(taps.picks), axis) * weights, [axis + 1])


@converts("Resize", "Upsample")
def _resize(node: Node) -> Value:
    if node.varies:
        return resized(node)
    transformation = node.get("coordinate_transformation_mode", "asymmetric")
    crops, is_nearest = transformation == _CROPPING, node.get("mode") == "nearest"
    axes = _axes(node, transformation)
    if crops and node[1].data is None:
        return _cropped_by_data(node, axes)
    x = node[0]
    if not is_nearest:
        x = x.widened() if x.is_float else x.cast("float64")
    changed = {axis for axis, sizes in axes.items() if sizes.scale != 1 or sizes.region != (0, 1)}
    if min(changed, default=0) >= 2 and not is_nearest and not node.get("antialias"):
        changed |= {axis for axis in axes if axis >= 2}  # A NaN spreads along these too.
    # The axes that shrink most go first, which leaves least to do for the others.
    taps = {
        axis: (_nearest if is_nearest else _interpolated)(node, sizes)
        for axis, sizes in sorted(axes.items(), key=lambda item: item[1].scale)
        if axis in changed
    }
    if prod(table.count for table in taps.values()) > _MOST_TERMS:
        for axis, table in taps.items():
            x = _filtered(x, axis, table)
    elif taps:
        x = _resampled(x, taps)
    if crops:
        for axis, sizes in axes.items():
            sources = sizes.sources(np.float32)
            if (outside := (sources < 0) | (sources > sizes.old - 1)).any():
                fill = x.like(node.get("extrapolation_value"))
                x = emit(relax.op.where, Value(outside).along(axis, x.rank), fill, x)
    if is_nearest or node[0].is_float:
        return x.cast(node[0].dtype)
    limits = np.iinfo(node[0].dtype)
    whole = emit(relax.op.clip, emit(relax.op.round, x), float(limits.min), float(limits.max))
    return whole.cast(node[0].dtype)


def _cropped_by_data(node: Node, axes: dict[int, _Axis]) -> Value:
    """Crop to a region that the caller gives, which Relax can do only in the plain case."""
    is_plain = "axes" not in node.attributes and not node.get("antialias") and node.numbers(3)
    if not is_plain or any(axes[axis].scale != 1 for axis in (0, 1)):
        node.constant(1)  # It refuses the region.
    return by_relax(node)
