"""The indices that come from data and may be out of range, which a call must test."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .expr import (
    CHECKED_INDEX,
    Apply,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    cast,
    compare,
    free_vars,
    is_op,
    is_sized,
    loads,
    rewrite_loads,
    substitute,
    walk,
)
from .intervals import Intervals, is_within

if TYPE_CHECKING:
    from .graph import Definition, Op

_MOST_RECOMPUTED = 8  # Elementwise stages in a row, that a test computes again for itself.
_MARKED = "its table"


@dataclass(frozen=True)
class IndexCheck:
    """A run-time test: `is_outside` must be false all over `loops` where `conditions` hold."""

    loops: tuple[tuple[Var, Expr | None], ...]  # Each with its length, if that is not fixed.
    conditions: tuple[Expr, ...]
    is_outside: Expr
    message: str

    @property
    def tensors(self) -> set[Tensor]:
        lengths = filter(None, (length for _, length in self.loops))
        return {read.tensor for read in loads(self.is_outside, *self.conditions, *lengths)}


@dataclass(frozen=True)
class _Use:
    """An index into `table` that is evaluated when the `conditions` hold."""

    index: Expr
    size: Expr
    conditions: tuple[Expr, ...]
    table: str


def _uses(node: Expr, conditions: tuple[Expr, ...], seen: set[int]) -> Iterator[_Use]:
    """Every index in `node`, each after the indices that are needed to compute it."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, Load):
        tensor = node.tensor
        for dim, index in enumerate(node.indices):
            yield from _uses(index, conditions, seen)
            bound = tensor.bounds[dim] if tensor.bounds else None
            size = bound or Const(tensor.shape[dim], "int64")
            yield _Use(index, size, conditions, f"dimension {dim} of {tensor.name}")
    elif is_op(node, "if_then_else"):
        test, then, otherwise = node.args
        yield from _uses(test, conditions, seen)
        yield from _uses(then, (*conditions, test), set(seen))
        yield from _uses(otherwise, (*conditions, Apply("not", (test,), "bool")), set(seen))
    elif isinstance(node, Apply):
        for arg in node.args:
            yield from _uses(arg, conditions, seen)
        if node.op == CHECKED_INDEX:
            yield _Use(node.args[0], node.args[1], conditions, _MARKED)


def _has_dynamic_index(op: Op) -> bool:
    is_marked = any(is_op(node, CHECKED_INDEX) for node in walk(*op.expressions))
    return is_marked or bool(op.lengths) or any(loads(*read.indices) for read in op.reads)


def recomputed(expr: Expr, sources: Mapping[Tensor, Op]) -> Expr:
    """`expr` with the elementwise stages in `sources` written out, so that it can run first."""

    def written_out(read: Load) -> Expr:
        return sources[read.tensor].value_at(read) if read.tensor in sources else read

    for _ in range(_MOST_RECOMPUTED):
        expr = rewrite_loads(expr, written_out)
    return expr


def _check(
    op: Op, use: _Use, lengths: Mapping[Var, Expr], sources: Mapping[Tensor, Op]
) -> IndexCheck | None:
    if use.table != _MARKED and not loads(use.index) and free_vars(use.index).isdisjoint(lengths):
        return None  # Such an index is checked before anything is built.
    index = recomputed(use.index, sources)
    fixed = int(use.size.value) if isinstance(use.size, Const) else 0
    longest = {axis: max(Intervals().of(length)[1], 1) for axis, length in lengths.items()}
    furthest = {axis: Var(axis.name, extent, axis.dtype) for axis, extent in longest.items()}
    if is_within(Intervals().of(substitute(index, furthest)), (0, fixed - 1)):
        return None
    conditions = tuple(recomputed(test, sources) for test in use.conditions)
    lengths = {axis: recomputed(length, sources) for axis, length in lengths.items()}
    used = free_vars(index, *conditions, *lengths.values()) | lengths.keys()
    loops = tuple(
        (axis, lengths.get(axis) or (axis.bound if is_sized(axis.bound) else None))
        for axis in op.all_axes
        if axis in used
    )
    index, size = cast(index, "int64"), cast(use.size, "int64")
    sides = compare("lt", index, Const(0, "int64")), compare("le", size, index)
    message = f"An index is out of range for {use.table}" + (f", of size {fixed}" if fixed else "")
    return IndexCheck(loops, conditions, Apply("or", sides, "bool"), message)


def index_checks(definition: Definition) -> tuple[IndexCheck, ...]:
    """The tests that a call needs. Each reads only through indices that earlier ones tested."""
    sources = definition.elementwise
    found: list[IndexCheck | None] = []
    for op in filter(_has_dynamic_index, definition.ops):
        lengths, where = op.length_of, (op.where,) if op.where else ()
        # Each length is computed outside its own loop, and first values outside all of them.
        parts = [(expr, (), dict([*lengths.items()][:n])) for n, expr in enumerate(op.lengths)]
        parts += [(expr, (), {}) for expr in op.init]
        inside = [*((test, ()) for test in where), *((body, where) for body in op.body)]
        for expr, conditions, around in [*parts, *((*part, lengths) for part in inside)]:
            found += (_check(op, use, around, sources) for use in _uses(expr, conditions, set()))
    return tuple(dict.fromkeys(filter(None, found)))
