"""A program's layers, and the tensors that pass between them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ..definition.expr import Tensor
from ..tasks.compute_dag import ComputeDAG

MOST_LAYERS = 10_000


def described(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


@dataclass(frozen=True, eq=False)
class Layer:
    """A call site. `arguments` are the program's tensors, in the order that `dag` takes them."""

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
        return " -> ".join(", ".join(map(described, ts)) for ts in (self.inputs, self.outputs))


@dataclass(frozen=True, eq=False)
class Graph:
    """The layers in the order that they run, and the program's parameters in call order."""

    layers: tuple[Layer, ...]
    arguments: tuple[Tensor, ...]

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
