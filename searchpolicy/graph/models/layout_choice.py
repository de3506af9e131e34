"""Choose a model's layout: the one that earlier work was for, or else the one that is faster."""

from __future__ import annotations

import os
import time

from searchpolicy.graph.graph import Graph, Layer
from searchpolicy.graph.options import BuildOptions
from searchpolicy.graph.passes.network import FLOPS_A_BYTE
from searchpolicy.graph.passes.pipeline import BLOCKED, CHANNELS_LAST, LAYOUTS, GraphsByLayout
from searchpolicy.graph.tactics.compiler import TacticCompiler
from searchpolicy.graph.tactics.listing import list_tactics
from searchpolicy.graph.tactics.profiling import profile_tactics
from searchpolicy.ir.definition.expr import itemsize
from searchpolicy.records.cache.timing_cache import TimingCache
from searchpolicy.records.index import indexed
from searchpolicy.support import progress

_FEWEST_PAIRS, _GAIN = 3, 0.95


def _known(options: BuildOptions) -> set[str | None]:
    """The definitions of the log, and the identities of the cache or the replay."""
    known: set[str | None] = set()
    if (given := options.replay or options.cache) is not None:
        cache = given if isinstance(given, TimingCache) else TimingCache(given)
        cache.reload()
        known |= {entry.key.definition for entry in cache.entries}
    if options.log is not None and os.path.exists(options.log):
        with indexed(options.log) as index:
            known |= {kind.task.definition_hash for kind in index.kinds}
    return known


def recorded_layout(graphs: GraphsByLayout, options: BuildOptions) -> str | None:
    """The layout of which the cache and the log have most layers, if they have any."""
    if not (known := _known(options)):
        return None
    shares = {}
    for layout in LAYOUTS:
        layers = graphs[layout].layers
        found = sum(bool(known & {layer.identity, layer.dag.definition_hash}) for layer in layers)
        shares[layout] = found / len(layers)
        if found == len(layers):
            break
    return max(shares, key=shares.__getitem__) if any(shares.values()) else None


def work_of(layer: Layer) -> float:
    traffic = sum(t.size * itemsize(t.dtype) for t in layer.dag.definition.arguments)
    return max(layer.dag.flop_ct, 0) + FLOPS_A_BYTE * traffic


def _pairs(usual: Graph, blocked: Graph) -> list[tuple[Layer, Layer, int]]:
    """The layers that differ, with their counts, heaviest first."""
    by_name = {layer.name: layer for layer in blocked.layers}
    pairs = [
        (first, by_name[first.name], 1 + len(rest))
        for first, *rest in usual.layer_groups.values()
        if first.name in by_name and first.identity not in blocked.layer_groups
    ]
    return sorted(pairs, key=lambda pair: -work_of(pair[0]) * pair[2])


def _default_seconds(compiler: TacticCompiler, layer: Layer) -> float | None:
    extracted = compiler.extract(layer)
    tactics = [t for t in list_tactics(compiler, extracted) if t.backend == "default"]
    return min(
        (t.seconds for t in profile_tactics(compiler, extracted, tactics) if t.seconds),
        default=None,
    )


def faster_layout(
    graphs: GraphsByLayout, compiler: TacticCompiler, deadline: float
) -> tuple[str, float | None]:
    """Times the heaviest layers in both layouts. Also gives blocked's time over the other's."""
    pairs, times = _pairs(graphs[CHANNELS_LAST], graphs[BLOCKED]), []
    for *layers, count in progress.each("timing layouts", pairs, lambda pair: pair[0].name):
        if time.monotonic() >= deadline:
            break
        usual, blocked = (_default_seconds(compiler, layer) for layer in layers)
        if usual and blocked:
            times.append((count * usual, count * blocked))
    if not times or len(times) < min(_FEWEST_PAIRS, len(pairs)):
        return CHANNELS_LAST, None
    usual, blocked = map(sum, zip(*times, strict=True))
    return BLOCKED if blocked < _GAIN * usual else CHANNELS_LAST, blocked / usual
