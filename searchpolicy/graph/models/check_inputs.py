"""Inputs for a model's check: like real ones, and of the kinds on which arithmetic goes wrong."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np

from measure.arrays import numpy_type
from searchpolicy.graph.graph import Cache, Graph
from searchpolicy.graph.points import NO_SIZES, tensor_at
from searchpolicy.ir.definition.dims import dims_of, substituted, value_at, varies
from searchpolicy.ir.definition.expr import (
    DIVISIONS,
    Apply,
    Tensor,
    is_float,
    itemsize,
    loads,
    walk,
)
from searchpolicy.ir.definition.sizing import Point, resized
from searchpolicy.ir.reference.cases import with_special_values
from searchpolicy.ir.reference.ranges import index_limits

Inputs = dict[Tensor, np.ndarray]
PADDED = "masks with zeros"
_MASKED_SHARE = 0.2


def _table_sizes(graph: Graph, point: Point) -> dict[Tensor, int]:
    """For each tensor that feeds an index, the size of the smallest table that it indexes."""
    sizes: dict[Tensor, int] = {}
    for layer in reversed(graph.layers):
        if all(is_float(t.dtype) and t not in sizes for t in layer.arguments):
            continue
        definition = layer.dag.definition
        if point:  # A table's size may vary too.
            definition = resized(definition, lambda formula: substituted(formula, point))
        pairs = [*zip(definition.arguments, layer.arguments, strict=True)]
        known = {inner: sizes[outer] for inner, outer in pairs if outer in sizes}
        found = index_limits(definition, known)
        sizes |= {o: min(found[i], sizes.get(o, found[i])) for i, o in pairs if i in found}
    return sizes


def _divisors(graph: Graph) -> set[Tensor]:
    """The tensors that feed an integer divisor. A zero there may kill the framework."""
    found: set[Tensor] = set()
    for layer in reversed(graph.layers):
        nodes = walk(*(expr for op in layer.dag.definition.ops for expr in op.body))
        quotients = (n for n in nodes if isinstance(n, Apply) and n.op in DIVISIONS)
        read = {r.tensor for n in quotients if not is_float(n.dtype) for r in loads(n.args[1])}
        pairs = zip(layer.dag.definition.arguments, layer.arguments, strict=True)
        feeds_one = not found.isdisjoint(layer.outputs)
        found |= {outer for inner, outer in pairs if feeds_one or inner in read}
    return found


def _typed(data: np.ndarray, tensor: Tensor) -> np.ndarray:
    return np.asarray(data).astype(numpy_type(tensor.dtype))


def _fitted(data: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The data cut or repeated along each dimension."""
    return data[np.ix_(*(np.arange(new) % old for new, old in zip(shape, data.shape, strict=True)))]


def _padded(mask: np.ndarray) -> np.ndarray:
    """A decoder's mask of ones, with the first position of its last row taken out."""
    padded = mask.copy()
    padded.reshape(-1, mask.shape[-1])[-1, 0] = 0
    return padded


