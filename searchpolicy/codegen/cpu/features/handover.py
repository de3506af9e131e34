"""Data that passes from one stage or layer to the next, and what it passes through."""

from __future__ import annotations

from math import prod

import numpy as np

from cost_models.machine import Machine
from searchpolicy.codegen.features.batch import Nest
from searchpolicy.codegen.features.strides import Numbers
from searchpolicy.codegen.lowering.storage import REGISTER_FILE
from searchpolicy.ir.definition.expr import has_polynomial, itemsize, walk

from .accesses import Access, Loops
from .instructions import Body

_CONTESTED_LINES = 4  # At the ends of a thread's run of elements, with those that are prefetched.


def _foreign_bytes(
    nest: Nest, loops: Loops, accesses: list[Access], machine: Machine
) -> np.ndarray:
    """The bytes of a layer's inputs and results that are in other cores' caches.

    Threads find a tensor in their own if they divide its first dimension, as in the layers next to
    this one. It does not count where the weights are larger, as they had better be divided.
    """
    state, total = nest.outline.state, np.zeros(len(loops.rows))
    assert state.definition
    packed = {argument for stage in state.stages for _, argument in stage.ahead}
    sizes = {tensor: tensor.size * itemsize(tensor.dtype) for tensor in state.definition.arguments}
    weights = sum(size for n, size in enumerate(sizes.values()) if n in packed)
    if not machine.is_in_model or 2 * weights > sum(sizes.values()):
        return total
    outermost = loops.parallel.argmax(axis=0)
    for access in accesses:
        size = 0 if access.packed_ahead else sizes.get(access.operand.load.tensor, 0)
        divided = loops.at(access.strides * loops.extents, outermost) * access.item_bytes
        contested = _CONTESTED_LINES * machine.cache_line_bytes * machine.cores
        readers = np.where(outermost > 0, machine.cores, 1)
        copies = np.where(divided > 0, 1 + contested / np.maximum(divided, contested / 2), readers)
        total += size * (1 - 1 / machine.cores) * copies * (2 * divided < size)
    return total


def _row_of(nest: Nest) -> tuple[Numbers, Numbers]:
    """How far all the loops reach along the last axis, and how far the innermost two do."""
    slopes = nest.axes[nest.outline.stage.compute.axes[-1]].slopes
    steps = [slope * (nest.extents[slot] - 1) for slot, slope in sorted(slopes.items())]
    return 1 + sum(steps), 1 + sum(steps[-2:])


def _is_one_tile(nest: Nest, body: Body, output: Access) -> np.ndarray:
    """Whether a light epilogue takes each tile from its registers, with no buffer between.

    One whose rows overhang does not: its masks take registers from the tile.
    """
    loops, stage, reader = body.loops, nest.outline.stage, nest.parent
    op = reader.outline.stage.compute if reader else stage.compute
    is_light = op.axes and not op.reducer and not any(map(has_polynomial, walk(*op.body)))
    if stage.tile_start is None or not reader or not is_light:
        return np.zeros(len(loops.rows), bool)
    has_loops = (loops.real & loops.in_stage & ~loops.accumulating).any(axis=0)
    is_small = prod(nest.region[: len(stage.compute.axes)]) * output.item_bytes <= REGISTER_FILE
    is_straight = body.is_vector(output) & ~body.is_scattered(output)
    fits = _row_of(reader)[0] <= op.axes[-1].extent
    return np.asarray((nest.depth > 0) & ~has_loops & is_small & is_straight & fits)


def _peeled_share(nest: Nest, machine: Machine) -> Numbers:
    """What is left of an epilogue's vectors once the last of a whole row is cut to registers."""
    op = nest.outline.stage.compute
    if op.reducer or nest.parent or not op.axes or op.axes[-1].bound:
        return 1.0
    (reach, inner), lanes = _row_of(nest), machine.lanes(itemsize(op.outputs[0].dtype))
    needed = -(-op.axes[-1].extent // lanes) * lanes
    return np.where(inner == reach, np.minimum(needed / reach, 1), 1)


def handover_features(
    nest: Nest, body: Body, accesses: list[Access], found: dict[str, np.ndarray], machine: Machine
) -> dict[str, np.ndarray]:
    """The features that depend on the stages and layers next to this one, as `found` becomes."""
    share, is_buffered = _peeled_share(nest, machine), ~_is_one_tile(nest, body, accesses[0])
    return {name: found[name] * share for name in ("arithmetic", "loads", "stores")} | {
        "vector_stores": found["vector_stores"] * share * is_buffered,
        "placements": found["placements"] * is_buffered,
        "handed_bytes": found["handed_bytes"] + _foreign_bytes(nest, body.loops, accesses, machine),
    }
