"""SizeValue: a small tensor whose elements follow from the sizes that vary, as a shape's do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod

import numpy as np
from numpy.typing import ArrayLike
from tvm import relax, tirx

from searchpolicy.ir.definition.dims import Extent, fixed, product

from .scalars import Scalar, constant, select
from .sizes import any_varies
from .spans import Span
from .stages import Index
from .values import Value, stage


class SizeValue(Value):
    """Its elements are the Extents in `formulas`, over a `divisor` that is 1 for integers.

    It becomes a layer only if it is read as data.
    """

    def __init__(self, formulas: np.ndarray, dtype: str, divisor: int = 1) -> None:
        self.formulas, self.divisor = formulas, divisor
        self.shape, self.dtype = formulas.shape, dtype

    @cached_property
    def expr(self) -> relax.Expr:
        def element(at: Index) -> tirx.Expr:
            flat = sum(i * step for i, step in zip(at, steps, strict=True))
            chosen = constant(listed[0], self.dtype)
            for n, formula in enumerate(listed[1:], 1):
                chosen = select(Scalar(flat < n), chosen, formula)
            return (chosen if self.divisor == 1 else chosen / self.divisor).expr

        listed, shape = tuple(self.formulas.flat), self.formulas.shape
        steps = [prod(shape[n + 1 :]) for n in range(self.rank)]
        return stage("size", shape, element, key=(listed, self.dtype, self.divisor)).expr

    def moved(self, formulas: ArrayLike) -> Value:
        """Some of the same elements."""
        return size_value(formulas, self.dtype, self.divisor)

    def reshape(self, shape: Sequence[Extent]) -> Value:
        if any_varies(*shape) or product(shape) != self.size:
            return super().reshape(shape)
        return self.moved(self.formulas.reshape([*map(fixed, shape)]))

    def transposed(self, axes: Sequence[int]) -> Value:
        return self.moved(self.formulas.transpose(axes))

    def sliced(self, ranges: Mapping[int, range | Span]) -> Value:
        kept = [Span.of(ranges.get(axis, Span(0, size))) for axis, size in enumerate(self.shape)]
        if not kept or any(any_varies(part.start, part.count) or not part.count for part in kept):
            return super().sliced(ranges)
        return self.moved(self.formulas[tuple(part.as_slice() for part in kept)])


def size_value(
    formulas: ArrayLike | Extent | Sequence[Extent], dtype: str, divisor: int = 1
) -> Value:
    """A tensor of these formulas, which is a plain constant if none of them varies."""
    array = np.array(formulas, object)
    if any_varies(*array.flat):
        return SizeValue(array, dtype, divisor)
    return Value(np.asarray(array if divisor == 1 else array / divisor).astype(dtype))