class InputDrawer:
    """Draws a graph's inputs at a `point`, and for a decoder to suit its `caches`.

    The `samples` that have the point's shapes are used. Their integers may be lengths, and are
    always kept.
    """

    def __init__(
        self,
        graph: Graph,
        samples: Mapping[Tensor, np.ndarray],
        point: Point = NO_SIZES,
        caches: Sequence[Cache] = (),
    ) -> None:
        self._rng, self._point = np.random.default_rng(0), point
        self._shapes = {tensor: tensor_at(tensor, point).shape for tensor in graph.inputs}
        # Samples of other sizes go together or not at all, as ids and their mask do.
        suit = all(data.shape == self._shapes[t] for t, data in samples.items())
        self._samples = {t: data for t, data in samples.items() if suit or not varies(t)}
        self._others = {t: x for t, x in samples.items() if t not in self._samples and x.size}
        self._reals = [tensor for tensor in graph.inputs if is_float(tensor.dtype)]
        self._integers = [t for t in graph.inputs if t not in (*self._reals, *self._samples)]
        self._sizes = _table_sizes(graph, point) if self._integers else {}
        self._divisors = _divisors(graph)
        # Frameworks differ in where a 16-bit float overflows.
        self._is_narrow = any(is_float(t.dtype) and itemsize(t.dtype) < 4 for t in graph.producer)
        self._attended: list[Tensor] = []
        if caches:
            self._fill_for_decoder(caches[0])

    def _fill_for_decoder(self, cache: Cache) -> None:
        """A mask over the past and the new tokens is ones, and their positions follow the past."""
        new, total = dims_of(cache.rows)[0], dims_of(cache.whole)[0]
        end = value_at(total, self._point)
        self._attended = [t for t in self._integers if dims_of(t)[-1:] == (total,)]
        by_token = [t for t in self._integers if dims_of(t)[-1:] == (new,) and t.dtype != "bool"]
        tokens = max(by_token, key=lambda tensor: self._sizes.get(tensor, 0), default=None)
        filled: Inputs = {tensor: np.ones(end) for tensor in self._attended}
        for tensor in by_token:
            if tensor is not tokens and self._sizes.get(tensor, end) >= end:
                filled[tensor] = np.arange(end - value_at(new, self._point), end)
        for tensor, row in filled.items():
            self._samples[tensor] = _typed(
                np.broadcast_to(row, self._shapes[tensor]).copy(), tensor
            )
            self._integers.remove(tensor)

    def _ids(self, tensor: Tensor) -> np.ndarray:
        """Indices from all over the table, with its last entry."""
        size, shape = min(self._sizes[tensor], np.iinfo(tensor.dtype).max), self._shapes[tensor]
        if self._point and 0 < (count := prod(shape)) <= size:
            # They may be places to write, and frameworks leave open which of two writes wins.
            ids = np.append(self._rng.choice(size - 1, count - 1, replace=False), size - 1)
            return _typed(ids.reshape(shape), tensor)
        ids = self._rng.integers(max(size, 1), size=shape)
        ids.reshape(-1)[-1:] = max(size - 1, 0)
        return _typed(ids, tensor)

    def _mask(self, tensor: Tensor) -> np.ndarray:
        """A mask in which each row keeps its first element, and the last of all is masked."""
        mask = np.atleast_1d(self._rng.random(shape := self._shapes[tensor]) > _MASKED_SHARE)
        mask.reshape(-1)[-1:], mask[..., :1] = False, True
        return _typed(mask.reshape(shape) | (tensor in self._divisors), tensor)

    def _whole_numbers(self, tensor: Tensor) -> np.ndarray:
        """Small whole numbers, but no 0."""
        most = 16 if self._is_narrow else 127 if tensor.dtype == "int8" else 255
        signs = (1,) if tensor.dtype.startswith("u") else (-1, 1, 1)
        sizes = self._rng.integers(most, size=self._shapes[tensor]) + 1
        return _typed(sizes * self._rng.choice(signs, self._shapes[tensor]), tensor)

    def ordinary(self) -> Iterator[Inputs]:
        """Attempts at what the model can take, from the most telling to the most cautious."""
        shapes = self._shapes
        ids = [t for t in self._integers if t in self._sizes and t.dtype != "bool"]
        ids.sort(key=self._sizes.__getitem__)
        masks = {tensor: self._mask(tensor) for tensor in self._integers}
        attempts = [masks | {t: self._ids(t) for t in ids}]
        # A mask may feed an index too, as when positions are its running sum.
        if len(ids) > 1:
            attempts.append(masks | {ids[-1]: self._ids(ids[-1])})
        if ids:
            attempts.append(masks)
        if masks:
            attempts.append({t: _typed(np.full(shapes[t], t in self._divisors), t) for t in masks})
        drawn = [tensor for tensor in self._reals if tensor not in self._samples]
        for integers in attempts:
            for lowest in (-1, 0.1) if drawn else (0,):  # The second keeps logarithms real.
                reals = {t: _typed(self._rng.uniform(lowest, 1, shapes[t]), t) for t in drawn}
                yield integers | reals | self._samples
        if self._others:
            fitted = {t: _fitted(data, shapes[t]) for t, data in self._others.items()}
            yield attempts[0] | reals | fitted | self._samples

    def unusual(self, ordinary: Inputs) -> Iterator[tuple[str, Inputs]]:
        """Variations on ordinary inputs, each with its name."""
        rng, shapes = self._rng, self._shapes
        reals = [tensor for tensor in self._reals if ordinary[tensor].size]
        if masks := [t for t in self._attended if shapes[t][-1] > 2]:
            yield PADDED, ordinary | {t: _padded(ordinary[t]) for t in masks}
        plain = [t for t in self._integers if t not in self._sizes and t.dtype != "bool"]
        if reals or plain:
            yield "whole numbers", ordinary | {t: self._whole_numbers(t) for t in (*reals, *plain)}
        if not reals:
            return
        largest, mean = (0.5, 8) if self._is_narrow else (2, 300)
        spread = {t: rng.normal(0, 10 ** rng.uniform(-3, largest, shapes[t])) for t in reals}
        yield "reals of many sizes", ordinary | {t: _typed(spread[t], t) for t in reals}
        # Only the largest input is changed from here on, as a small one may reach every output.
        main = max(reals, key=lambda tensor: ordinary[tensor].size)
        yield "a large mean", ordinary | {main: _typed(rng.normal(mean, 0.1, shapes[main]), main)}
        marked = with_special_values(ordinary[main], min(ordinary[main].size // 8 + 1, 3), rng)
        yield "NaN and infinities", ordinary | {main: marked}
