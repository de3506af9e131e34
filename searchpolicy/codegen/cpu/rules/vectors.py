"""Cut an elementwise stage's rows into vectors."""

from __future__ import annotations

from cost_models.machine import Machine
from searchpolicy.ir.definition.expr import has_polynomial, itemsize, walk
from searchpolicy.ir.schedule.state import State

_REGISTERS_A_POLYNOMIAL, _MOST_LANES = 8, 64


def vectorise_rows(
    machine: Machine, state: State, stage_id: int, axis: int, least: int = 0
) -> None:
    """Cut the innermost loop along `axis` into whole vectors, and a shorter one for the rest."""
    stage = state.stages[stage_id]
    row = stage.iters[stage.position(axis)]
    lanes = machine.lanes(itemsize(stage.compute.outputs[0].dtype))
    if any(map(has_polynomial, walk(*state.state_object.inlined_op(stage_id).body))):
        # Each step of a polynomial waits for the one before, so several vectors take turns.
        lanes = min(lanes * machine.vector_registers // _REGISTERS_A_POLYNOMIAL, _MOST_LANES)
    state.vectorize(stage_id, state.split(stage_id, row, [max(lanes, least)])[1])
