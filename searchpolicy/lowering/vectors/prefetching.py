"""Lower `prefetch`: while a stage computes, fetch what the stages round it will wait for."""

from __future__ import annotations

from math import prod

from ...definition.affine import Affine
from ...definition.expr import Const, Load, Var, itemsize
from ...schedule.bounds import StageBounds
from ...schedule.state_object import StateObject
from ..statements import Address, Intrinsic

_LINE_BYTES = 64
_EVERY_CACHE, _DATA = Const(3), Const(1)


def elements_ahead(state: StateObject, stage_id: int, bounds: StageBounds) -> tuple[Address, ...]:
    """In arguments of the stage's shape: an output's same element, or an input's next region."""
    assert state.definition
    op, found = state.stages[stage_id].compute, []
    region = prod(part.extent for part in bounds.region)
    for tensor in state.definition.arguments:
        if op.axes and tensor.shape == op.outputs[0].shape:
            writes = state.definition.is_output(tensor)
            *outer, last = (bounds.values[axis] for axis in op.axes)
            last = (Affine.of(last) + (0 if writes else region)).expr()
            found.append(Address(Load(tensor, (*outer, last)), writes))
    return tuple(found)


def prefetches(addresses: tuple[Address, ...], lane: Var) -> list[Intrinsic]:
    """One for each cache line of a vector. An address past the end does no harm."""
    calls = []
    for address in addresses:
        load = address.element
        for first in range(0, lane.extent, _LINE_BYTES // itemsize(load.dtype)):
            indices = tuple(Affine.of(index).at(lane, first).expr() for index in load.indices)
            line = Address(Load(load.tensor, indices), address.writes)
            calls.append(
                Intrinsic("prefetch", (line, Const(int(line.writes)), _EVERY_CACHE, _DATA))
            )
    return calls
