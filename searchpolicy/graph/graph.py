"""A program's layers, and the tensors that pass between them."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from searchpolicy.ir.definition.dims import Extent, dims_of, substituted
from searchpolicy.ir.definition.expr import Tensor
from searchpolicy.ir.definition.sizing import Point, Sizing, with_sizing
from searchpolicy.ir.definition.text import sized_hash
from searchpolicy.support.errors import DefinitionError
from searchpolicy.tasks.compute_dag import ComputeDAG

from .effects import Effects

MOST_LAYERS = 10_000


def require_few_operators(count: int, label: str = "The model") -> None:
    """Refuse a model with too many operators, before the work that takes time for each."""
    if count > MOST_LAYERS:
        raise DefinitionError(f"{label} has {count} operators, and the limit is {MOST_LAYERS}.")


def described(tensor: Tensor) -> str:
    """A tensor's type and shape, such as float32[2, 3]."""
    return f"{tensor.dtype}{list(dims_of(tensor))}"


def identity(dag: ComputeDAG, constants: Collection[int], case: Case | None = None) -> str:
    """A hash of a definition, of which of its arguments are constants, and of its sizes' ranges."""
    if not (constants or case):
        return dag.definition_hash
    text = f"{dag.definition_hash} constants {sorted(constants)}{case.digest if case else ''}"
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class SizeCarrier(Tensor):
    """An argument with no memory. Its shape tells a kernel a size that no other argument has."""


@dataclass(frozen=True, eq=False)
class Case:
    """The sizes that a layer's kernel serves. The layer's own `dag` is at one point among them.

    `dag` is over all of them, in the layer's own sizes. It is shared by like layers, as are the
    `points` that a model can reach: a row for each, with a column for each of `dag.sizing.ranges`.
    The cases of a layer differ in the range of the first size, and their constants take the layouts
    that suit the `leader`, so that there is one copy of the weights.
    """

    dag: ComputeDAG
    points: np.ndarray
    leader: ComputeDAG

    @property
    def sizing(self) -> Sizing:
        assert self.dag.sizing
        return self.dag.sizing

    @cached_property
    def digest(self) -> str:
        return f"{sized_hash(self.dag.written)} {self.sizing.ranges}"

    def at(self, point: Point) -> ComputeDAG:
        return ComputeDAG(with_sizing(self.dag.written, self.sizing.at(point)))


@dataclass(frozen=True, eq=False)
class Layer:
    """A call site. `arguments` are the program's tensors, in the order that `dag` takes them.

    It may see one in another shape of the same size. `constants` are positions among them.

    If its shapes vary it has a `case`, and `sizes` has each of that case's sizes in terms of the
    graph's. Neighbouring layers may then write the same tensors, and a call runs one of them.
    """

    name: str
    dag: ComputeDAG
    arguments: tuple[Tensor, ...]
    workload_key: str | None = None
    constants: frozenset[int] = frozenset()
    case: Case | None = None
    sizes: Mapping[str, Extent] = field(default_factory=dict)

    @property
    def identity(self) -> str:
        """Equal for layers that can share a kernel."""
        return identity(self.dag, self.constants, self.case)

    @property
    def condition(self) -> tuple[Extent, int, int] | None:
        """A formula of the graph's sizes, and the least and most with which the layer runs."""
        if not self.case:
            return None
        first = self.case.sizing.ranges[0]
        return self.sizes[first.name], first.low, first.high

    def seen_shape(self, position: int) -> tuple[Extent, ...]:
        """The shape in which the kernel takes an argument, in terms of the graph's sizes."""
        seen = (self.case or self).dag.definition.arguments[position]
        return tuple(substituted(extent, self.sizes) for extent in dims_of(seen))

    def _tensors(self, outputs: bool) -> list[Tensor]:
        pairs = zip(self.arguments, self.dag.definition.arguments, strict=True)
        return [outer for outer, inner in pairs if self.dag.definition.is_output(inner) == outputs]

    @property
    def inputs(self) -> list[Tensor]:
        return self._tensors(outputs=False)

    @property
    def outputs(self) -> list[Tensor]:
        return self._tensors(outputs=True)

    @property
    def shapes(self) -> str:
        sides: tuple[list[str], list[str]] = [], []
        for n, seen in enumerate((definition := self.dag.definition).arguments):
            if not isinstance(self.arguments[n], SizeCarrier):
                sides[definition.is_output(seen)].append(f"{seen.dtype}{[*self.seen_shape(n)]}")
        return " -> ".join(map(", ".join, sides))


