"""What one evaluation of a stage's body reads and computes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    BRANCHES,
    Apply,
    Expr,
    Load,
    has_polynomial,
    is_float,
    loads,
    walk,
)
from searchpolicy.ir.definition.graph import Op
from searchpolicy.ir.rewrites.winograd import CASES
from searchpolicy.ir.schedule.loops import Stage
from searchpolicy.ir.schedule.quantised import field_of, scaled_codes
from searchpolicy.ir.schedule.state_object import StateObject

_DIVISIONS = frozenset({"div", "mod", "floordiv", "floormod", "tirx.sqrt", "tirx.rsqrt"})
_DIVISION_COST, _POLYNOMIAL_COST = 8, 18
_LEAST_WIDENING, _SAVED_ON_A_FIELD = 2, 2.5  # A field of bits is lowered in a form of its own.
# Intrinsics that become one instruction. The others are calls, one for each lane.
_INSTRUCTIONS = frozenset(
    f"tirx.{name}"
    for name in ("fabs", "floor", "ceil", "trunc", "round", "nearbyint", "fma", "reinterpret")
)


@dataclass(frozen=True)
class Work:
    """The cost of one evaluation, in instructions and in calls."""

    arithmetic: float = 0
    calls: float = 0
    branches: float = 0


@dataclass(frozen=True)
class Operand:
    """`count` loads of one tensor that differ only by constants, which span `halo`.

    `work` is that of the inlined stages through which it is read. A pack takes it along.
    """

    load: Load
    read_id: int
    count: int
    halo: tuple[int, ...]
    work: Work


def work_of(vector_math: bool, *exprs: Expr) -> Work:
    """Count the operations. Index arithmetic is free, and a product feeds a sum at no cost."""
    arithmetic = calls = branches = 0
    seen: set[int] = set()
    stack = list(exprs)
    while stack:
        node = stack.pop()
        if not isinstance(node, Apply) or id(node) in seen:
            continue
        seen.add(id(node))
        stack += node.args
        if node.op in _DIVISIONS:
            arithmetic += _DIVISION_COST
        elif vector_math and has_polynomial(node):
            arithmetic += _POLYNOMIAL_COST
        elif node.is_call and node.op not in _INSTRUCTIONS:
            calls += 1
        else:
            branches += node.op in BRANCHES
            fused = node.op in ("add", "sub") and is_float(node.dtype)
            arithmetic += not (fused and any(getattr(a, "op", "") == "mul" for a in node.args))
    return Work(arithmetic, calls, branches)


def body_work(op: Op, vector_math: bool) -> Work:
    if cases := op.attrs.get(CASES):  # Unrolling leaves one case in each copy, and shares sums.
        cost = work_of(vector_math, *op.body).arithmetic - 2 * (cases - 1)
        return Work(max(cost / cases, 1))
    if op.reducer is None:
        return work_of(vector_math, *op.body)
    return work_of(vector_math, *op.reducer.combine(op.reducer.totals, op.body))


class Widening(NamedTuple):
    """The work on a factor that is stored as integers, which a tile does once for all its uses."""

    load: Load  # Its first read.
    counted: float  # What `body_work` counts for it.
    operations: float
    is_field: bool


def unpacking_work(stage: Stage, vector_math: bool) -> list[Widening]:
    op = stage.compute
    body = op.body[0]
    if not (op.reducer and isinstance(body, Apply) and body.op == "mul" and is_float(body.dtype)):
        return []
    is_tile = stage.tile_start is not None and not stage.reduces_in_lanes
    scaled, found = scaled_codes(body) if is_tile else None, []
    for factor in body.args:
        if integers := [load for load in loads(factor) if not is_float(load.dtype)]:
            inside = scaled.code if scaled and factor is not scaled.other else factor
            on_data = sum(isinstance(node, Apply) and bool(loads(node)) for node in walk(inside))
            is_field = any(map(field_of, walk(inside)))
            operations = max(on_data - _SAVED_ON_A_FIELD * is_field, _LEAST_WIDENING)
            counted = work_of(vector_math, factor).arithmetic
            found.append(Widening(integers[0], counted, operations, is_field))
    return found


def operands_of(state: StateObject, stage_id: int) -> list[Operand]:
    """The stage's loads, looking through inlined stages, in groups that differ by constants."""
    stage = state.stages[stage_id]
    firsts: dict[object, Operand] = {}
    offsets: dict[object, list[list[int]]] = defaultdict(list)
    for read_id, read in enumerate(stage.compute.reads):
        value = state.inline(read)
        work = work_of(state.vector_math, value)
        # Reads that may be packed stay apart, whether or not this schedule packs them.
        apart = read_id if stage.compute.reducer or stage.packs else None
        for load in loads(value):
            indices = [Affine.of(index) for index in load.indices]
            key = (apart, load.tensor, *(frozenset(index.terms) for index in indices))
            firsts.setdefault(key, Operand(load, read_id, 0, (), work))
            offsets[key].append([index.const for index in indices])
            work = Work()
    return [
        replace(operand, count=len(at), halo=tuple(max(c) - min(c) for c in zip(*at, strict=True)))
        for operand, at in zip(firsts.values(), offsets.values(), strict=True)
    ]
