"""Tensors that are stored as integers, and their products.

A product of two is summed in integers. Zero points stay out of its inner loop:

    sum((a - za) * (b - zb))  =  sum(a * b) - za * sum(b - zb) - zb * sum(a)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tvm import relax, te, tirx

from searchpolicy.ir.definition.dims import Extent, fixed, largest, product

from .scalars import Scalar
from .stages import Index, broadcast_read, pad, reduce_axis, replaced
from .values import Value, emit, layer, mapped, stage
from .windows import Windows, convolve

BYTES = ("int8", "uint8")
_MOST_TERMS = 2**31 // 255**2  # A longer sum may not fit int32.


@dataclass(frozen=True)
class Codes:
    """The numbers `stored - zero`. `zero` broadcasts, and is None where it is 0."""

    stored: Value
    zero: Value | None

    def for_dot_products(self) -> Codes:
        """The same numbers, stored as int8 if they are constant. x86 multiplies uint8 by int8."""
        stored, zero = self.stored, self.zero and self.zero.cast("int32")
        zero = zero or Value(np.zeros((), "int32"))
        if stored.dtype == "uint8" and stored.data is not None and zero.data is not None:
            stored, zero = Value((stored.data ^ 128).view("int8")), zero.like(zero.data - 128)
        return Codes(stored, _unless_zero(zero))


def _unless_zero(zero: Value | None) -> Value | None:
    return None if zero is None or (zero.data is not None and not zero.data.any()) else zero


def _total(x: Value, axes: Sequence[int]) -> Value:
    if x.data is not None:
        return Value(x.data.sum(tuple(axes), "int32", keepdims=True))
    return x.cast("int32").reduced(relax.op.sum, axes)


def _less_products(sums: Value, *pairs: tuple[Value, Value]) -> Value:
    for pair in pairs:
        sums = mapped("less_zero", lambda y, zero, x: y - zero.to("int32") * x, sums, *pair)
    return sums


def _centred_total(x: Codes, axes: Sequence[int]) -> Value:
    count = product(x.stored.shape[axis] for axis in axes)
    total = _total(x.stored, axes)
    return total - x.zero * count if x.zero else total


def integer_matmul(a: Codes, b: Codes) -> Value:
    """The matrix product in int32. No zero point may vary along the sum."""
    if a.stored.rank == 1:
        y = integer_matmul(Codes(a.stored.reshape([1, a.stored.size]), a.zero), b)
        return y.reshape(replaced(y.shape, y.rank - min(b.stored.rank, 2)))
    if b.stored.rank == 1:
        y = integer_matmul(a, Codes(b.stored.along(0, 2), b.zero))
        return y.reshape(y.shape[:-1])
    b, pairs = b.for_dot_products(), []
    if zero := _unless_zero(a.zero):
        pairs.append((zero, _centred_total(b, [b.stored.rank - 2])))
    if b.zero:
        pairs.append((b.zero, _total(a.stored, [a.stored.rank - 1])))
    return _less_products(emit(relax.op.matmul, a.stored, b.stored, "int32"), *pairs)


def _window_sums(padded: Value, weight: Value, windows: Windows, groups: int) -> Value:
    outputs, inputs = fixed(weight.shape[0]) // groups, fixed(weight.shape[1])

    def element(at: Index, x: te.Tensor, w: te.Tensor) -> tirx.Expr:
        channel, taps = reduce_axis(inputs), [reduce_axis(each.taps) for each in windows]
        first = at[1] // outputs * inputs if groups > 1 else 0
        rows = zip(at[2:], taps, windows, strict=True)
        places = (n * each.stride + k * each.dilation for n, k, each in rows)
        factors = x(at[0], first + channel, *places), w(at[1], channel, *taps)
        return te.sum(factors[0].astype("int32") * factors[1].astype("int32"), [channel, *taps])

    shape = [padded.shape[0], weight.shape[0], *(each.count for each in windows)]
    return stage(f"conv{len(windows)}d", shape, element, padded, weight)


def integer_convolution(x: Codes, weight: Codes, windows: Windows, groups: int) -> Value:
    """The convolution in int32. `x` has one zero point, and `weight` may have one a filter."""
    padded, weight, rank = x.stored, weight.for_dot_products(), x.stored.rank
    if any(w.before or w.after for w in windows):
        before = [0, 0, *(w.before for w in windows)]
        shape = [*padded.shape[:2], *(w.before + w.size + w.after for w in windows)]
        fill = (x.zero or padded.like(0)).reshape([])
        padded = layer("pad", lambda data, zero: pad(data, before, shape, zero()), padded, fill)
    y, pairs = _window_sums(padded, weight.stored, windows, groups), []

    def by_channel(values: Value) -> Value:
        return values.flat().along(1, rank)

    if zero := _unless_zero(x.zero):
        pairs.append((zero, by_channel(_centred_total(weight, range(1, rank)))))
    if weight.zero:
        ones = Value(np.ones([groups, *map(fixed, weight.stored.shape[1:])], "int8"))
        sums, each = _window_sums(padded, ones, windows, groups), fixed(y.shape[1]) // groups
        if groups > 1:
            sums = sums.viewed("repeat", y.shape, lambda at: replaced(at, 1, at[1] // each))
        pairs.append((by_channel(weight.zero), sums))
    return _less_products(y, *pairs)


def scaled(sums: Value, first: Value, second: Value) -> Value:
    """Integer sums as float32, given the scales of both factors."""
    return mapped("scale", lambda y, a, b: y.to("float32") * (a * b), sums, first, second)


def unpacked(
    codes: Codes, scale: Value, shape: Sequence[Extent], axis: int, block: int = 1, bits: int = 8
) -> Value:
    """Weights as float32, in one stage, which `passes.folding` leaves to their readers.

    Along `axis`, a byte has fields of `bits`, lowest first, and a `block` shares a scale.
    """
    zero, fields = _unless_zero(codes.zero), 8 // bits
    if zero and zero.data is not None and zero.data.min() == zero.data.max():
        zero = zero.like(zero.data.flat[0])

    def element(at: Index, stored: te.Tensor, scales: te.Tensor, *zeros: te.Tensor) -> tirx.Expr:
        code = Scalar(stored(*replaced(at, axis, at[axis] // fields)).astype("int32"))
        if fields > 1:
            code = (code >> Scalar(at[axis] % fields * bits).astype("int32")).bit_and(2**bits - 1)
        shared = replaced(at, axis, at[axis] // block)
        for point in (broadcast_read(each, shared) for each in zeros):
            code = code.to("float32") - point if point.is_float else code - point.to("int32")
        return (code.to("float32") * broadcast_read(scales, shared).to("float32")).expr

    return stage("dequantize", shape, element, codes.stored, scale, *filter(None, [zero]))


class Dequantised(Value):
    """The float32 tensor `(stored - zero) * scale`, which is computed only if it is read as such.

    `scale` and `zero` broadcast with `stored`.
    """

    def __init__(self, stored: Value, scale: Value, zero: Value | None) -> None:
        def aligned(x: Value) -> Value:
            return x.reshape([*[1] * (stored.rank - x.rank), *x.shape]) if x.rank else x

        self.codes, self.scale = (
            Codes(stored, zero and aligned(zero)),
            aligned(scale.cast("float32")),
        )
        self.shape, self.dtype = stored.shape, "float32"

    @cached_property
    def expr(self) -> relax.Expr:
        stored, zero = self.codes.stored, self.codes.zero
        if stored.data is not None and stored.dtype in BYTES and stored.rank > 1:
            return unpacked(self.codes, self.scale, self.shape, 0).expr
        x = stored.cast("float32")
        return ((x - zero.cast("float32") if zero else x) * self.scale).expr

    def transposed(self, axes: Sequence[int]) -> Value:
        def moved(x: Value) -> Value:
            return x.transposed(axes) if x.rank else x

        stored, zero = self.codes.stored, self.codes.zero
        return Dequantised(moved(stored), moved(self.scale), zero and moved(zero))

    def sums_as_integers(self, axes: Sequence[int]) -> bool:
        """Whether a sum along these axes fits int32, and has one scale and one zero point."""
        shared = (x for x in (self.scale, self.codes.zero) if x and x.rank)
        is_uniform = all(x.shape[axis] == 1 for x in shared for axis in axes)
        terms = largest(product(self.shape[axis] for axis in axes))
        return self.codes.stored.dtype in BYTES and is_uniform and 0 < terms <= _MOST_TERMS

    def __matmul__(self, other: Value) -> Value:
        if isinstance(other, Dequantised) and min(self.rank, other.rank) > 1:
            if self.sums_as_integers([-1]) and other.sums_as_integers([-2]):
                return scaled(integer_matmul(self.codes, other.codes), self.scale, other.scale)
        return super().__matmul__(other)


def convolve_any(x: Value, weight: Value, windows: Windows, groups: int) -> Value:
    """As `convolve`, but in integers if both operands are stored so."""
    if isinstance(x, Dequantised) and isinstance(weight, Dequantised):
        has_one_scale = x.scale.size == 1 and x.sums_as_integers([1])
        if has_one_scale and weight.sums_as_integers(range(1, x.rank)):
            sums = integer_convolution(x.codes, weight.codes, windows, groups)
            return scaled(sums, x.scale, weight.scale.flat().along(1, x.rank))
    return convolve(x, weight, windows, groups)
