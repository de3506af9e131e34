"""Convolutions and pools: windows that slide along the last axes of a tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
from tvm import relax, te, tirx

from searchpolicy.ir.definition.dims import Extent, fixed, most, product
from searchpolicy.support.errors import DefinitionError

from .scalars import Scalar, constant, select, working_type
from .sizes import any_varies, as_index, as_tir, require_equal
from .stages import Index, compute, pad, reduce_axis, shape_of
from .values import Value, emit, layer, scalar, stage

_CONVOLUTIONS = {1: relax.op.nn.conv1d, 2: relax.op.nn.conv2d, 3: relax.op.nn.conv3d}


@dataclass(frozen=True)
class Window:
    """How a window of `taps` elements slides along one axis of `size`, to `count` places.

    The axis is padded `before` and `after`. With a `stride` of 0 the window is adaptive: its places
    share out the axis evenly, and `taps` is the longest of them.
    """

    size: Extent
    count: Extent
    taps: Extent
    stride: int = 1
    dilation: int = 1
    before: Extent = 0
    after: Extent = 0

    @property
    def varies(self) -> bool:
        return any_varies(self.size, self.count, self.taps, self.before, self.after)

    @property
    def span(self) -> Extent:
        return (self.taps - 1) * self.dilation + 1

    @property
    def overhang(self) -> Extent:
        """How far the last window reaches beyond the unpadded axis."""
        last = self.count - 1
        start = last * self.stride - self.before if self.stride else last * self.size // self.count
        return most(start + self.span - self.size, 0)

    def start(self, n: tirx.Expr) -> tirx.Expr:
        """Where window `n` starts in the unpadded axis. `n` may also be a number or an array."""
        if self.stride:
            return n * self.stride - as_index(self.before)
        return n * as_index(self.size) // as_index(self.count)

    def end(self, n: tirx.Expr) -> tirx.Expr:
        if self.stride:
            return self.start(n) + as_index(self.span)
        return ((n + 1) * as_index(self.size) + as_index(self.count) - 1) // as_index(self.count)

    def _counted(self, with_padding: bool) -> tuple[Extent, Extent]:
        return (-self.before, self.size + self.after) if with_padding else (0, self.size)

    def covered(self, with_padding: bool) -> np.ndarray:
        """How many taps of each window count towards a mean."""
        n = np.arange(fixed(self.count))[:, None]
        at = self.start(n) + np.arange(fixed(self.taps)) * self.dilation
        low, high = map(fixed, self._counted(with_padding))
        return np.sum((at >= low) & (at < np.minimum(self.end(n), high)), axis=1)

    def is_whole(self, with_padding: bool) -> bool:
        """Whether every tap of every window counts towards a mean."""
        low, high = self._counted(with_padding)
        is_inside = most(self.size + self.overhang, high) == high and low == -self.before
        return bool(self.stride) and is_inside

    def covered_at(self, n: tirx.Expr, with_padding: bool) -> tirx.Expr:
        """What `covered` gives for the window `n`."""
        if self.is_whole(with_padding):
            return as_tir(self.taps)
        low, high = map(as_tir, self._counted(with_padding))
        start, gap = self.start(n), self.dilation
        skipped = (tirx.max(low - start, 0) + (gap - 1)) // gap
        return (tirx.min(self.end(n), high) - start + (gap - 1)) // gap - skipped


Windows = Sequence[Window]


@dataclass(frozen=True)
class Tap:
    """An element in a window of a pool, for a reduction over `axes` to fold."""

    value: Scalar
    axes: list[tirx.IterVar]
    result: Index  # The index of the pool's result.
    places: Index  # Where the element lies along the unpadded axes.


def pad_for(windows: Windows, fill: float, x: te.Tensor) -> te.Tensor:
    """`x` with its padding, and with whatever more the last windows reach."""
    leading = shape_of(x)[: -len(windows)]
    before = [*[0] * len(leading), *(w.before for w in windows)]
    shape = [*leading, *(w.before + w.size + most(w.after, w.overhang) for w in windows)]
    if shape == shape_of(x) and not any(before):
        return x
    return pad(x, before, shape, constant(fill, str(x.dtype)).expr)


def pool(
    name: str, windows: Windows, fold: Callable[[Tap], tirx.Expr], fill: float, padded: te.Tensor
) -> te.Tensor:
    """Fold each window of what `pad_for` made. `fill` stands for taps that a short one lacks."""
    first = padded.ndim - len(windows)

    def element(at: Index) -> tirx.Expr:
        axes = [reduce_axis(w.taps) for w in windows]
        rows = zip(windows, at[first:], axes, strict=True)
        places = [w.start(n) + k * w.dilation for w, n, k in rows]
        shifted = (place + as_index(w.before) for place, w in zip(places, windows, strict=True))
        value = Scalar(padded(*at[:first], *shifted))
        for w, n, place in zip(windows, at[first:], places, strict=True):
            value = value if w.stride else select(Scalar(place < w.end(n)), value, fill)
        return fold(Tap(value, axes, at, places))

    return compute(name, [*shape_of(padded)[:first], *(w.count for w in windows)], element)


def total(tap: Tap) -> tirx.Expr:
    """The fold of an average pool: a sum, in float32 for narrower floats."""
    return te.sum(tap.value.to(working_type(tap.value.dtype)).expr, tap.axes)


def areas(windows: Windows, with_padding: bool) -> np.ndarray:
    """The divisor of each window's mean, or one number if all have the same."""
    counts = reduce(np.multiply.outer, (w.covered(with_padding) for w in windows))
    return np.asarray(counts.max() if counts.min() == counts.max() else counts)


def divisors(windows: Windows, with_padding: bool, dtype: str) -> Value:
    """`areas` as a tensor of a type, whether or not the windows vary."""
    if not any(w.varies for w in windows):
        return Value(areas(windows, with_padding).astype(dtype))
    if all(w.is_whole(with_padding) for w in windows):
        return scalar(product(w.taps for w in windows), dtype)

    def element(at: Index) -> tirx.Expr:
        counts = (w.covered_at(n, with_padding) for w, n in zip(windows, at, strict=True))
        return Scalar(reduce(operator.mul, counts)).to(dtype).expr

    return stage("areas", [w.count for w in windows], element)


def convolve(x: Value, weight: Value, windows: Windows, groups: int) -> Value:
    """A convolution with the channels first. The result is float32 for narrower floats."""
    if len(windows) not in _CONVOLUTIONS:
        raise DefinitionError("it must have one, two or three spatial axes")
    if any_varies(given := x.shape[1], taken := weight.shape[1] * groups):
        require_equal(given, taken, f"it has {given} channels, and its weights have {taken}")
    if any_varies(*(side for w in windows for side in (w.before, w.after))):
        x = layer("pad", partial(pad_for, windows, 0), x)
        windows = [replace(w, before=0, after=0) for w in windows]
    strides, dilation = [w.stride for w in windows], [w.dilation for w in windows]
    padding = [w.before for w in windows] + [w.after for w in windows]
    convolution, dtype = _CONVOLUTIONS[len(windows)], working_type(x.dtype)
    return emit(convolution, x, weight, strides, padding, dilation, groups, out_dtype=dtype)
