"""A program's layers, and the tensors that pass between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..definition.expr import Tensor
from ..tasks.compute_dag import ComputeDAG

MOST_LAYERS = 10_000


def described(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


@dataclass(frozen=True, eq=False)
class Layer:
    """A call site. `arguments` are the program's tensors, in the order that `dag` takes them.

    It may see one in another shape of the same size.
    """

    name: str
    dag: ComputeDAG
    arguments: tuple[Tensor, ...]
    workload_key: str | None = None

    def _those(self, outputs: bool) -> list[Tensor]:
        pairs = zip(self.arguments, self.dag.definition.arguments, strict=True)
        return [tensor for tensor, own in pairs if self.dag.definition.is_output(own) == outputs]

    @property
    def inputs(self) -> list[Tensor]:
        return self._those(outputs=False)

    @property
    def outputs(self) -> list[Tensor]:
        return self._those(outputs=True)

    @property
    def shapes(self) -> str:
        own = self.dag.definition
        return " -> ".join(", ".join(map(described, ts)) for ts in (own.inputs, own.outputs))


@dataclass(frozen=True, eq=False)
class Graph:
    """The layers in the order that they run, and the program's parameters in call order."""

    layers: tuple[Layer, ...]
    arguments: tuple[Tensor, ...]
    constants: Mapping[Tensor, np.ndarray] = field(default_factory=dict)

    def constants_of(self, layer: Layer) -> frozenset[int]:
        """Their positions among the layer's arguments."""
        return frozenset(n for n, tensor in enumerate(layer.arguments) if tensor in self.constants)

    @cached_property
    def producer(self) -> dict[Tensor, Layer]:
        return {tensor: layer for layer in self.layers for tensor in layer.outputs}

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self.producer

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.arguments if not self.is_output(tensor)]

    @property
    def outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.arguments if self.is_output(tensor)]
