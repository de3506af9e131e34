"""The memory that each operand of a stage touches, at each depth of its loops."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from searchpolicy.codegen.features.batch import UNPACKED, Batch, Nest, inward_products, shared_depth
from searchpolicy.codegen.features.strides import Numbers
from searchpolicy.codegen.features.work import Operand, Work
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import Const, Expr, Load, Tensor, is_op, itemsize
from searchpolicy.ir.schedule.packs import packed_type

# Addresses this far apart compete for one set of a cache.
_SET_SPAN = 4096
_ROOMY_WAYS = 6  # This many of them leave room in a set of 8 or more ways.


class Loops:
    """A nest, less the slots that have the extent 1 in every row. The first slot is a dummy."""

    def __init__(self, nest: Nest) -> None:
        self.slots = np.flatnonzero((nest.extents > 1).any(axis=1))
        self.row_of = {int(slot): n for n, slot in enumerate(self.slots, 1)}
        self.extents = self._kept(nest.extents, 1)
        self.real = self.extents > 1
        self.marks = self._kept(nest.marks, 0) * self.real
        self.parallel = self._kept(nest.parallel_slots(), False) & self.real
        self.spatial = self._kept(nest.outline.spatial[:, None], False)
        self.sized = self._kept(nest.outline.sized[:, None], False)
        outline, slots = nest.outline, np.arange(len(nest.extents))[:, None]
        self.in_stage = self._kept(slots >= outline.first, False)
        tile = outline.first + np.searchsorted(outline.positions, outline.stage.tile_start or 0)
        self.accumulating = self._kept(slots >= tile, False)
        self.numbers = np.arange(len(self.extents))[:, None]
        self.levels = np.arange(len(self.extents) + 1)[:, None]
        self.rows = np.arange(self.extents.shape[1])
        inside = inward_products(self.extents)
        self.points = inside[0]
        self.trips = self.points / inside  # How often each level is entered.

    def _kept(self, values: np.ndarray, dummy: float) -> np.ndarray:
        return np.concatenate(
            [np.full((1, values.shape[1]), dummy, values.dtype), values[self.slots]]
        )

    def level(self, depth: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.slots, depth) + 1

    def at(self, values: np.ndarray, level: np.ndarray) -> np.ndarray:
        picked: np.ndarray = values[level, self.rows]
        return picked

    def innermost(self, chosen: np.ndarray) -> np.ndarray:
        """The last slot that is chosen, or else the dummy."""
        found: np.ndarray = (chosen * self.numbers).max(axis=0)
        return found

    def product(self, chosen: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        total: np.ndarray = np.where(chosen, self.extents if values is None else values, 1).prod(0)
        return total


@dataclass
class Access:
    """What one operand touches.

    `lines`, `runs` and `occupied` have a row for each level, about the loops from there inwards.
    """

    operand: Operand
    item_bytes: int
    pack_item_bytes: int  # More, where a pack widens it.
    strides: np.ndarray  # In elements, for each slot.
    moves: np.ndarray
    lines: np.ndarray
    runs: np.ndarray  # Stretches of adjacent lines. Prefetching starts anew with each.
    occupied: np.ndarray  # Bytes of cache, which conflicts between rows can inflate.
    packed: np.ndarray
    pack_level: np.ndarray
    packed_ahead: bool
    reread_level: np.ndarray  # Inside it an earlier stage has just read the tensor. 0 if none has.


def accesses_of(batch: Batch, nest: Nest, loops: Loops, line_bytes: int) -> list[Access]:
    """The accesses of a stage: its output first, then its operands."""
    op = nest.outline.stage.compute
    output = Operand(Load(op.outputs[0], op.axes), UNPACKED, len(op.outputs), (), Work())
    operands = [output, *nest.outline.operands]
    return [_access(batch, nest, loops, operand, line_bytes) for operand in operands]


def _pack_item_bytes(nest: Nest, operand: Operand) -> int:
    stage, dtype = nest.outline.stage, operand.load.dtype
    if operand.read_id in nest.packs and operand.read_id not in dict(stage.ahead):
        read = stage.compute.reads[operand.read_id]
        dtype = packed_type(stage, read) if read.dtype == dtype else dtype
    return itemsize(dtype)


def _access(batch: Batch, nest: Nest, loops: Loops, operand: Operand, line_bytes: int) -> Access:
    tensor = operand.load.tensor
    item = itemsize(tensor.dtype)
    producer = batch.nests.get(nest.outline.state.producer_of[tensor])
    shape: list[Numbers] = list(producer.region if producer else tensor.shape)
    # An attached stage fills the same small buffer again and again.
    refilled = producer.depth if producer and producer.depth.any() else None

    strides = np.zeros(loops.extents.shape)
    run, runs, pitch = (np.ones(loops.trips.shape) for _ in range(3))
    contiguous: Numbers = True
    stride: Numbers = 1.0
    for dim, index in reversed(list(enumerate(operand.load.indices))):
        moved, grouped = nest.indices.of(index), _in_one_group(nest, index)
        spread = 1 + (operand.halo[dim] if operand.halo else 0)
        width, count = np.full(run.shape, spread + 1e-6), np.full(run.shape, float(spread))
        for slot, slope in moved.slopes.items():
            if (n := loops.row_of.get(slot)) and np.count_nonzero(slope):
                slope = np.abs(slope) if refilled is None else np.abs(slope) * (slot >= refilled)
                # Within one group of a quotient, the index stands still.
                slope = slope * ((slope * loops.extents[n] > 1 + 1e-9) | (slope >= 1))
                slope = slope * ~grouped[slot] if slot in grouped else slope
                strides[n] += slope * stride
                width[: n + 1] += slope * (loops.extents[n] - 1)
                count[: n + 1] *= np.where(slope > 0, loops.extents[n], 1)
        width = np.minimum(np.floor(width), np.minimum(moved.width + spread - 1, shape[dim]))
        count = np.minimum(count, width)
        joins = contiguous & (
            width * (stride * item) <= count * np.maximum(line_bytes, stride * item)
        )
        run = np.where(joins, run * width, run)
        conflict = np.gcd(np.asarray(stride * item, np.int64), _SET_SPAN)
        pitch = np.where((runs == 1) & ~joins, conflict, pitch)
        runs = np.where(joins, runs, runs * count)
        contiguous = joins & (width >= shape[dim])
        stride = stride * shape[dim]

    run_lines = np.ceil(run * (item / line_bytes))
    # Rows that are no whole number of lines apart start anywhere in a line.
    straddling = (run * item + line_bytes - pitch) * (runs > 1)
    run_bytes = np.maximum(run_lines * line_bytes, straddling)
    occupied = runs * np.maximum(run_bytes, pitch * (runs > _ROOMY_WAYS))
    depth = nest.packs.get(operand.read_id, np.full(batch.size, UNPACKED))
    packed = depth != UNPACKED
    level = np.where(packed, loops.level(depth), len(loops.extents))
    moves = (strides > 0) & loops.real
    # The kernel never sees a constant that is packed ahead, only its pack.
    seen = operand.read_id not in dict(nest.outline.stage.ahead)
    lines, runs, occupied = runs * run_lines * seen, runs * seen, occupied * seen
    reread = loops.level(depth := _shared_depth(batch, nest, tensor)) * (depth > 0)
    return Access(
        operand,
        item,
        _pack_item_bytes(nest, operand),
        strides,
        moves,
        lines,
        runs,
        occupied,
        packed,
        level,
        not seen,
        reread,
    )


def _in_one_group(nest: Nest, index: Expr) -> dict[int, np.ndarray]:
    """By slot, whether its loop divides a group, where the index is like `f // 30 * 24 + c`."""
    return {
        slot: int(size.value) % np.maximum(slope * nest.extents[slot], 1) == 0
        for atom, factor in Affine.of(index).terms
        if factor > 1 and is_op(atom, "floordiv") and isinstance(size := atom.args[1], Const)
        for slot, slope in nest.indices.of(atom.args[0]).slopes.items()
    }


def _shared_depth(batch: Batch, nest: Nest, tensor: Tensor) -> np.ndarray:
    """How many slots the stage shares with an earlier one that reads the same root tensor."""
    state, stage_id = nest.outline.state, nest.outline.stage_id
    deepest = np.zeros(batch.size, int)
    earlier = {n for n, _ in state.readers[state.producer_of[tensor]] if n < stage_id}
    for other in earlier & batch.nests.keys():
        deepest = np.maximum(deepest, shared_depth(nest, batch.nests[other]))
    return deepest