@dataclass(frozen=True, eq=False)
class Cache:
    """Keys or values that a call adds to in place. The graph's argument is `whole`.

    A layer writes `rows`, which are the last rows of `whole`. The source takes the rest as `past`,
    and returns all as `present`. Those two have at `axis` the dimension that is first in `whole`.
    `position` is that of `present` among the arguments of the graph of operators.
    """

    whole: Tensor
    rows: Tensor
    past: Tensor
    present: Tensor
    axis: int
    position: int


@dataclass(frozen=True, eq=False)
class RowUpdate:
    """The output `new` is the input `old`, with `rows` in some `places` along `axis`.

    Those are a tensor of indices, or the start of a run. The driver writes the rows, so that `old`
    and `new` can be the same memory. `layer` defines what it does, and is never compiled.
    """

    old: Tensor
    new: Tensor
    rows: Tensor
    axis: int
    places: Tensor | Extent
    layer: Layer

    @property
    def sources(self) -> list[Tensor]:
        return [self.rows, self.places] if isinstance(self.places, Tensor) else [self.rows]


@dataclass(frozen=True, eq=False)
class Graph:
    """The layers in the order that they run, and the program's parameters in call order.

    A quantised model's `probe` has the same layers, and also outputs each tensor that it rounds.
    With a `sizing`, the tensors' bounds are formulas of its sizes.
    """

    layers: tuple[Layer, ...]
    arguments: tuple[Tensor, ...]
    constants: Mapping[Tensor, np.ndarray] = field(default_factory=dict)
    effects: Effects = field(default_factory=Effects)
    probe: Graph | None = None
    sizing: Sizing | None = None
    caches: tuple[Cache, ...] = ()
    row_updates: tuple[RowUpdate, ...] = ()

    def __post_init__(self) -> None:
        def marked(layer: Layer) -> Layer:
            fixed = frozenset(n for n, t in enumerate(layer.arguments) if t in self.constants)
            return layer if fixed == layer.constants else replace(layer, constants=fixed)

        object.__setattr__(self, "layers", tuple(map(marked, self.layers)))

    @cached_property
    def layer_groups(self) -> dict[str, list[Layer]]:
        """The layers by their identity."""
        found: dict[str, list[Layer]] = {}
        for layer in self.layers:
            found.setdefault(layer.identity, []).append(layer)
        return found

    @cached_property
    def producer(self) -> dict[Tensor, Layer]:
        return {tensor: layer for layer in self.layers for tensor in layer.outputs}

    @cached_property
    def updates_after(self) -> dict[int, list[RowUpdate]]:
        """The row updates, by the number of the layer after which they can first be made."""
        written = {t: n for n, layer in enumerate(self.layers) for t in layer.outputs}
        reads = [(t, n) for n, layer in enumerate(self.layers) for t in layer.inputs]
        first_read, last_read, found = dict(reads[::-1]), dict(reads), dict[int, list[RowUpdate]]()
        for update in self.row_updates:
            after = max(last_read.get(update.old, 0), *map(written.__getitem__, update.sources))
            assert after < first_read.get(update.new, len(self.layers)), update.new.name
            found.setdefault(after, []).append(update)
        return found

    def hiding(self, count: int) -> Graph:
        """The graph without its last `count` outputs, which has this one as its probe."""
        if not count:
            return self
        needed, layers = set(arguments := self.arguments[:-count]), list[Layer]()
        needed.update(cache.rows for cache in self.caches)
        for layer in reversed(self.layers):
            if needed.intersection(layer.outputs):
                layers.append(layer)
                needed.update(layer.inputs)
        constants = {tensor: data for tensor, data in self.constants.items() if tensor in needed}
        return replace(
            self, layers=tuple(layers[::-1]), arguments=arguments, constants=constants, probe=self
        )

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self.producer or any(tensor is u.new for u in self.row_updates)

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.arguments if not self.is_output(tensor)]

    @property
    def outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.arguments if self.is_output(tensor)]
