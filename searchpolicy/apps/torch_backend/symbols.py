"""Write every size in a graph as a formula of its symbols, so that it needs no tensor."""

from __future__ import annotations

import operator
from collections.abc import Mapping

import sympy
import torch
from torch import fx
from torch.fx.node import Argument
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from searchpolicy.graph.frontends.torch.captured import formula_of

from .operators import aten, is_empty, is_number

Symbols = dict[sympy.Symbol, fx.Node]  # The node that gives each one's value.
_OF_SHAPES = (aten.sym_size.int, aten.sym_numel.default)


def _written(graph: fx.Graph, symbols: Symbols, size: int | torch.SymInt) -> Argument:
    """Add the nodes that compute a size, where the graph now inserts."""
    if (expr := formula_of(size)).is_Integer:
        return int(expr)
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(symbols[symbol], tracer) for symbol in expr.free_symbols}
    return sympy_interp(PythonReferenceAnalysis, proxies, expr).node


def _replace(old: fx.Node, new: Argument) -> None:
    for user in [*old.users]:
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda n: new if n is old else n
        )


def _bound(graph: fx.Graph) -> Symbols:
    placeholders, symbols = graph.find_nodes(op="placeholder"), Symbols()
    for node in placeholders:
        if isinstance(value := node.meta.get("val"), torch.SymInt) and formula_of(value).is_Symbol:
            symbols.setdefault(formula_of(value), node)
    for node in placeholders:
        if isinstance(value := node.meta.get("val"), torch.Tensor) and not value.is_nested:
            for dimension, size in enumerate(value.shape):
                if formula_of(size).is_Symbol and formula_of(size) not in symbols:
                    symbols[formula_of(size)] = graph.call_function(
                        aten.sym_size.int, (node, dimension)
                    )
                    symbols[formula_of(size)].meta["val"] = size
    return {symbol: node for symbol, node in symbols.items() if node.meta["val"].node.has_hint()}


def knows(symbols: Mapping[sympy.Symbol, fx.Node], value: torch.Tensor | torch.SymInt) -> bool:
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return all(formula_of(size).free_symbols <= symbols.keys() for size in sizes)


def with_formulas(graph: fx.Graph) -> tuple[Symbols, set[fx.Node]]:
    """Rewrite the graph. Also returns the nodes that do arithmetic on the symbols alone.

    An empty tensor is made anew from its shape, as no library takes or gives one.
    """
    nodes = [*graph.nodes]
    first = next(node for node in nodes if node.op != "placeholder")
    with graph.inserting_before(first):
        symbols = _bound(graph)
        for node in nodes:
            value = node.meta.get("val")
            is_size = node.op == "placeholder" or node.target in _OF_SHAPES
            if is_size and isinstance(value, torch.SymInt | int) and knows(symbols, value):
                if node not in symbols.values() and node.users:
                    _replace(node, new := _written(graph, symbols, value))
                    if isinstance(new, fx.Node):
                        new.meta.setdefault("val", value)
    for node in nodes:
        if is_empty(node) and knows(symbols, value := node.meta["val"]):
            with graph.inserting_before(first if node.op == "placeholder" else node):
                shape = [_written(graph, symbols, size) for size in value.shape]
                settings = {"dtype": value.dtype, "device": value.device}
                made = graph.call_function(aten.empty.memory_format, (shape,), settings)
            made.meta["val"] = value
            # What the graph returns or views stays as it is, for the sake of its aliases.
            is_result = node.target is operator.getitem
            for user in [*node.users]:
                if is_result or not (user.op == "output" or is_empty(user)):
                    user.replace_input_with(node, made)
    arithmetic, old = {*symbols.values()}, {*nodes}
    for node in graph.nodes:
        if node.op == "call_function" and not isinstance(node.target, torch._ops.OpOverload):
            if (node not in old or is_number(node)) and arithmetic.issuperset(node.all_input_nodes):
                arithmetic.add(node)
    return symbols, arithmetic
