"""Have torch trace a function down to the operators that have converters."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx

from searchpolicy.support.errors import DefinitionError

from .converters import CONVERTERS
from .rewrites import decompositions
from .running import Function, Table
from .symbols import Symbols


@cache
def _decompositions() -> Table:
    return decompositions(CONVERTERS)


def writer(module: fx.GraphModule) -> fx.Node | None:
    """The first operator that changes an argument."""
    schemas = ((node, getattr(node.target, "_schema", None)) for node in module.graph.nodes)
    return next((node for node, schema in schemas if schema and schema.is_mutable), None)


def traced(function: Function, fakes: Sequence[object], symbols: Symbols) -> fx.GraphModule:
    """The graph of a function that returns a list."""
    # Some of torch's operators take symbolic sizes only as they are written in Python.
    dispatcher = enable_python_dispatcher() if symbols.sizing else nullcontext()
    with symbols.mode, dispatcher, _use_lazy_graph_module(True):
        return make_fx(lambda given: function(*given), _decompositions())([*fakes])


def functional(function: Function, fakes: Sequence[object], symbols: Symbols) -> fx.GraphModule:
    """Trace, and then functionalise, as a composite operator may work in place inside."""
    module = traced(function, fakes, symbols)
    for _ in range(2):
        if writer(module):
            pure = torch.func.functionalize(module)
            module = traced(lambda *given, pure=pure: pure([*given]), fakes, symbols)
    if node := writer(module):
        raise DefinitionError(
            f"The operator {node.target} changes its arguments, and has no form that does not."
        )
    return module
