"""Stages of te, from which the definition of a layer is put together."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from tvm import te, tirx, topi

from searchpolicy.ir.definition.dims import Extent, always_equal, largest, product

from .scalars import Formula, Scalar
from .sizes import Unequal, any_varies, as_index, as_tir, from_tir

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
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        for other in (other for other in others if not always_equal(first, other)):
            words = f"the shapes {[[*shape] for shape in shapes]} do not broadcast together"
            raise Unequal(words, first, other)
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


def reshaped_index(old: Sequence[Extent], new: Sequence[Extent], at: Index) -> Index:
    """Where a reshape's element comes from. Each run of dimensions that it mixes stays apart."""
    index: list[tirx.Expr] = []
    while old:
        pairs = itertools.product(range(1, len(old) + 1), range(len(new) + 1))
        m, n = next((m, n) for m, n in pairs if always_equal(product(old[:m]), product(new[:n])))
        left, digits = as_tir(0), []
        for i, size in zip(at[:n], new, strict=False):
            left = left if size == 1 else left * as_tir(size) + i
        for size in reversed(old[1:m]):
            digits.append(left % as_tir(size))
            left //= as_tir(size)
        index += [left, *reversed(digits)]
        old, new, at = old[m:], new[n:], at[n:]
    return index


def reshaped(x: te.Tensor, shape: Sequence[Extent]) -> te.Tensor:
    """As TOPI's reshape, which would divide one flat index by the sizes that vary."""
    if not any_varies(*(old := shape_of(x))):
        return topi.reshape(x, [*map(as_tir, shape)])
    return compute("T_reshape", shape, lambda at: x(*reshaped_index(old, shape, at)))


def pad(
    x: te.Tensor, before: Sequence[Extent], shape: Sequence[Extent], fill: tirx.Expr
) -> te.Tensor:
    """`x` at the offsets `before` in a tensor of `shape`, which may also cut some of it off."""

    def element(at: Index) -> tirx.Expr:
        starts = [*zip(at, before, strict=True)]
        ends = (first + size for first, size in zip(before, shape_of(x), strict=True))
        rows = zip(at, ends, shape, strict=True)
        tests = [i >= as_index(first) for i, first in starts if largest(first) > 0]
        tests += [i < as_index(end) for i, end, size in rows if largest(size - end) > 0]
        inside = x(*(i - as_index(first) for i, first in starts))
        return tirx.if_then_else(tirx.all(*tests), inside, fill) if tests else inside

    return compute("pad", shape, element)


def joined(axis: int, shapes: Sequence[Sequence[Extent]], *parts: te.Tensor) -> te.Tensor:
    """A concatenation of parts of these shapes. A scalar stands for a part that it fills."""
    lengths = [shape[axis] for shape in shapes]

    def element(at: Index) -> tirx.Expr:
        chosen = parts[0](*at[: parts[0].ndim])
        for n, part in enumerate(parts[1:], 1):
            start = as_tir(sum(lengths[:n]))
            read = part(*replaced(at, axis, at[axis] - start)[: part.ndim])
            chosen = tirx.if_then_else(at[axis] >= start, read, chosen)
        return chosen

    return compute("T_concat", replaced(shapes[0], axis, sum(lengths)), element)
