"""Stages of te, from which the definition of a layer is put together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TypeVar

from tvm import te, tirx

from searchpolicy.ir.definition.dims import Extent, always_equal
from searchpolicy.support.errors import DefinitionError

from .scalars import Formula, Scalar
from .sizes import as_tir, from_tir

Index = Sequence[tirx.Expr]
Item = TypeVar("Item")


def replaced(items: Sequence[Item], at: int, *new: Item) -> tuple[Item, ...]:
    """A shape or an index, with any number of `new` items in the place of one."""
    return (*items[:at], *new, *items[at + 1 :])


def shape_of(x: te.Tensor) -> list[Extent]:
    return [*map(from_tir, x.shape)]


def broadcast_shapes(*shapes: Sequence[Extent]) -> tuple[Extent, ...]:
    """As NumPy's. A size that varies goes only with itself and with 1."""
    found = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        if not all(always_equal(first, other) for other in others):
            raise DefinitionError(f"the shapes {[[*s] for s in shapes]} do not broadcast together")
        found.append(first)
    return tuple(found[::-1])


def compute(name: str, shape: Sequence[Extent], element: Callable[[Index], tirx.Expr]) -> te.Tensor:
    """`te.compute` with int64 axes, which `element` takes as one sequence."""
    return te.compute([*map(as_tir, shape)], lambda *at: element(at), name)


def reduce_axis(extent: Extent) -> tirx.IterVar:
    return te.reduce_axis((tirx.IntImm("int64", 0), as_tir(extent)), "k")


def broadcast_read(x: te.Tensor, at: Index) -> Scalar:
    """The element that NumPy's broadcasting puts at the index `at`."""
    pairs = zip(at[len(at) - x.ndim :], shape_of(x), strict=True)
    return Scalar(x(*(i if size != 1 else 0 for i, size in pairs)))


def elementwise(name: str, formula: Formula, *tensors: te.Tensor) -> te.Tensor:
    """Apply a formula to the elements of tensors that broadcast together."""
    shape = broadcast_shapes(*map(shape_of, tensors))
    return compute(name, shape, lambda at: formula(*(broadcast_read(x, at) for x in tensors)).expr)


def pad(x: te.Tensor, before: Sequence[int], shape: Sequence[int], fill: tirx.Expr) -> te.Tensor:
    """`x` at the offsets `before` in a tensor of `shape`, which may also cut some of it off."""

    def element(at: Index) -> tirx.Expr:
        tests = [i >= first for i, first in zip(at, before, strict=True) if first > 0]
        ends = (first + size for first, size in zip(before, shape_of(x), strict=True))
        tests += [i < end for i, end, size in zip(at, ends, shape, strict=True) if end < size]
        inside = x(*(i - first for i, first in zip(at, before, strict=True)))
        return tirx.if_then_else(tirx.all(*tests), inside, fill) if tests else inside

    return compute("pad", shape, element)
