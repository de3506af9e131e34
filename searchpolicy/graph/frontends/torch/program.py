"""Read what `torch.export.export` returns, and run it in PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import partial

import torch
import tvm
from torch import fx
from torch.export import ExportedProgram

from searchpolicy.graph.effects import Effects
from searchpolicy.graph.frontends.shapes import Shape
from searchpolicy.graph.frontends.source import Arrays
from searchpolicy.graph.graph import Graph
from searchpolicy.ir.definition.sizing import Sizing

from .arguments import Arguments, Samples, Slot
from .arrays import as_array, as_tensor
from .rewrites import Table
from .tracing import OnCpu, Trace, trace
from .translation import described, to_relax

aten = torch.ops.aten
Pair = tuple[torch.Tensor, torch.Tensor]


def _topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sort: bool = True) -> Pair:
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return (values.narrow(dim, 0, k), indices.narrow(dim, 0, k)) if x.dim() else (values, indices)


def _kthvalue(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    values, indices = (t.narrow(dim, k - 1, 1) if x.dim() else t for t in _topk(x, k, dim, False))
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


# torch leaves it open which of equal values these pick. The check must not depend on that.
_WITH_TIES_IN_ORDER: Table = {aten.topk.default: _topk, aten.kthvalue.default: _kthvalue}


def _in_float64(norm: torch._ops.OpOverload, x: torch.Tensor, *rest: object) -> list[torch.Tensor]:
    wide = (arg.double() if isinstance(arg, torch.Tensor) else arg for arg in rest)
    return [result.to(x.dtype) for result in norm(x.double(), *wide)]


# torch's own lose the spread around a large mean.
_EXACT_NORMS: Table = {
    norm: partial(_in_float64, norm)
    for norm in (aten.native_layer_norm.default, aten.native_group_norm.default)
}


def _filled(graph: Trace, inputs: Arrays) -> dict[Slot, torch.Tensor]:
    """A tensor for each slot. They are copies, so the user's module is never changed."""
    tensors = {slot: slot.tensor.clone() for slot in graph.placeholders}
    for slot, array in zip(graph.inputs, inputs, strict=True):
        tensors[slot].copy_(as_tensor(array))
    return tensors


def _values(graph: Trace, nodes: list[fx.Node], inputs: Arrays, replacements: Table) -> Arrays:
    interpreter = OnCpu(graph.module, {**_WITH_TIES_IN_ORDER, **replacements})
    interpreter.garbage_collect_values = False
    with torch.no_grad():
        interpreter.run([*_filled(graph, inputs).values()])
    return [as_array(interpreter.env[node]) for node in nodes]


class TorchSource:
    """An exported program, as a SourceModel.

    It is a pure function: its state follows its inputs, and the new values follow its outputs.
    """

    framework, reference = "PyTorch", "PyTorch with norms in float64"

    def __init__(
        self,
        program: ExportedProgram,
        shapes: Mapping[str, Shape],
        samples: Samples,
        sizing: Sizing | None = None,
    ) -> None:
        self.sizing = sizing
        with warnings.catch_warnings(action="ignore"):
            self._program, self._arguments = program, Arguments(program, shapes, samples)
            self._trace = trace(program, self._arguments)

    @property
    def output_names(self) -> list[str]:
        count = len(self._trace.outputs)
        names = [f"output{n}" for n in range(count)] if count != 1 else ["output"]
        return [*names, *(f"new_{slot.name}" for slot in self._trace.updates)]

    def effects(self, operators: Graph) -> Effects:
        """What the program changes, in terms of the graph that was read from `to_relax`."""
        inputs = dict(zip(self._trace.inputs, operators.inputs, strict=True))
        changed, new = self._trace.updates, operators.outputs[len(self._trace.outputs) :]
        return Effects(
            {inputs[slot]: tensor for slot, tensor in zip(changed, new, strict=True)},
            {inputs[slot]: as_array(slot.tensor) for slot in changed if slot.is_held},
            self._arguments.literals,
        )

    def to_relax(self) -> tvm.IRModule:
        return to_relax(self._trace, self._trace.results)

    def run(self, inputs: Arrays) -> Arrays:
        """Run the program as it was exported, and not as it was traced again."""
        tensors = _filled(self._trace, inputs)
        versions = {slot: tensor._version for slot, tensor in tensors.items()}
        graph = OnCpu(self._program.graph_module, _WITH_TIES_IN_ORDER).run
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            outputs = self._arguments.call(graph, [*tensors.values()])
        # A change that the trace has missed shows as one result too many.
        written = (s for s, tensor in tensors.items() if tensor._version != versions[s])
        changed = dict.fromkeys([*self._trace.updates, *(s for s in written if s.tensor.numel())])
        return [*map(as_array, [*outputs, *(tensors[slot] for slot in changed)])]

    def run_reference(self, inputs: Arrays) -> Arrays:
        return _values(self._trace, self._trace.results, inputs, _EXACT_NORMS)

    def with_intermediates(self) -> tuple[_Intermediates, list[str]]:
        every = _Intermediates(self._trace)
        return every, [*map(described, every.nodes)]


class _Intermediates:
    """A trace in which each tensor that depends on the inputs is an output."""

    def __init__(self, graph: Trace) -> None:
        self._trace, varying = graph, {graph.placeholders[slot] for slot in graph.inputs}
        self.nodes: list[fx.Node] = []
        for node in graph.module.graph.nodes:
            is_call = node.op == "call_function" and "empty" not in str(node.target)
            if is_call and varying.intersection(node.all_input_nodes):
                varying.add(node)
                example = node.meta.get("val")
                if node.users and isinstance(example, torch.Tensor) and example.numel():
                    self.nodes.append(node)

    def to_relax(self) -> tvm.IRModule:
        return to_relax(self._trace, self.nodes)

    def run(self, inputs: Arrays) -> Arrays:
        return _values(self._trace, self.nodes, inputs, {})
