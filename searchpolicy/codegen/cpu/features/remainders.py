"""What becomes of the register tiles that overhang the end of an axis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from searchpolicy.codegen.features.batch import Nest
from searchpolicy.ir.schedule.loops import UNROLL, VECTORIZE

from .accesses import Loops

_BUSY_RESULTS = 8  # A tile with fewer is no faster, as each update waits for the one before.


@dataclass(frozen=True)
class Remainders:
    """Shares of the tiles that the loops count."""

    work: np.ndarray  # What is left once those past the end are skipped, and the last is cut.
    masked: np.ndarray  # Those with lanes past the end.


def remainders(
    nest: Nest, loops: Loops, straight: np.ndarray, results: np.ndarray, cores: int
) -> Remainders:
    """The remainders of a stage whose `straight` slots hold `results` registers."""
    work, masked, stage = np.ones(len(loops.rows)), np.zeros(len(loops.rows)), nest.outline.stage
    for axis, moved in nest.axes.items() if stage.tile_start is not None else ():
        slopes = {loops.row_of[s]: v for s, v in moved.slopes.items() if s in loops.row_of}
        if not slopes:
            continue
        slots, length = list(slopes), moved.width
        reach = 1 + sum(slope * (loops.extents[n] - 1) for n, slope in slopes.items())
        lanes, rows = (
            np.where(loops.marks[slots] == mark, loops.extents[slots], 1).prod(axis=0)
            for mark in (VECTORIZE, UNROLL)
        )
        whole, steps = np.divmod(np.ceil(length / lanes) - 1, rows)
        overhangs, is_spatial = (reach > length) & (lanes > 1), axis in stage.compute.axes
        masked = np.maximum(masked, overhangs / (whole * is_spatial + 1))
        if is_spatial and not axis.bound:
            last = np.maximum((steps + 1) / rows, np.minimum(_BUSY_RESULTS / results, 1))
            saved = np.maximum(1 - (whole + last) * rows * lanes / reach, 0)
            # A loop that stops early cannot be unrolled, which costs more than it saves.
            saved *= ~(straight & loops.real & ~loops.accumulating)[slots].any(axis=0)
            # A thread whose tasks end early helps the others only if they have some to spare.
            is_shared_out = loops.parallel[slots].any(axis=0) & (cores > 1)
            waits = is_shared_out * np.minimum(cores / loops.product(loops.parallel), 1)
            work = work * (1 - saved * (1 - waits))
    return Remainders(work, masked)
