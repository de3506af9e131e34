"""Features that tell apart nests which do the same work. Only learned models use them."""

from __future__ import annotations

import numpy as np

from cost_models.machine import Machine

from .accesses import Access, Loops
from .instructions import Body


def _jumps(loops: Loops, access: Access, level: np.ndarray, machine: Machine) -> np.ndarray:
    """How often the rows that are touched from `level` in start anew, in a tensor beyond L1."""
    spreads = (access.runs > loops.at(access.runs, level)) & (loops.levels < level)
    steady = (spreads * (loops.levels + 1)).max(axis=0)
    is_large = access.lines[0] * machine.cache_line_bytes > machine.l1_bytes
    return np.asarray(loops.at(access.runs, steady) * loops.at(loops.trips, steady) * is_large)


def nesting(body: Body, accesses: list[Access], machine: Machine) -> dict[str, np.ndarray]:
    """How the body came about, and in what order it walks through memory."""
    loops, level, (output, *reads) = body.loops, body.inner + 1, accesses
    operands = np.zeros(len(loops.rows))
    for read in reads:
        operands += _jumps(loops, read, np.minimum(level, read.pack_level), machine)
    return {
        "tile_size": loops.product(body.slots & (loops.marks > 0), body.steps),
        "tile_terms": loops.product(loops.accumulating & ~loops.spatial),
        "unrolled_tiles": loops.product(body.slots & ~loops.accumulating),
        "result_rows": loops.at(output.runs, level),
        "result_jumps": _jumps(loops, output, level, machine),
        "operand_jumps": operands,
    }
