"""How much each layer counts in a model whose sizes vary, where short calls matter as long ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from searchpolicy.graph.graph import Graph, Layer
from searchpolicy.graph.points import runs_at

from .layout_choice import work_of
from .retiming import tuning_calls

Calls = Sequence[Sequence[Layer]]


def calls_of(graph: Graph) -> Calls:
    """The layers that run together, at each of the points where some are tuned."""
    points = [point for point, _ in tuning_calls(graph, {})] if graph.sizing else []
    return [[layer for layer in graph.layers if runs_at(layer, point)] for point in points]


def heaviest(layers: Sequence[Layer], calls: Calls, count: int) -> list[Layer]:
    """Those layers that make up the `count` tasks with the largest shares of the calls' work."""
    shares = defaultdict[str, float](float)
    for call in calls:
        total = sum(map(work_of, call))
        for layer in call:
            shares[layer.identity] += work_of(layer) / total
    tasks = dict.fromkeys(layer.identity for layer in layers)
    chosen = sorted(tasks, key=shares.__getitem__, reverse=True)[:count]
    return [layer for layer in layers if layer.identity in chosen]
