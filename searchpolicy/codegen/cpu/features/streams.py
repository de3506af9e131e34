"""What the counts of misses leave out, for a stage that mostly waits for memory."""

from __future__ import annotations

from math import prod

import numpy as np

from cost_models.machine import Machine
from searchpolicy.codegen.features.batch import Nest
from searchpolicy.codegen.sketches.predicates import has_rfactor, needs_tiling, streamed_reads
from searchpolicy.ir.definition.expr import Load, itemsize
from searchpolicy.ir.definition.graph import Op
from searchpolicy.ir.schedule.loops import UNROLL

from .traffic import USEFUL_STREAMS

_FETCHED_SHARE = 0.1  # Of the stalls, that remain once another stage has fetched the rows.
# A stream from memory takes this many lines to get up to speed, each as dear as a whole new
# stream from the third cache.
_RAMP_LINES = 16
_BLOCKS_HELD = 4  # This input and the next, an intermediate, and the output.
_THIN_ROWS, _LONG_ROW_BYTES, _CONFLICTING_BYTES = 12, 2048, 1024
_LOST_WAIT = 1.33  # Beside a lone miss.


def _is_thin_product(op: Op) -> bool:
    """Whether it is `A @ B` with few rows in `A`, and long ones in `B`, which is read in strips."""
    if not op.factors or len(op.axes) < 2 or not all(isinstance(f, Load) for f in op.factors):
        return False
    *rows, column = op.axes
    is_long = column.extent * itemsize(op.outputs[0].dtype) >= _LONG_ROW_BYTES
    has_strips = any(read.indices == (*op.reduce_axes, column) for read in op.reads)
    return has_strips and is_long and 1 < prod(axis.extent for axis in rows) <= _THIN_ROWS


def stream_features(
    nest: Nest, found: dict[str, np.ndarray], all_bytes: int, machine: Machine
) -> dict[str, np.ndarray]:
    """New values for some of the features that have been `found`."""
    state, stage = nest.outline.state, nest.outline.stage
    op, changed = stage.compute, dict[str, np.ndarray]()
    size = itemsize(op.outputs[0].dtype)
    lines = found["points"] * size / machine.cache_line_bytes
    beside = (other for other in state.stages if other.location == stage.location)
    if stage.location and not needs_tiling(op):
        if any(other.prefetches and not needs_tiling(other.compute) for other in beside):
            changed = {name: found[name] * _FETCHED_SHARE for name in ("lone_misses", "l2_streams")}
            if stage.prefetches:  # The fewer rows a block has, the nearer they all stay.
                held = _BLOCKS_HELD * prod(nest.region) * size / machine.l1_bytes
                rows = prod(nest.region[: len(op.axes) - (op.reducer is None)])
                changed["lone_misses"] += lines * np.log2(np.clip(held, 1, rows))
            return changed
    if op.reducer and all_bytes > machine.l3_bytes and not (stage.ahead or stage.prefetches):
        if streamed_reads(op) or not needs_tiling(op):
            ramps = np.minimum(found["l2_streams"] * _RAMP_LINES, found["l2_misses"])
            changed["l2_streams"] = np.maximum(found["l2_streams"], ramps)
    if _is_thin_product(op) and not (stage.ahead or stage.prefetches):
        # Few rows hide neither a narrow tile's waits, nor the misses that no prefetcher foresees.
        changed["dependent_updates"] = found["arithmetic"] / found["body_results"]
        # Short strips are no cure where the rows compete for a few sets of the cache.
        if op.axes[-1].extent * size % _CONFLICTING_BYTES:
            changed["lone_misses"] = found["lone_misses"] + _LOST_WAIT * found["l2_lost_streams"]
    if stage.reduces_in_lanes and has_rfactor(state, nest.outline.stage_id):
        # Parts of one row look like scattered elements. Each unrolled one is a stream.
        unrolled = (nest.marks == UNROLL) & nest.outline.spatial[:, None]
        parts = np.where(unrolled, nest.extents, 1).prod(axis=0)
        changed["lone_misses"] = found["l2_misses"] / np.minimum(parts, USEFUL_STREAMS)
    if stage.streams:  # Its lines cross the bus once, and not twice.
        changed["l3_misses"] = np.maximum(found["l3_misses"] - lines / 2, 0)
    return changed
