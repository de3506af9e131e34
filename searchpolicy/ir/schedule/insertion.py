"""The steps that insert a stage: cache_read, cache_write and rfactor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    ONE,
    Apply,
    Const,
    Expr,
    Hole,
    Load,
    Var,
    all_of,
    compare,
    index_op,
    rewrite,
    tensor_over,
)
from searchpolicy.ir.definition.graph import Op
from searchpolicy.support.errors import ScheduleError

from . import steps
from .loops import Kind, SplitOf, Stage, constant, product
from .state_object import StateObject


def require_no_attachments(state: StateObject, stage_id: int, verb: str) -> None:
    stage = state.stages[stage_id]
    places = [*state.attached, *state.packed]
    if stage.packs or any(place and place[0] == stage_id for place in places):
        raise ScheduleError(f"Cannot {verb} {stage.name} while something is attached to it.")


def _numbered_axes(op: Op) -> tuple[Var, ...]:
    sizes = zip_longest(op.outputs[0].shape, op.outputs[0].bounds)
    originals = op.axes or tuple(Var("", size, bound=bound) for size, bound in sizes)
    return tuple(replace(axis, name=f"ax{n}") for n, axis in enumerate(originals))


def cache_read(state: StateObject, stage: Stage, step: steps.CacheRead) -> tuple[Stage, ...]:
    if len(stage.compute.outputs) > 1:
        raise ScheduleError(f"{stage.name} has several outputs, so it cannot be cached.")
    (tensor,) = stage.compute.outputs
    stem = stage.name
    taken = {other.name for other in state.stages}
    while f"{stem}.{step.scope_name}" in taken:
        stem += ".d"
    copy = replace(tensor, name=f"{stem}.{step.scope_name}", scope=step.scope_name)
    axes = _numbered_axes(stage.compute)
    stages = list(state.stages)
    for reader_id in dict.fromkeys(step.reader_stage_ids):
        reader = stages[reader_id] if 0 <= reader_id < len(stages) else None
        if reader is None or tensor not in reader.compute.uses:
            raise ScheduleError(f"Stage {reader_id} does not read {stage.name}.")
        stages[reader_id] = replace(reader, compute=reader.compute.with_inputs({tensor: copy}))
    cache = Op(copy.name, (copy,), axes, body=(Load(tensor, axes),))
    stages.insert(step.stage_id + 1, Stage.fresh(len(stages), cache))
    return tuple(stages)


def _in_place_of(state: StateObject, stage_id: int, new: Op, kept: Op) -> tuple[Stage, ...]:
    """The stages with `new` at `stage_id`, and then the old stage as `kept`, with fresh loops."""
    old = state.stages[stage_id]
    second = replace(
        Stage.fresh(old.uid, kept, old.source),
        compute_at=old.compute_at,
        location=old.location,
        attached_by=old.attached_by,
    )
    first = Stage.fresh(len(state.stages), new)
    return (*state.stages[:stage_id], first, second, *state.stages[stage_id + 1 :])


def cache_write(state: StateObject, stage: Stage, step: steps.CacheWrite) -> tuple[Stage, ...]:
    require_no_attachments(state, step.stage_id, "add a cache to")
    op, scope = stage.compute, step.scope_name
    axes = tuple(replace(axis, name=f"{axis.name}.c") for axis in op.axes)
    outputs = tuple(replace(t, name=f"{t.name}.{scope}", scope=scope) for t in op.outputs)
    moved = op.substituted(dict(zip(op.axes, axes, strict=True)))
    cache = replace(moved, name=f"{op.name}.{scope}", outputs=outputs, axes=axes, mirror=None)
    body = tuple(Load(tensor, op.axes) for tensor in outputs)
    copy = Op(op.name, op.outputs, op.axes, body=body, attrs=op.attrs, tag=op.tag, mirror=op.mirror)
    return _in_place_of(state, step.stage_id, cache, copy)


def _axis_of_size(name: str, size: Expr) -> Var:
    """An axis whose size may have holes. Like Ansor, a sketch shows each hole as 1."""

    def fold(node: Expr) -> Expr:
        if isinstance(node, Apply):
            return index_op(node.op, *node.args)
        return ONE if isinstance(node, Hole) else node

    extent = constant(rewrite(size, fold)) or 1
    return Var(name, extent, size=None if isinstance(size, Const) else size)


def _bounds_of_terms(stage: Stage, extents: Mapping[int, Expr]) -> dict[int, Expr]:
    """The bound of each reduction loop that grows with a size."""
    found = {}
    for it in (it for it in stage.iters if it.iter_kind == Kind.REDUCTION and stage.grows(it.uid)):
        axis, *fused = stage.axes_of(it.uid)
        parts = [o.uid for o in stage.iters if axis in stage.axes_of(o.uid)]
        step = constant(product([extents[uid] for uid in parts[1:]]))
        cuts = [r for r in stage.relations if r.parts and axis in stage.axes_of(r.parts[0])]
        is_one_cut = len(cuts) < 2 and all(
            isinstance(r, SplitOf) and r.inner_to_outer for r in cuts
        )
        if fused or not (step and is_one_cut and parts[0] == it.uid and axis.bound):
            raise ScheduleError(
                f"{stage.name} cannot be factored: its reduction's length varies, and is not "
                "split just once by fixed lengths."
            )
        found[it.uid] = (Affine.of(axis.bound) + (step - 1)).divide(step)[0].expr()
    return found


def rfactor(state: StateObject, stage: Stage, step: steps.Rfactor) -> tuple[Stage, ...]:
    require_no_attachments(state, step.stage_id, "factor")
    op, factored = stage.compute, stage.iterator(step.iter_id)
    if factored.iter_kind != Kind.REDUCTION or Kind.MIXED in stage.kinds.values():
        raise ScheduleError(f"{factored.name} of {stage.name} is not a pure reduction loop.")
    if op.reducer is None or op.keeps_order:
        raise ScheduleError(f"The reducer of {stage.name} needs its terms in their given order.")
    if op.live:
        raise ScheduleError(f"{stage.name} cannot be factored: it skips dead tiles.")
    if op.lengths:
        raise ScheduleError(f"{stage.name} cannot be factored: its reduction's length varies.")
    if not 0 <= step.factor_iter_id <= len(op.axes):
        raise ScheduleError(f"factor_iter_id must be from 0 to {len(op.axes)}.")

    # Loops that were never split or fused come first, as in Ansor.
    leaves = sorted(stage.iters, key=lambda it: it.uid >= len(stage.axes))
    extents = stage.extents([axis.size or Const(axis.extent) for axis in stage.axes])
    variables = {it.uid: _axis_of_size(it.var_name, extents[it.uid]) for it in leaves}
    for uid, bound in _bounds_of_terms(stage, extents).items():
        variables[uid] = replace(variables[uid], bound=bound)
    conditions: list[Expr] = []

    def limit(uid: int, value: Expr) -> Expr:
        if len(op.axes) <= uid < len(stage.axes) and (bound := stage.axes[uid].bound):
            conditions.append(compare("lt", value, bound))
        elif stage.kinds[uid] == Kind.REDUCTION and _may_overrun(stage, uid, extents):
            conditions.append(compare("lt", value, extents[uid]))
        return value

    values = stage.axis_values(extents, variables, limit)[len(op.axes) :]
    factor = variables[factored.uid]
    remaining = tuple(
        variables[it.uid] for it in leaves if it.iter_kind == Kind.REDUCTION and it is not factored
    )
    at = step.factor_iter_id
    axes = (*op.axes[:at], factor, *op.axes[at:])
    partial = tensor_over(f"{op.name}.rf", axes, op.outputs[0].dtype)
    moved = op.substituted(dict(zip(op.reduce_axes, values, strict=True)))
    if moved.where:
        conditions.append(moved.where)
    where = all_of(conditions) if conditions else None
    first = Op(partial.name, (partial,), axes, remaining, moved.body, op.reducer, where)

    last_axes, over = _numbered_axes(op), replace(factor, name=f"{factor.name}.v")
    body = (Load(partial, (*last_axes[:at], over, *last_axes[at:])),)
    init = op.substituted(dict(zip(op.axes, last_axes, strict=True))).init
    second = Op(f"{op.name}.repl", op.outputs, last_axes, (over,), body, op.reducer, init=init)
    return _in_place_of(state, step.stage_id, first, second)


def _may_overrun(stage: Stage, parent: int, extents: Mapping[int, Expr]) -> bool:
    """Whether the parts of a split cover more than it. The search fills holes with divisors."""
    split = next(r for r in stage.relations if isinstance(r, SplitOf) and r.parent == parent)
    covered = constant(product([extents[part] for part in split.parts]))
    return covered is not None and covered != constant(extents[parent])
