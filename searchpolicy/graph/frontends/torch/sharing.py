"""Trace a program call by call, and each distinct call only once.

A model's blocks make the same calls on tensors of the same shapes. So torch decomposes those of the
first block, and the others get copies of its nodes.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import snapshot_fake
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .pieces import functional, traced, writer
from .running import Function, Table
from .symbols import Symbols

_PLAIN = (
    bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.layout,
    torch.memory_format,
)  # fmt: skip
# These tell of a tensor, or set a mode, and compute nothing.
_QUERIES = frozenset([
    "shape", "size", "dim", "ndim", "dtype", "device", "numel", "stride", "is_contiguous",
    "is_floating_point", "requires_grad", "__len__", "sym_size", "sym_numel", "sym_stride",
    "_set_grad_enabled",
])  # fmt: skip


class NeedsWhole(Exception):
    """The program changes a tensor that has other views, or reads a number from one."""


@dataclass(eq=False)
class _Tracked:
    """Where a tensor's values come from now, and the tensors in whose memory it may lie."""

    node: fx.Node
    memory: frozenset[object] = field(default_factory=lambda: frozenset([object()]))


@dataclass(frozen=True)
class _Results:
    """What a call returns, flattened. Its tensors and its operands go by their positions.

    `same` has the operand that a tensor is, and `views` those in whose memory each may lie.
    """

    leaves: list[object]
    structure: pytree.TreeSpec
    same: Mapping[int, int]
    views: Mapping[int, list[int]]


@dataclass(frozen=True)
class _Piece:
    """A call's nodes. They give the new value of each `changed` operand, and then its tensors."""

    module: fx.GraphModule
    results: _Results
    changed: Sequence[int]


def _name(func: Function) -> str:
    name = getattr(getattr(func, "overloadpacket", func), "__name__", "")
    owner = getattr(func, "__self__", func)  # That of a getter is the attribute.
    return str(owner.__name__ if name == "__get__" else name)


def _layout(tensor: torch.Tensor) -> Hashable:
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return tensor.dtype, *(n if isinstance(n, int) else n.node.expr for n in numbers)


