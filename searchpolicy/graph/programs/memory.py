"""Where a call's intermediates lie, in one block whose size follows the call's sizes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod

from searchpolicy.graph.graph import Graph, Layer
from searchpolicy.ir.definition.dims import Extent, dims_of, largest
from searchpolicy.ir.definition.expr import Tensor, itemsize

ALIGNMENT = 256


@dataclass
class Plan:
    """The block is a row of slots. Each is as long as the longest of its `slots` entry, in bytes.

    `places` has each tensor's slot, and its offset in that.
    """

    slots: list[list[Extent]] = field(default_factory=list)
    places: dict[Tensor, tuple[int, int]] = field(default_factory=dict)

    def keep(self, tensor: Tensor) -> None:
        """Give a tensor room that nothing else uses."""
        self.places[tensor] = len(self.slots), 0
        self.slots.append([bytes_of(tensor)])


def bytes_of(tensor: Tensor) -> Extent:
    return prod(dims_of(tensor)) * itemsize(tensor.dtype)


def _room(tensor: Tensor) -> int:
    return -(-tensor.size * itemsize(tensor.dtype) // ALIGNMENT) * ALIGNMENT


def in_a_row(tensors: Iterable[Tensor]) -> tuple[dict[Tensor, int], int]:
    """The offsets of fixed tensors that lie one after another, and where the last ends."""
    offsets, end = {}, 0
    for tensor in tensors:
        offsets[tensor], end = end, end + _room(tensor)
    return offsets, end


def _lives(graph: Graph) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    """For each layer, the intermediates that it is the first to use, and those it is last to."""
    elsewhere = {*graph.arguments, *(cache.rows for cache in graph.caches)}
    first: dict[Tensor, Layer] = {}
    for layer in graph.layers:
        for tensor in (t for t in layer.outputs if t not in elsewhere):
            first.setdefault(tensor, layer)
    last = {t: layer for layer in graph.layers for t in layer.arguments if t in first}
    for layer in graph.layers:
        used = [tensor for tensor in dict.fromkeys(layer.arguments) if tensor in first]
        yield [t for t in used if first[t] is layer], [t for t in used if last[t] is layer]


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
    if graph.sizing:
        return _plan_slots(graph)
    offsets, size = plan_memory(graph)
    return Plan([[size]] if offsets else [], {t: (0, offset) for t, offset in offsets.items()})
