"""Keep a large intermediate in the output that is made of it, so that less has to stay in cache.

for j: power[j] = exp(...)        ->    for j: Y[i, j] = exp(...)
for j: Y[i, j] = power[j] / s           for j: Y[i, j] = Y[i, j] / s
"""

from __future__ import annotations

from math import prod

from searchpolicy.codegen.lowering.storage import REGISTER_FILE
from searchpolicy.ir.definition.affine import Affine, Span, span
from searchpolicy.ir.definition.expr import Load, Tensor, Var, itemsize
from searchpolicy.ir.schedule.bounds import StageBounds
from searchpolicy.ir.schedule.state_object import StateObject


def _is_written_once(value: Affine) -> bool:
    """Whether no two iterations give an axis the same value, even those past an edge."""
    reach = 0
    for piece, factor in sorted(value.terms, key=lambda term: term[1]):
        if not isinstance(piece, Var) or factor <= reach:
            return False
        reach += factor * (piece.extent - 1)
    return True


def _owns(value: Affine, inner: set[Var], part: Span) -> bool:
    """Whether the `inner` loops write all of `part`, and no other iteration writes any of it."""
    written = span(value, inner)
    count = prod(piece.extent for piece in inner & value.variables())
    is_dense = written is not None and written.base == part.base and written.extent == count
    return is_dense and part.extent <= count and _is_written_once(value)


def _host_of(state: StateObject, stage_id: int, bounds: dict[int, StageBounds]) -> Tensor | None:
    stage, own, readers = state.stages[stage_id], bounds[stage_id], state.readers[stage_id]
    tensor, last = stage.compute.outputs[0], max(reader for reader, _ in readers)
    host, loops = state.stages[last], bounds[last].loops
    output, depth = host.compute.outputs[0], len(own.outer)
    assert state.definition
    ops = (stage.compute, host.compute)
    is_plain = all(not op.reducer and len(op.outputs) == 1 for op in ops) and not host.packs
    kinds = {(t.shape, t.dtype, t.bounds) for t in (tensor, output)}
    if not is_plain or len(kinds) > 1 or host.streams or output not in state.definition.outputs:
        return None
    for reader, read in readers:
        if reader == last:
            is_safe = read == Load(tensor, host.compute.axes)
        else:  # It must be done before the host overwrites anything.
            is_inside = any(loop in loops[depth:] for loop in bounds[reader].outer)
            is_safe = not is_inside and state.root_of(reader) <= last
        if not is_safe:
            return None
    inner = {piece for loop in loops[depth:] for piece in loop.pieces}
    values = (Affine.of(bounds[last].values[axis]) for axis in host.compute.axes)
    owned = (_owns(value, inner, part) for value, part in zip(values, own.region, strict=True))
    return output if own.outer == loops[:depth] and all(owned) else None


def kept_in_outputs(state: StateObject, bounds: dict[int, StageBounds]) -> dict[Tensor, Tensor]:
    """For each intermediate that would otherwise be on the heap, the output that can hold it."""
    guests: dict[Tensor, Tensor] = {}
    for stage_id, own in bounds.items():
        tensor = state.stages[stage_id].compute.outputs[0]
        size = prod(part.extent for part in own.region) * itemsize(tensor.dtype)
        is_free = not state.is_argument(stage_id) and state.readers[stage_id]
        if is_free and size > REGISTER_FILE and (host := _host_of(state, stage_id, bounds)):
            guests.setdefault(host, tensor)
    return {tensor: host for host, tensor in guests.items()}