class Recorder(TorchFunctionMode):
    """Adds each call that is made inside it to `graph`. `constants` has what that reads by name."""

    def __init__(self, symbols: Symbols, replacements: Table) -> None:
        super().__init__()
        self.graph, self.constants = fx.Graph(), torch.nn.Module()
        self._symbols, self._replacements = symbols, replacements
        self._pieces: dict[Hashable, _Piece] = {}
        self._live = WeakKeyDictionary[_Tracked, None]()

    def _tracked(self, node: fx.Node, *bases: _Tracked) -> torch.Tensor:
        tensor = snapshot_fake(node.meta["val"])
        memory = [frozenset().union(*(base.memory for base in bases))] if bases else []
        tensor.tracked = _Tracked(node, *memory)
        self._live[tensor.tracked] = None
        return tensor

    def input(self, name: str, fake: torch.Tensor) -> torch.Tensor:
        node = self.graph.placeholder(name)
        node.meta["val"] = fake
        return self._tracked(node)

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        if not hasattr(tensor, "tracked"):
            raise NeedsWhole
        return tensor.tracked.node

    def _constant(self, tensor: torch.Tensor) -> fx.Node:
        setattr(self.constants, name := f"constant{len(vars(self.constants))}", tensor.detach())
        node = self.graph.create_node("get_attr", name)
        node.meta["val"] = self._symbols.like(tensor)
        return node

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if _name(func) in _QUERIES:
            return func(*args, **(kwargs or {}))
        if _name(func) == "__set__":  # As `x.data = y` is, which no trace shows.
            raise NeedsWhole
        operands: list[torch.Tensor | torch.SymInt] = []
        places: dict[int, int] = {}

        def abstracted(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor) or self._symbols.is_known(leaf):
                if places.setdefault(id(leaf), len(operands)) == len(operands):
                    operands.append(leaf)
                return _Operand(places[id(leaf)])
            if not isinstance(leaf, _PLAIN):
                raise NeedsWhole
            return leaf

        call = fx.node.map_aggregate(((*args,), {**(kwargs or {})}), abstracted)
        if any(isinstance(x, torch.Tensor) and not hasattr(x, "tracked") for x in operands):
            raise NeedsWhole
        layouts = (_layout(x) if isinstance(x, torch.Tensor) else x.node.expr for x in operands)
        casts = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        # The text tells 1 from 1.0 and True, and 0.0 from -0.0.
        if (key := (func, repr(call), casts, *layouts)) not in self._pieces:
            self._pieces[key] = self._piece(self._replacements.get(func, func), call, operands)
            self._symbols.blame(f"The operator {_name(func)}")
        return self._inlined(self._pieces[key], operands)

    def _piece(self, func: Function, call: object, operands: Sequence[object]) -> _Piece:
        found: list[_Results] = []

        def function(*given: torch.Tensor) -> list[torch.Tensor]:
            args, kwargs = fx.node.map_aggregate(
                call, lambda leaf: given[leaf.place] if isinstance(leaf, _Operand) else leaf
            )
            leaves, structure = pytree.tree_flatten(func(*args, **kwargs))
            tensors = {n: x for n, x in enumerate(given) if isinstance(x, torch.Tensor)}
            results = {n: x for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
            same = {n: m for n, y in results.items() for m, x in tensors.items() if x is y}
            views = {
                n: [m for m, x in tensors.items() if torch._C._is_alias_of(x, y)]
                for n, y in results.items()
            }
            found.append(_Results(leaves, structure, same, views))
            return [*results.values()]

        def on_copies(*given: torch.Tensor) -> list[torch.Tensor]:
            copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in given]
            return [*copies, *function(*copies)]

        def fresh() -> list[object]:
            return [snapshot_fake(x) if isinstance(x, torch.Tensor) else x for x in operands]

        module, changed = traced(function, fresh(), self._symbols), []
        returned = found[0]
        if writer(module):
            module = functional(on_copies, fresh(), self._symbols)
            changed = _keep_changes(module, operands)
            if any(bases and n not in returned.same for n, bases in returned.views.items()):
                raise NeedsWhole
        values = pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
        for value in (*returned.leaves, *values):
            for number in value.shape if isinstance(value, torch.Tensor) else [value]:
                if isinstance(number, torch.types.py_sym_types) and not number.node.has_hint():
                    raise NeedsWhole
        return _Piece(module, returned, changed)

    def _inlined(self, piece: _Piece, operands: Sequence[torch.Tensor]) -> object:
        given = iter(operands)
        copies: dict[fx.Node, fx.Node | torch.SymInt] = {}
        *nodes, output = piece.module.graph.nodes
        for node in nodes:
            if node.op == "placeholder":
                operand = next(given)
                copies[node] = (
                    operand.tracked.node if isinstance(operand, torch.Tensor) else operand
                )
            elif node.op == "get_attr":
                copies[node] = self._constant(getattr(piece.module, node.target))
            elif isinstance(node.meta.get("val"), torch.SymInt):
                copies[node] = node.meta["val"]
            else:
                copies[node] = self.graph.node_copy(node, copies.__getitem__)
        made = iter([copies[node] for node in output.args[0]])
        for place in piece.changed:
            tracked = operands[place].tracked
            if any(other is not tracked and other.memory & tracked.memory for other in self._live):
                raise NeedsWhole
            tracked.node = next(made)
        leaves, same = [*piece.results.leaves], piece.results.same
        for n, places in piece.results.views.items():
            node, bases = next(made), (operands[place].tracked for place in places)
            leaves[n] = operands[same[n]] if n in same else self._tracked(node, *bases)
        return pytree.tree_unflatten(leaves, piece.results.structure)


@dataclass(frozen=True)
class _Operand:
    """Stands in a call for the tensor or the size at this place among them."""

    place: int


def _keep_changes(module: fx.GraphModule, operands: Sequence[object]) -> list[int]:
    """Find the operands whose copies a graph changed, and let it return the others' no more."""
    output, changed = module.graph.output_node(), []
    results = [*output.args[0]]
    for place, before in enumerate(module.graph.find_nodes(op="placeholder")):
        after = results[place]
        if isinstance(operands[place], torch.Tensor) and after.args != (before,):
            if _layout(after.meta["val"]) != _layout(operands[place]):
                raise NeedsWhole
            changed.append(place)
    output.args = ([*(results[place] for place in changed), *results[len(operands) :]],)
    return changed
