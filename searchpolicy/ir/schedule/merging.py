"""The step that turns the last two axes of every stage into one."""

from __future__ import annotations

from dataclasses import replace

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    ZERO,
    Expr,
    Load,
    Tensor,
    Var,
    View,
    free_vars,
    substitute,
)
from searchpolicy.ir.definition.graph import Definition, Op
from searchpolicy.support.errors import ScheduleError

from .loops import Stage
from .state_object import StateObject
from .steps import MergeAxes, Rewrite


def _spans_both(op: Op, read: Load) -> bool:
    """Whether the read's last two indices are the op's last two axes, with their extents."""
    units = {axis: ZERO for axis in op.reduce_axes if axis.extent == 1}
    indices = [Affine.of(substitute(index, units)) for index in read.indices[-2:]]
    whole = read.tensor.shape[-2:] == op.outputs[0].shape[-2:]
    elsewhere = free_vars(*read.indices[:-2]).intersection(op.axes[-2:])
    return whole and indices == list(map(Affine.of, op.axes[-2:])) and not elsewhere


def merged_tensors(state: StateObject) -> set[Tensor]:
    """The tensors whose last two dimensions would merge. None do, if anything tells them apart."""
    ops = [stage.compute for stage in state.stages if not stage.compute.is_placeholder]
    is_first = all(isinstance(step, MergeAxes | Rewrite) for step in state.transform_steps)
    has_opaque = any(stage.compute.opaque or stage.compute.live for stage in state.stages)
    is_sized = any(axis.bound for stage in state.stages for axis in stage.axes)
    if not is_first or has_opaque or is_sized or any(len(op.axes) < 2 for op in ops):
        return set()
    merged = {tensor for op in ops for tensor in op.outputs}
    kept = set()
    for op in ops:
        spanning = {read: ZERO for read in op.reads if _spans_both(op, read)}
        if free_vars(*op.with_reads(spanning).expressions).intersection(op.axes[-2:]):
            return set()
        merged |= {read.tensor for read in spanning}
        kept |= {read.tensor for read in op.reads if read not in spanning}
    return set() if merged & kept else merged


def _merged_op(op: Op, views: dict[Tensor, Tensor]) -> Op:
    outputs = tuple(views.get(tensor, tensor) for tensor in op.outputs)
    if op.is_placeholder:
        return replace(op, outputs=outputs)
    axis = Var(op.axes[-2].name + op.axes[-1].name, outputs[0].shape[-1])
    swaps: dict[Load, Expr] = {
        read: Load(views[read.tensor], (*read.indices[:-2], axis))
        for read in op.reads
        if read.tensor in views
    }
    return replace(op.with_reads(swaps), outputs=outputs, axes=(*op.axes[:-2], axis))


def merge_axes(state: StateObject, step: MergeAxes) -> StateObject:
    tensors, definition = merged_tensors(state), state.definition
    if not tensors or not definition:
        raise ScheduleError(
            "Axes can be merged only before any other step, and only if every stage treats its "
            "last two as one."
        )
    views: dict[Tensor, Tensor] = {}
    for t in tensors:
        shape, base = (*t.shape[:-2], t.shape[-2] * t.shape[-1]), getattr(t, "base", None) or t
        argument = base if t in definition.arguments else None
        views[t] = View(t.name, shape, t.dtype, t.scope, argument)
    stages = tuple(Stage.fresh(s.uid, _merged_op(s.compute, views), s.source) for s in state.stages)
    arguments = tuple(views.get(tensor, tensor) for tensor in definition.arguments)
    ops, original = tuple(stage.compute for stage in stages), definition.original or definition
    merged = Definition(ops, arguments, original)
    return StateObject((*state.transform_steps, step), stages, merged)
