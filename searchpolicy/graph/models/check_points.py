"""The sizes at which a model is checked. They are few, as its source is slow to run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import prod

import numpy as np

from measure import host
from searchpolicy.graph.graph import Graph
from searchpolicy.graph.points import admits, runs_at
from searchpolicy.ir.definition.dims import Extent, dims_of, on_arrays, value_at
from searchpolicy.ir.definition.expr import Var, itemsize
from searchpolicy.ir.definition.size_parts import within_caps
from searchpolicy.ir.definition.sizing import Point, SizeRange

_FEW = 64  # A size with so low a top is like a batch.
# They differ, so that one size taken for another shows, and none is a multiple of a tile.
_ODD_FEW, _ODD_LENGTHS = (3, 5, 2), (19, 11, 7, 5)
_TYPICAL_LENGTH = 128
_MOST_CANDIDATES, _DEARER = 50_000, 2
_COPIES = 6  # Of a call's arrays: the source's, the library's, and those that a comparison makes.


def _values(size: SizeRange, marks: Sequence[int]) -> list[int]:
    steps = (int(size.low + 1.2**n) | 1 for n in range(115))
    values = {*range(size.low, size.low + 20), *steps, *marks, size.high}
    return sorted(value for value in values if size.low <= value <= size.high)


class CheckPoints:
    """Chooses points for a `graph` of fused layers, which was made of these `operators`.

    A point names only the sizes that vary.
    """

    def __init__(self, operators: Graph, graph: Graph) -> None:
        assert graph.sizing
        self._graph, self._sizing = graph, graph.sizing
        self._ranges = [self._sizing[name] for name in self._sizing.sizes]
        self.low: Point = {size.name: size.low for size in self._ranges}
        self._results = Counter((dims_of(t), itemsize(t.dtype)) for t in operators.producer)
        self._cost = sum(count * prod(dims) for (dims, _), count in self._results.items())
        self._passed = Counter((dims_of(t), itemsize(t.dtype)) for t in operators.arguments)

    def _near(self, wanted: Point) -> Point:
        """The point that comes as near to this one as the ranges and the caps allow."""
        point = dict(self.low)
        for name, value in wanted.items():
            value = min(max(value, self._sizing[name].low), self._sizing[name].high)
            while not admits(self._sizing, point | {name: value}):
                value -= 1
            point[name] = value
        return point

    @property
    def odd(self) -> Point:
        """A small point that leaves partial tiles."""
        few, lengths, wanted = [*_ODD_FEW], [*_ODD_LENGTHS], {}
        for size in sorted(self._ranges, key=lambda size: (size.low == 0, size.high)):
            choices = few if size.high <= _FEW and self._ranges[1:] else lengths
            step = choices.pop(0) if choices else 1
            value = step if step > size.low else (size.low + step) | 1
            wanted[size.name] = value if value <= size.high else (size.high - 1) | 1
        return self._near(wanted)

    @property
    def odd_ones(self) -> list[Point]:
        """That point, and then with each size low, for a source that refuses some together."""
        odd, narrowest_first = self.odd, sorted(self._ranges, key=lambda size: size.high)
        lowered = ({**odd, size.name: size.low} for size in narrowest_first if self._ranges[1:])
        return [odd, *(point for point in lowered if point != odd)]

    @property
    def typical(self) -> Point:
        """A point for timing: one sequence of a usual length, or a decoder's step after one."""
        pasts = [dims_of(cache.past)[cache.axis] for cache in self._graph.caches]
        long = [size.name for size in self._ranges if self._sizing.dims[size.name] in pasts]
        long = long or [size.name for size in self._ranges if size.high > _FEW]
        widest = max(self._ranges, key=lambda size: size.high).name
        return self._near(dict.fromkeys(long or [widest], _TYPICAL_LENGTH))

    def _fits(self, point: Point) -> bool:
        def size(dims: Sequence[Extent], width: int) -> int:
            return value_at(prod(dims), point) * width

        passed = sum(count * size(*kind) for kind, count in self._passed.items())
        largest = max(size(*kind) for kind in self._results)
        return _COPIES * max(passed, largest) < host.memory_bytes()

    def top(self, name: str) -> Point:
        """One size at its top and the others low. It is halved until the check fits in memory."""
        size = self._sizing[name]
        point = {**self.low, name: size.high}
        while point[name] > size.low and not self._fits(point):
            point[name] = max(point[name] // 2, size.low)
        return point

    def _candidates(self, marks: Sequence[int]) -> dict[Var, np.ndarray]:
        choices = [_values(size, marks) for size in self._ranges]
        if prod(map(len, choices)) <= _MOST_CANDIDATES:
            columns = [grid.reshape(-1) for grid in np.meshgrid(*choices)]
        else:  # Mostly low values, as their product is what a run costs.
            rng = np.random.default_rng(0)
            picks = rng.random((len(choices), _MOST_CANDIDATES)) ** len(choices)
            columns = [
                np.take(v, (p * len(v)).astype(int)) for v, p in zip(choices, picks, strict=True)
            ]
        sizes = self._sizing.sizes.values()
        return within_caps(self._sizing, dict(zip(sizes, columns, strict=True)))

    def covering(self, known: Sequence[Point], odd: bool = True) -> list[Point]:
        """Cheap points that run each case of a layer which none of the `known` ones runs.

        As many of their sizes as possible are `odd`, or else are low.
        """
        layers = {layer.condition: layer for layer in self._graph.layers if layer.condition}
        unmet = [c for c, layer in layers.items() if not any(runs_at(layer, p) for p in known)]
        values = self._candidates([low + step for _, low, _ in unmet for step in range(3)])
        cost = np.broadcast_to(on_arrays(self._cost, values), next(iter(values.values())).shape)
        liked = np.sum(
            [(n % 2 == 1) & (n > 1) if odd else n == size.start for size, n in values.items()], 0
        )
        lengths = ((on_arrays(formula, values), low, high) for formula, low, high in unmet)
        masks, found = [(low <= n) & (n <= high) for n, low, high in lengths], list[Point]()
        while masks := [mask for mask in masks if mask.any()]:
            # The dearest case needs a point in any event, and others may share it.
            least, mask = max(((cost[m].min(), m) for m in masks), key=lambda pair: pair[0])
            is_cheap = mask & (cost <= _DEARER * least)
            ranks = (cost, -liked, -np.sum(masks, axis=0), ~is_cheap)
            best = np.lexsort(ranks)[0]
            found.append({size.name: int(column[best]) for size, column in values.items()})
            masks = [mask for mask in masks if not mask[best]]
        return found

    def ends(self, known: Sequence[Point]) -> list[Point]:
        """The ends of the ranges that are not `known`, cheapest first."""
        points = [self.low, *map(self.top, self.low)]
        new = [point for n, point in enumerate(points) if point not in [*known, *points[:n]]]
        return sorted(new, key=lambda point: value_at(self._cost, point))

    def coverage(self, varied: Point, others: Sequence[Point]) -> str:
        """In words: where all kinds of input ran, where ordinary ones did, and what never ran."""

        def listed(values: Sequence[object]) -> str:
            return f"({', '.join(map(str, values))})" if values[1:] else str(values[0])

        points = [varied, *others]
        words = f"{listed([*varied])} = {listed([*varied.values()])}"
        if others:
            more = ", ".join(listed([*point.values()]) for point in others)
            words += f", and on ordinary inputs at {more}"
        idle = [x.name for x in self._graph.layers if not any(runs_at(x, p) for p in points)]
        words += (
            f"; {', '.join(idle):.200} never ran" if idle else "; every case of every layer ran"
        )
        short = [s.name for s in self._ranges if max(p[s.name] for p in points) < s.high]
        return f"{words}; the top of {' and '.join(short)} was not reached" if short else words
