"""A program's layers as a Graphviz graph."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from searchpolicy.support.dot import label, new_graph

from .graph import Graph, described

if TYPE_CHECKING:
    from graphviz import Digraph


def draw_program(program: Graph, kernels: Sequence[str] = ()) -> Digraph:
    """Draw a box for each layer, with the name of its kernel if `kernels` are given.

    The cases of a layer share one box, and a cache has an edge from the layer that adds to it.
    """
    graph, nodes = new_graph(), {}
    for n, tensor in enumerate(program.inputs):
        nodes[tensor] = f"input{n}"
        graph.node(nodes[tensor], label(tensor.name))
    nodes |= {update.new: nodes[update.old] for update in program.row_updates}
    numbered = enumerate(program.layers)
    for _, group in groupby(numbered, key=lambda pair: pair[1].outputs):
        (n, layer), *_ = cases = [*group]
        lines = (line for at, case in cases for line in (case.name, *kernels[at : at + 1]))
        graph.node(
            f"layer{n}", label(*lines), shape="box", style="rounded,filled", fillcolor="lightblue"
        )
        for tensor in filter(nodes.__contains__, layer.inputs):  # Weights are left out.
            graph.edge(nodes[tensor], f"layer{n}", label(f" {described(tensor)}"))
        nodes |= dict.fromkeys(layer.outputs, f"layer{n}")
    written = [(cache.rows, cache.whole) for cache in program.caches]
    for rows, whole in (*written, *((update.rows, update.old) for update in program.row_updates)):
        graph.edge(nodes[rows], nodes[whole], label(f" {described(rows)}"))
    for n, tensor in enumerate(program.outputs):
        graph.node(f"output{n}", f"output {n}", peripheries="2")
        graph.edge(nodes[tensor], f"output{n}", label(f" {described(tensor)}"))
    return graph
