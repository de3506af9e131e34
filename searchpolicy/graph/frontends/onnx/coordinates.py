"""Tell where a gather reads or a scatter writes, from the operators that made its indices.

Exporters write `x[:, :n] = y` as a ScatterND, with coordinates that they put together from ranges,
and look up positions and masks in the same way.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from searchpolicy.graph.frontends.ops.size_values import SizeValue
from searchpolicy.graph.frontends.ops.sizes import as_tir
from searchpolicy.graph.frontends.ops.spans import Span
from searchpolicy.graph.frontends.ops.stages import Index, replaced
from searchpolicy.graph.frontends.ops.values import Filled, Value
from searchpolicy.graph.passes.sized_indices import is_below
from searchpolicy.ir.definition.dims import (
    Dim,
    Extent,
    NotFixed,
    axis_over,
    fixed,
    largest,
    limits,
    terms_of,
)
from searchpolicy.ir.definition.expr import Var

from .movement import slice_spans
from .node import Node

_RESHAPES = ("Reshape", "Unsqueeze", "Squeeze", "Flatten", "Identity", "Cast")
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_MOST_STEPS = 200
At = Sequence[Extent]


def _unknown() -> NotFixed:
    return NotFixed("with sizes that vary, its indices must be those of a slice")


def _in_constant(data: np.ndarray, at: At) -> Extent:
    """An element of a constant that rises evenly along each axis whose index is open."""
    part = data[tuple(slice(None) if isinstance(i, Dim) else fixed(i) for i in at)]
    first = int(part.flat[0])
    seconds = (np.take(part, [min(n - 1, 1)], axis) for axis, n in enumerate(part.shape))
    steps = [int(second.flat[0]) - first for second in seconds]
    if (part != first + sum(map(operator.mul, np.indices(part.shape, sparse=True), steps))).any():
        raise _unknown()
    return first + sum(map(operator.mul, (i for i in at if isinstance(i, Dim)), steps))


def _element(x: Value, at: At, makers: Mapping[Value, Node]) -> Extent:
    """The element of `x` that broadcasting puts at an index, as a formula of that."""
    return _traced(x, at, makers, iter(range(_MOST_STEPS)))


def _traced(x: Value, at: At, makers: Mapping[Value, Node], steps: Iterator[int]) -> Extent:
    at = [0 if size == 1 else i for i, size in zip(at[len(at) - x.rank :], x.shape, strict=True)]
    if x.data is not None:
        return _in_constant(x.data, at)
    if isinstance(x, Filled):
        return _traced(x.number, (), makers, steps)
    if isinstance(x, SizeValue):
        found: Extent = x.formulas[tuple(map(fixed, at))]
        return found
    if (node := makers.get(x)) is None or next(steps, None) is None or node.get("broadcast"):
        raise _unknown()
    if node.op == "Range":
        (start,), (step,) = node.numbers(0), node.numbers(2)
        return at[0] * step + start
    if node.op in _ARITHMETIC:
        found = _ARITHMETIC[node.op](*(_traced(part, at, makers, steps) for part in node.tensors))
        return found
    if node.op == "Concat":
        axis = node.axis()
        for part in node.tensors:
            if at[axis] < part.shape[axis]:
                return _traced(part, at, makers, steps)
            at = [*replaced(at, axis, at[axis] - part.shape[axis])]
    if node.op == "Slice":
        for axis, span in slice_spans(node).items():
            at[axis] = at[axis] * span.step + span.start
    elif node.op in _RESHAPES and node[0].dtype in ("int32", "int64"):
        if [n for n in x.shape if n != 1] != [n for n in node[0].shape if n != 1]:
            raise _unknown()
        kept = (i for i, size in zip(at, x.shape, strict=True) if size != 1)
        at = [0 if size == 1 else next(kept) for size in node[0].shape]
    elif node.op != "Expand":
        raise _unknown()
    return _traced(node[0], at, makers, steps)


def gathered_view(node: Node, first: int, batch: int = 0) -> Value | None:
    """A gather along the axes from `first`, as a view, if its indices are formulas in range.

    The first `batch` axes of the indices run along those of the data.
    """
    x, indices = node[0], node[1]
    has_columns = node.op == "GatherND"
    grid = indices.shape[:-1] if has_columns else indices.shape
    axes = [axis_over(f"i{n}", size) for n, size in enumerate(grid)]
    at: list[Extent] = [*map(Dim.of_atom, axes)]
    try:
        columns = [[*at, k] for k in range(fixed(indices.shape[-1]))] if has_columns else [at]
        positions = [_element(indices, column, node.makers) for column in columns]
    except NotFixed:
        return None
    if not all(map(is_below, positions, x.shape[first:])):
        return None
    start, rest = first - batch, x.shape[first + len(positions) :]

    def source(index: Index) -> Index:
        given = dict(zip(axes, index[start:], strict=False))
        chosen = (as_tir(position, given) for position in positions)
        return [*index[:first], *chosen, *index[start + len(grid) :]]

    return x.viewed("take", [*x.shape[:start], *grid, *rest], source)


def written_slice(node: Node) -> tuple[dict[int, Span], Value]:
    """The slice that a ScatterND writes, and its updates in the slice's shape."""
    x, indices, updates = node.tensors
    *grid, depth = indices.shape
    axes = [Var(f"i{n}", largest(size)) for n, size in enumerate(grid)]
    spans, order = {}, []
    for k in range(fixed(depth)):
        position = _element(indices, [*map(Dim.of_atom, axes), k], node.makers)
        moving = [n for n, axis in enumerate(axes) if (axis,) in terms_of(position)]
        step = terms_of(position)[axes[moving[0]],] if moving else 1
        start = position - Dim.of_atom(axes[moving[0]]) * step if moving else position
        if isinstance(start, Dim) and not start.variables.isdisjoint(axes):
            raise _unknown()
        count = grid[moving[0]] if moving else 1
        last = start + (count - 1) * step
        if max(largest(start), largest(last)) < 0:
            start, last = start + x.shape[k], last + x.shape[k]
        low, high = (start, last) if step > 0 else (last, start)
        if limits(low)[0] < 0 or limits(x.shape[k] - high)[0] < 1:
            raise NotFixed(f"its indices may lie outside an axis of {x.shape[k]}")
        spans[k] = Span(start, count, step)
        order += moving[:1]
    still = [n for n in range(len(grid)) if n not in order]
    if len({*order}) < len(order) or any(grid[n] != 1 for n in still):
        raise _unknown()
    shape = [*(span.count for span in spans.values()), *x.shape[len(spans) :]]
    if order != sorted(order):
        updates = updates.transposed([*order, *still, *range(len(grid), updates.rank)])
    return spans, updates.reshape(shape)
