"""What a converter of one of ATen's operators is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from tvm import relax

from searchpolicy.graph.frontends import converters
from searchpolicy.graph.frontends.ops.scalars import constant, working_type
from searchpolicy.graph.frontends.ops.values import Value
from searchpolicy.ir.definition.dims import Extent

from .arrays import as_array, type_name
from .deferred import Deferred, mapped

Ints = Sequence[int]
Extents = Sequence[Extent]
Results = list[Callable[[], Value]]
# A converter serves all the overloads of its operator. It takes a Call and then the operator's
# arguments, so one that it does not know of is an error. It returns a Value of the right size,
# which is then cast and reshaped as torch's result is. For several results it returns a function
# for each, as most are never used.
Converters = converters.Converters[Value | Results]


@dataclass(frozen=True)
class Call:
    """The operator in hand, with the shape and the type of its first result.

    `examples` are its arguments as tracing saw them, with their strides. Calls with the same `key`
    differ only in their tensors.
    """

    name: str
    shape: tuple[Extent, ...]
    dtype: str
    examples: Sequence[torch.Tensor]
    key: Hashable


class Constant(Value):
    """A Value that torch computed at import. It keeps its strides, and may be empty."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.shape, self.dtype = tensor, tuple(tensor.shape), type_name(tensor.dtype)

    @cached_property
    def expr(self) -> relax.Expr:
        """A copy, which later changes to the user's module leave alone. It keeps the order."""
        order = sorted(range(self.rank), key=lambda dim: -self.tensor.stride(dim))
        stored = as_array(self.tensor.permute(order))
        return Value(stored.transpose(np.argsort(order).tolist())).expr

    def reshape(self, shape: Extents) -> Value:
        return self if tuple(shape) == self.shape else Constant(self.tensor.reshape(tuple(shape)))

    def transposed(self, axes: Ints) -> Value:
        return self if [*axes] == [*range(self.rank)] else Constant(self.tensor.permute(*axes))


class Number(Value):
    """A Value that stands for a Python number, as from `item`."""


class SizeNumber(Deferred, Number):
    """A Number that is a size."""

    def __init__(self, size: Extent) -> None:
        super().__init__("size", [], "int64", lambda at, read: constant(size, "int64"))
        self.ends = size, size


class Changed(Value):
    """An input that the program changes in place."""


def number(value: float, dtype: str) -> Constant:
    """A scalar operand, rounded or wrapped to a type as torch does it."""
    exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return Constant(exact.to(getattr(torch, dtype)))


def cast(x: Value, dtype: str) -> Value:
    """Convert as `Tensor.to` does."""
    if x.dtype == dtype:
        return x
    if isinstance(x, Constant):
        return Constant(x.tensor.to(getattr(torch, dtype)))
    return mapped("cast", lambda element: element.to(dtype), x, key=dtype)


def widened(x: Value) -> Value:
    """In the type that torch computes with."""
    return cast(x, working_type(x.dtype))


def at_least_1d(x: Value) -> Value:
    """torch lets an operator name the axis 0 of a tensor that has none."""
    return x.reshape(x.shape or (1,))


def with_axis(x: Value, dim: int | None) -> tuple[Value, int]:
    """A tensor, and its axis `dim`. With no `dim` it is flattened first."""
    x = x.flat() if dim is None else at_least_1d(x)
    return x, x.axis(dim or 0)


def broadcast(x: Value, shape: Extents) -> Value:
    """Broadcast as an assignment does, which first drops leading axes of size 1."""
    return x.reshape(x.shape[max(x.rank - len(shape), 0) :]).broadcast(shape)
