"""The rule that spares a window over each channel the padded copy of its input."""

from __future__ import annotations

from cost_models.machine import Machine
from searchpolicy.codegen.sketches.predicates import border_tests, may_inline
from searchpolicy.codegen.sketches.rule import APPLY_AND_SKIP_REST, PASS, Branch, Rule
from searchpolicy.ir.definition.expr import Const, Load, free_vars, is_op
from searchpolicy.ir.definition.flops import count_points
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject

_FEW_USES = 9  # Of each padded element. With more, the copy is a small part of the work.
_GROWTH = 1.25  # Beyond this, so many tiles touch the border that their tests cost more.


class InlinePadding(Rule[Machine]):
    """Tests the borders once for each tap of a tile whose lanes are channels.

    for y, x, c: P = pad(A)               ->    for y, x, r, s
    for y, x, r, s: vectorize c: += P             if inside: vectorize c: += A
    """

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        op, readers = state.stages[stage_id].compute, state.readers[stage_id]
        if len(readers) != 1 or not may_inline(state, stage_id):
            return PASS
        if not is_op(body := op.body[0], "if_then_else") or not isinstance(body.args[2], Const):
            return PASS
        (reader_id, read), source = readers[0], body.args[1]
        reader = state.stages[reader_id]
        if not isinstance(source, Load) or source.indices[-1:] != op.axes[-1:]:
            return PASS
        is_plain = not reader.dot_instruction and read.indices[-1:] == reader.compute.axes[-1:]
        if not is_plain or op.axes[-1] in free_vars(body.args[0]):
            return PASS
        size = op.outputs[0].size
        if count_points(reader.compute) > _FEW_USES * size or size > _GROWTH * source.tensor.size:
            return PASS
        ((inlined, _),) = self.apply(state, stage_id)
        return APPLY_AND_SKIP_REST if border_tests(inlined, reader_id) else PASS

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        new = State(state)
        new.compute_inline(stage_id)
        return [(new.state_object, stage_id - 1)]
