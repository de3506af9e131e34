"""Trace a program at its settled sizes, into a graph that changes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import fx

from searchpolicy.graph.frontends.source import Arrays
from searchpolicy.graph.points import solved
from searchpolicy.ir.definition.dims import Dim, NotFixed
from searchpolicy.ir.definition.sizing import Point
from searchpolicy.support.errors import DefinitionError, SearchPolicyError, UsageError, last_line

from .arguments import Arguments, Slot
from .arrays import as_tensor
from .pieces import functional
from .rewrites import before_functionalising, whole_attention
from .running import Replacing, Table
from .sharing import Recorder
from .symbols import Symbols


@dataclass(frozen=True, eq=False)
class Trace:
    """A graph that takes a tensor for each slot. `updates` are the new values of those changed.

    It reads `constants` by name. A size among a node's arguments is a SymInt of `symbols`.
    """

    graph: fx.Graph
    constants: torch.nn.Module
    symbols: Symbols
    placeholders: dict[Slot, fx.Node]
    outputs: list[fx.Node]
    updates: dict[Slot, fx.Node]

    @property
    def inputs(self) -> list[Slot]:
        """The caller's tensors, and then the state."""
        state = [slot for slot in self.updates if slot.is_held]
        return [*(slot for slot in self.placeholders if not slot.is_held), *state]

    @property
    def results(self) -> list[fx.Node]:
        return [*self.outputs, *self.updates.values()]

    def point_of(self, inputs: Arrays) -> Point:
        if not (sizing := self.symbols.sizing):
            return {}
        arrays = zip(self.inputs, inputs, strict=True)
        equations = [pair for slot, x in arrays for pair in zip(slot.shape, x.shape, strict=True)]
        if (point := solved(sizing, equations)) is None:
            raise UsageError("The shapes of the inputs do not suit the ranges of the sizes.")
        return point

    def filled(self, inputs: Arrays, point: Point) -> dict[Slot, torch.Tensor]:
        """A tensor for each slot. Those that change are copies, so the user's module never does."""
        pairs = zip(self.inputs, inputs, strict=True)
        given = {slot: slot.empty(point).copy_(as_tensor(array)) for slot, array in pairs}
        return {slot: given.get(slot, slot.tensor) for slot in self.placeholders}

    @property
    def varying_sizes(self) -> set[Dim]:
        """The dimensions of its tensors that vary."""
        examples, found = (node.meta.get("val") for node in self.graph.nodes), set()
        for size in (n for x in examples if isinstance(x, torch.Tensor) for n in x.shape):
            with suppress(NotFixed, ValueError):  # The operator will be refused by its name.
                found.add(self.symbols.extent(size))
        return {size for size in found if isinstance(size, Dim)}


@contextmanager
def plainly() -> Iterator[None]:
    """Without the modes that the caller may have set."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def _call_by_call(arguments: Arguments, replacements: Table) -> Trace:
    recorder = Recorder(arguments.symbols, replacements)
    tensors = [recorder.input(f"arg{n}", slot.fake) for n, slot in enumerate(arguments.slots)]
    before = dict(zip(arguments.slots, map(recorder.node_of, tensors), strict=True))
    with recorder:
        results = arguments.program.call(arguments.values(tensors))
    after = zip(arguments.slots, map(recorder.node_of, tensors), strict=True)
    updates = {slot: node for slot, node in after if node is not before[slot]}
    outputs = [*map(recorder.node_of, results)]
    recorder.graph.output([*outputs, *updates.values()])
    return Trace(recorder.graph, recorder.constants, arguments.symbols, before, outputs, updates)


def _as_a_whole(arguments: Arguments, replacements: Table) -> Trace:
    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        copies = [tensor.clone() for tensor in tensors]
        with Replacing(replacements):
            return [*copies, *arguments.program.call(arguments.values(copies))]

    try:
        module = functional(function, [slot.fake for slot in arguments.slots], arguments.symbols)
    except SearchPolicyError:
        raise
    except Exception as error:
        why = str(error).strip().partition("\n")[0] or last_line(error)
        raise DefinitionError(f"The model cannot be traced at these sizes: {why:.500}") from error
    nodes = module.graph.find_nodes(op="placeholder")
    placeholders = dict(zip(arguments.slots, nodes, strict=True))
    results, updates = module.graph.output_node().args[0], {}
    for (slot, before), after in zip(placeholders.items(), results, strict=False):
        if after.args != (before,):  # Otherwise it is still the copy.
            if after.meta["val"].shape != slot.fake.shape:
                raise DefinitionError(f"The program changes the shape of {slot.name} in place.")
            updates[slot] = after
    outputs = [*results[len(placeholders) :]]
    return Trace(module.graph, module, arguments.symbols, placeholders, outputs, updates)


def trace(arguments: Arguments) -> Trace:
    """Trace a program down to the operators that have converters."""
    replacements = before_functionalising() | whole_attention()
    # With oneDNN, an LSTM would decompose into an operator of that library's.
    with plainly(), torch.backends.mkldnn.flags(False, None, None, None):
        found = None
        with suppress(Exception):  # A fault of the program's shows again below.
            found = _call_by_call(arguments, replacements)
        found = found or _as_a_whole(arguments, replacements)
    for slot in [*found.updates]:
        if slot.is_held:
            arguments.require_apart(slot)
        if 0 in slot.shape:
            del found.updates[slot]
    return found
