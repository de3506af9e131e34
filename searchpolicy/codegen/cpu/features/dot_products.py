"""What an update by a dot-product instruction costs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cost_models.machine import Machine
from searchpolicy.ir.schedule.intrinsics import BFLOAT16_DOTS, flips_terms
from searchpolicy.ir.schedule.loops import Stage

_SIDE_WORK = 0.5  # Beside a multiplication: other units can do most of it.


class Operands(NamedTuple):
    """The registers that one body reads of a kind, and how many of them no pack has converted."""

    loads: np.ndarray
    raw: np.ndarray


def dot_update(
    stage: Stage, machine: Machine, results: np.ndarray, vectors: Operands, terms: Operands
) -> tuple[np.ndarray, np.ndarray]:
    """The registers that the results and their temporaries take, and each update's arithmetic."""
    instruction = stage.dot_instruction
    if instruction in BFLOAT16_DOTS:
        return results, np.full_like(results, machine.bfloat16_dot_cost)
    if instruction == "vpmaddwd":  # Each operand is widened into two registers.
        return results + vectors.loads + 2, 2 + (1.5 * vectors.loads + terms.loads) / results
    if instruction == "vpmaddwd2":
        return results + 1, 1 + _SIDE_WORK * (vectors.raw + 2 * terms.raw) / results
    # One more row of results takes off the shift of a flipped sign.
    flips = flips_terms(instruction, *(read.dtype for read in stage.compute.reads))
    sums = results + vectors.loads * (flips and bool(stage.ahead))
    flipping = flips * terms.raw / results
    if instruction == "vpmaddubsw":  # A vpmaddwd with a register of ones follows.
        return sums + 2, 2 * sums / results + _SIDE_WORK * flipping
    return sums + 1, sums / results + flipping
