"""Where tensors lie: the state, and the intermediates, whose block follows a call's sizes."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from math import prod

import numpy as np

from searchpolicy.graph.graph import Graph
from searchpolicy.ir.definition.dims import Extent, dims_of, largest
from searchpolicy.ir.definition.expr import Tensor, itemsize

ALIGNMENT = 256


@dataclass
class Plan:
    """The block is a row of slots. Each is as long as the longest of its `slots` entry, in bytes.

    `places` has each tensor's slot, and its offset in that. `saved_rows` has, for each tensor that
    is updated in place, the slot of its old rows.
    """

    slots: list[list[Extent]] = field(default_factory=list)
    places: dict[Tensor, tuple[int, int]] = field(default_factory=dict)
    saved_rows: dict[Tensor, int] = field(default_factory=dict)

    def keep(self, tensor: Tensor) -> None:
        """Give a tensor room that nothing else uses."""
        self.places[tensor] = len(self.slots), 0
        self.slots.append([bytes_of(tensor)])


def bytes_of(tensor: Tensor) -> Extent:
    return prod(dims_of(tensor)) * itemsize(tensor.dtype)


def _room(tensor: Tensor) -> int:
    return -(-tensor.size * itemsize(tensor.dtype) // ALIGNMENT) * ALIGNMENT


def _in_a_row(tensors: Iterable[Tensor]) -> tuple[dict[Tensor, int], int]:
    """The offsets of fixed tensors that lie one after another, and where the last ends."""
    offsets, end = {}, 0
    for tensor in tensors:
        offsets[tensor], end = end, end + _room(tensor)
    return offsets, end


class StateLayout:
    """The offsets of a state's tensors in two blocks: of those `replaced` whole, and `in_place`.

    The second starts with the tensors that are not all zeros at first, which take `filled` bytes.
    """

    def __init__(self, values: Mapping[Tensor, np.ndarray], in_place: Container[Tensor]) -> None:
        self.replaced, self.replaced_bytes = _in_a_row(t for t in values if t not in in_place)
        updated = [tensor for tensor in values if tensor in in_place]
        self.nonzero = [t for t in updated if values[t].ravel().view(np.uint8).any()]
        self.in_place, self.in_place_bytes = _in_a_row(dict.fromkeys([*self.nonzero, *updated]))
        self.filled = sum(map(_room, self.nonzero))


def _indices(graph: Graph) -> list[Tensor]:
    """The places of updated rows. A call that fails needs them to put the old rows back."""
    return [*dict.fromkeys(u.places for u in graph.row_updates if isinstance(u.places, Tensor))]


def _lives(graph: Graph) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    """For each layer, the intermediates that it is the first to use, and those it is last to."""
    elsewhere = {*graph.arguments, *(cache.rows for cache in graph.caches), *_indices(graph)}
    first: dict[Tensor, int] = {}
    uses = []
    for n, layer in enumerate(graph.layers):
        for tensor in (t for t in layer.outputs if t not in elsewhere):
            first.setdefault(tensor, n)
        used = (*layer.arguments, *(update.rows for update in graph.updates_after.get(n, ())))
        uses.append([tensor for tensor in dict.fromkeys(used) if tensor in first])
    last = {tensor: n for n, tensors in enumerate(uses) for tensor in tensors}
    for n, tensors in enumerate(uses):
        yield [t for t in tensors if first[t] == n], [t for t in tensors if last[t] == n]


def plan_memory(graph: Graph) -> tuple[dict[Tensor, int], int]:
    """For fixed shapes, each intermediate's offset and the block's size. Dead ones make room."""
    offsets: dict[Tensor, int] = {}
    live: dict[Tensor, tuple[int, int]] = {}
    size = 0
    for born, dead in _lives(graph):
        for tensor in born:
            start, length = 0, _room(tensor)
            for low, high in sorted(live.values()):
                if start + length <= low:
                    break
                start = high
            offsets[tensor], live[tensor] = start, (start, start + length)
            size = max(size, start + length)
        for tensor in dead:
            del live[tensor]
    return offsets, size


def _waste(slot: list[Extent], size: Extent) -> tuple[bool, int, int]:
    """Least for a slot that has held this size, and then for one that need not grow."""
    spare = max(map(largest, slot)) - largest(size)
    return size not in slot, max(-spare, 0), spare


def _plan_slots(graph: Graph) -> Plan:
    """Tensors share a slot only if they never live at once, so the plan holds at any sizes."""
    plan, free = Plan(), list[int]()
    for born, dead in _lives(graph):
        for tensor in born:
            if not free:
                plan.keep(tensor)
                continue
            size = bytes_of(tensor)
            free.remove(slot := min((_waste(plan.slots[n], size), n) for n in free)[1])
            plan.places[tensor] = slot, 0
            if size not in plan.slots[slot]:
                plan.slots[slot].append(size)
        free += [plan.places[tensor][0] for tensor in dead]
    return plan


def plan_block(graph: Graph) -> Plan:
    """Room for the intermediates, and for the old rows of each RowUpdate."""
    if graph.sizing:
        plan = _plan_slots(graph)
    else:
        offsets, size = plan_memory(graph)
        plan = Plan([[size]] if offsets else [], {t: (0, at) for t, at in offsets.items()})
    for index in _indices(graph):
        plan.keep(index)
    for update in graph.row_updates:
        plan.saved_rows[update.old] = len(plan.slots)
        plan.slots.append([bytes_of(update.rows)])
    return plan
