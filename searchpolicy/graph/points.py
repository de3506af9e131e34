"""A graph at one point: a value for each of its sizes that vary."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from types import MappingProxyType

from searchpolicy.ir.definition.dims import Dim, Extent, dims_of, shape_at, substituted, value_at
from searchpolicy.ir.definition.expr import Const, Tensor
from searchpolicy.ir.definition.graph import Definition
from searchpolicy.ir.definition.sizing import Point, Sizing, with_sizing
from searchpolicy.tasks.compute_dag import ComputeDAG

from .graph import Graph, Layer

Equation = tuple[Extent, int]  # A formula of the sizes, and the value that it must have.
NO_SIZES: Point = MappingProxyType({})  # The one point of a graph whose sizes are fixed.
_MOST_TRIED = 512  # Values of a size that no equation decides alone.


def at_words(point: Point) -> str:
    """Such as " at B=2, T=9". Empty for a graph whose sizes are fixed."""
    return f" at {', '.join(f'{name}={n}' for name, n in point.items())}" if point else ""


def admits(sizing: Sizing, point: Point) -> bool:
    """Whether a point, which names only the sizes that vary, is within the ranges and the caps."""
    return sizing.admits({each.name: each.low for each in sizing.ranges} | dict(point))


def solved(sizing: Sizing, equations: Sequence[Equation], known: Point = NO_SIZES) -> Point | None:
    """A point at which the equations hold, if one is found. Sizes that they leave open are low.

    A formula is taken to rise with its sizes.
    """
    left = [(substituted(formula, known), value) for formula, value in equations]
    if any(formula != value for formula, value in left if not isinstance(formula, Dim)):
        return None
    if not (unsolved := [(f, value) for f, value in left if isinstance(f, Dim)]):
        point = {name: known.get(name, sizing[name].low) for name in sizing.sizes}
        return point if admits(sizing, point) else None
    formula, wanted = min(unsolved, key=lambda pair: len(pair[0].variables))
    name = min(formula.variables, key=lambda size: (size.extent, size.name)).name
    values = range(sizing[name].low, sizing[name].high + 1)
    if len(formula.variables) == 1:
        start, stop = (
            find(values, wanted, key=lambda n: value_at(formula, {name: n}))
            for find in (bisect_left, bisect_right)
        )
        values = values[start:stop]
    found = (solved(sizing, unsolved, {**known, name: n}) for n in values[:_MOST_TRIED])
    return next(filter(None, found), None)


def runs_at(layer: Layer, point: Point) -> bool:
    """Whether a call at this point runs the layer, and not another of its cases."""
    if not layer.condition:
        return True
    formula, low, high = layer.condition
    return low <= value_at(formula, point) <= high


def tuned_extents(layer: Layer) -> list[Equation]:
    """What holds in a call that gives the layer the very shapes at which it is tuned."""
    if not layer.condition:
        return []
    tensors, (formula, low, high) = enumerate(layer.dag.definition.arguments), layer.condition
    pairs = [pair for n, t in tensors for pair in zip(layer.seen_shape(n), t.shape, strict=True)]
    if low == high:  # Its kernel takes that size for a constant.
        pairs.append((formula, low))
    return [*dict.fromkeys(pair for pair in pairs if isinstance(pair[0], Dim))]


def tensor_at(tensor: Tensor, point: Point) -> Tensor:
    return Tensor(tensor.name, shape_at(dims_of(tensor), point), tensor.dtype)


def _without_empty_inputs(definition: Definition) -> Definition:
    """No read of an empty tensor is ever made, so any value can take its place."""
    ops = (
        op.with_loads(lambda read: read if read.tensor.size else Const(0, read.dtype))
        for op in definition.ops
        if op.outputs[0].size
    )
    arguments = tuple(tensor for tensor in definition.arguments if tensor.size)
    return replace(definition, ops=tuple(ops), arguments=arguments)


def operators_at(operators: Graph, point: Point) -> Graph:
    """A graph of operators with fixed shapes, less the tensors that are empty at this point."""
    if not operators.sizing:
        return operators
    lows = {each.name: each.low for each in operators.sizing.ranges}
    sizing = operators.sizing.at(lows | dict(point))

    @cache
    def tensor(old: Tensor) -> Tensor:
        return tensor_at(old, point) if old.bounds else old

    @cache
    def dag(old: ComputeDAG) -> ComputeDAG:
        definition = with_sizing(old.written, sizing)
        is_whole = all(each.size for each in definition.producer)
        return ComputeDAG(definition if is_whole else _without_empty_inputs(definition))

    def filled(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(new for new in map(tensor, tensors) if new.size)

    layers = tuple(
        replace(layer, dag=dag(layer.dag), arguments=filled(layer.arguments))
        for layer in operators.layers
        if filled(layer.outputs)
    )
    return Graph(layers, filled(operators.arguments), operators.constants)
