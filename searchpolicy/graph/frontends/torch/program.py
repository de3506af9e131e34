"""Read a PyTorch program, and run it in PyTorch."""

from __future__ import annotations

import warnings
from functools import partial

import torch
import tvm
from torch import fx
from torch.export import ExportedProgram

from searchpolicy.graph.effects import Effects
from searchpolicy.graph.frontends.source import Arrays
from searchpolicy.graph.graph import Graph
from searchpolicy.ir.definition.sizing import Sizing

from .arguments import Samples
from .arrays import as_array
from .captured import Captured, captured_program
from .proving import admitted_arguments, proved_trace
from .running import OnCpu, Replacing, Table, on_half_the_threads
from .sizes import Shapes
from .tracing import Trace, plainly
from .translation import described, is_empty, to_relax

aten = torch.ops.aten
Pair = tuple[torch.Tensor, torch.Tensor]


def _topk(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Pair:
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return (values.narrow(dim, 0, k), indices.narrow(dim, 0, k)) if x.dim() else (values, indices)


def _kthvalue(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    values, indices = (t.narrow(dim, k - 1, 1) if x.dim() else t for t in _topk(x, k, dim, False))
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


# torch leaves it open which of equal values these pick. The check must not depend on that.
_WITH_TIES_IN_ORDER: Table = {
    **dict.fromkeys((aten.topk.default, torch.topk, torch.Tensor.topk), _topk),
    **dict.fromkeys((aten.kthvalue.default, torch.kthvalue, torch.Tensor.kthvalue), _kthvalue),
}


def _in_float64(norm: torch._ops.OpOverload, x: torch.Tensor, *rest: object) -> list[torch.Tensor]:
    wide = (arg.double() if isinstance(arg, torch.Tensor) else arg for arg in rest)
    return [result.to(x.dtype) for result in norm(x.double(), *wide)]


# torch's own lose the spread around a large mean.
_EXACT_NORMS: Table = {
    norm: partial(_in_float64, norm)
    for norm in (aten.native_layer_norm.default, aten.native_group_norm.default)
}


def _values(graph: Trace, nodes: list[fx.Node], inputs: Arrays, replacements: Table) -> Arrays:
    point = graph.point_of(inputs)
    interpreter = OnCpu(graph.constants, graph.graph, partial(graph.symbols.at, point=point))
    kept, freed = {*nodes}, interpreter.user_to_last_uses
    freed.update({user: [n for n in read if n not in kept] for user, read in freed.items()})
    with plainly():
        tensors = graph.filled(inputs, point).values()
        with Replacing({**_WITH_TIES_IN_ORDER, **replacements}):
            interpreter.run(*tensors, enable_io_processing=False)
    return [as_array(interpreter.env[node]) for node in nodes]


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class TorchSource:
    """A PyTorch program, as a SourceModel.

    It is a pure function: its state follows its inputs, and the new values follow its outputs.
    """

    framework, reference = "PyTorch", "PyTorch with norms in float64"

    def __init__(
        self,
        program: ExportedProgram | Captured,
        shapes: Shapes,
        samples: Samples,
        sizing: Sizing | None = None,
    ) -> None:
        with warnings.catch_warnings(action="ignore"), plainly():
            self.captured = program if isinstance(program, Captured) else captured_program(program)
            self._arguments = admitted_arguments(self.captured, shapes, samples, sizing)
            self._trace = proved_trace(self._arguments, samples)
        self.sizing = self._arguments.sizing

    @property
    def text(self) -> str:
        """Its operators, as torch prints them."""
        return str(self._trace.graph)

    @property
    def output_names(self) -> list[str]:
        count = len(self._trace.outputs)
        names = [f"output{n}" for n in range(count)] if count != 1 else ["output"]
        changed = (f"new_{slot.name}" for slot in self._trace.updates)
        return [*(self.captured.output_names or names), *changed]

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
        """Run the program as it was captured, and not as it was traced again."""
        point = self._trace.point_of(inputs)
        with plainly():
            tensors = self._trace.filled(inputs, point)
            versions = {slot: _version(tensor) for slot, tensor in tensors.items()}
            with Replacing(_WITH_TIES_IN_ORDER), on_half_the_threads():
                outputs = self.captured.call(self._arguments.values([*tensors.values()], point))
        # A change that the trace has missed shows as one result too many.
        written = (s for s, tensor in tensors.items() if _version(tensor) != versions[s])
        changed = dict.fromkeys([*self._trace.updates, *(s for s in written if 0 not in s.shape)])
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
        for node in graph.graph.nodes:
            is_call = node.op == "call_function" and "empty" not in str(node.target)
            if is_call and varying.intersection(node.all_input_nodes):
                varying.add(node)
                example = node.meta.get("val")
                if node.users and isinstance(example, torch.Tensor) and not is_empty(example):
                    self.nodes.append(node)

    def to_relax(self) -> tvm.IRModule:
        return to_relax(self._trace, self.nodes)

    def run(self, inputs: Arrays) -> Arrays:
        return _values(self._trace, self.nodes, inputs, {})
