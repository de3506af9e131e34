"""Tensors that are formulas of their index, which their readers compute as they go.

Positions and the masks that are made from them then need no layer, and nor does the unpacking of
quantised weights.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial

from tvm import relax, te, tirx

from searchpolicy.graph.frontends.ops import values
from searchpolicy.graph.frontends.ops.quantised import BYTES
from searchpolicy.graph.frontends.ops.scalars import Formula, Scalar, select
from searchpolicy.graph.frontends.ops.sizes import as_index, as_tir
from searchpolicy.graph.frontends.ops.stages import (
    Index,
    broadcast_shapes,
    elementwise,
    replaced,
    reshaped_index,
)
from searchpolicy.graph.frontends.ops.values import Value
from searchpolicy.ir.definition.dims import Extent, always_equal, limits, product

# Gives the element of a tensor at an index.
Read = Callable[[Value, Index], Scalar]
Element = Callable[[Index, Read], Scalar]
_MOST_STEPS = 24  # In a formula. A longer one gets a layer.


class Deferred(Value):
    """A tensor whose `element` reads `operands`. It becomes a layer only if `expr` is asked for.

    Positions have `ends`, which are their least and their most.
    """

    ends: tuple[Extent, Extent] | None = None

    def __init__(
        self,
        name: str,
        shape: Sequence[Extent],
        dtype: str,
        element: Element,
        operands: Sequence[Value] = (),
        steps: int = 1,
    ) -> None:
        self.name, self.shape, self.dtype = name, tuple(shape), dtype
        self.element, self.operands = element, operands
        self.steps: int = steps + sum(x.steps for x in operands if isinstance(x, Deferred))

    @cached_property
    def expr(self) -> relax.Expr:
        return staged(self.name, self.shape, self.element, self.operands).expr

    def viewed(
        self,
        name: str,
        shape: Sequence[Extent],
        source: Callable[[Index], Index],
        key: Hashable = None,
    ) -> Value:
        view = Deferred(name, shape, self.dtype, lambda at, read: read(self, source(at)), [self], 0)
        view.ends = self.ends
        return view

    def reshape(self, shape: Sequence[Extent]) -> Value:
        if tuple(shape) == self.shape or not always_equal(product(shape), self.size):
            return super().reshape(shape)
        return self.viewed("reshape", shape, partial(reshaped_index, self.shape, shape))

    def transposed(self, axes: Sequence[int]) -> Value:
        shape, back = [self.shape[axis] for axis in axes], [*map(axes.index, range(self.rank))]
        return self.viewed("transpose", shape, lambda at: [at[n] for n in back])

    def broadcast(self, shape: Sequence[Extent]) -> Value:
        if product(shape) in (0, self.size) or broadcast_shapes(shape, self.shape) != (*shape,):
            return super().broadcast(shape)
        return self.viewed("broadcast_to", shape, partial(broadcast_index, self))


def broadcast_index(x: Value, at: Index) -> Index:
    pairs = zip(at[len(at) - x.rank :], x.shape, strict=True)
    return [i if size != 1 else as_tir(0) for i, size in pairs]


def leaves(operands: Iterable[Value]) -> list[Value]:
    """The tensors in memory that these are, or are computed from."""
    parts = (leaves(x.operands) if isinstance(x, Deferred) else [x] for x in operands)
    return [*dict.fromkeys(leaf for part in parts for leaf in part)]


def reader(tensors: Mapping[Value, te.Tensor]) -> Read:
    def read(x: Value, at: Index) -> Scalar:
        index = [as_tir(i) if isinstance(i, int) else i for i in at]
        return x.element(index, read) if isinstance(x, Deferred) else Scalar(tensors[x](*index))

    return read


def staged(
    name: str, shape: Sequence[Extent], element: Element, operands: Sequence[Value]
) -> Value:
    """Add a layer of one stage, which works out its deferred operands itself."""
    stored = leaves(operands)

    def value(at: Index, *tensors: te.Tensor) -> tirx.Expr:
        return element(at, reader(dict(zip(stored, tensors, strict=True)))).expr

    return values.stage(name, shape, value, *stored)


def deferred(x: Value) -> Deferred:
    if isinstance(x, Deferred):
        return x
    return Deferred("copy", x.shape, x.dtype, lambda at, read: read(x, at), [x], 0)


def mapped(name: str, formula: Formula, *operands: Value, key: Hashable = None) -> Value:
    """As `values.mapped`. The result is deferred if all the operands are, but single numbers."""
    if not any(isinstance(x, Deferred) for x in operands):
        return values.layer(name, partial(elementwise, name, formula), *operands, key=key)

    def element(at: Index, read: Read) -> Scalar:
        return formula(*(read(x, broadcast_index(x, at)) for x in operands))

    shape = broadcast_shapes(*(x.shape for x in operands))
    dtype = formula(*(Scalar(tirx.Var("x", x.dtype)) for x in operands)).dtype
    result = Deferred(name, shape, dtype, element, operands)
    is_cheap = all(isinstance(x, Deferred) or x.size == 1 for x in operands)
    # Reals are worth computing only once, unless they are weights that would be stored wider.
    is_table = result.is_float and not any(x.dtype in BYTES for x in leaves(operands))
    return (
        result if is_cheap and not is_table and result.steps <= _MOST_STEPS else Value(result.expr)
    )


def counting(start: Extent, count: Extent, step: int, dtype: str) -> Deferred:
    def element(at: Index, read: Read) -> Scalar:
        return Scalar(at[0] * step + as_index(start)).to(dtype)

    result = Deferred("arange", [count], dtype, element)
    if dtype == "int64" and step > 0:
        result.ends = start, start + (count - 1) * step
    return result


def lies_within(index: Value, size: Extent) -> bool:
    """Whether it has positions that need no test."""
    if not isinstance(index, Deferred) or not index.ends:
        return False
    return min(limits(index.ends[0])[0], limits(size - 1 - index.ends[1])[0]) >= 0


def joined(parts: Sequence[Value], axis: int) -> Deferred:
    """Deferred tensors, one after another along an axis."""

    def element(at: Index, read: Read) -> Scalar:
        def of(part: Value, start: Extent) -> Scalar:
            place = tirx.max(at[axis] - as_index(start), 0)
            last = part.shape[axis] - 1
            return read(part, replaced(at, axis, tirx.min(place, as_index(last)) if last else 0))

        found, start = of(parts[0], 0), parts[0].shape[axis]
        for part in parts[1:]:
            found = select(Scalar(at[axis] < as_index(start)), found, of(part, start))
            start += part.shape[axis]
        return found

    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Deferred("concatenate", shape, parts[0].dtype, element, parts)
