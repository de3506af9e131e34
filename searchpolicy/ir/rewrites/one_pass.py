"""The rewrite that takes several reductions of the same data through it once, block by block."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from searchpolicy.ir.definition.affine import with_plain_indices
from searchpolicy.ir.definition.expr import (
    ZERO,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    cast,
    free_vars,
    index_op,
    is_op,
    loads,
    substitute,
)
from searchpolicy.ir.definition.graph import Definition, Op, Reducer, in_stage_order
from searchpolicy.support.errors import ScheduleError

from .folds import (
    WIDE_FLOATS,
    NewStages,
    applied,
    block_option,
    is_below,
    takes_every_term,
    windowed,
)


@dataclass(frozen=True)
class _Centred:
    """A sum of `value` less each of the `shifts`, or of the square of that."""

    value: Expr
    shifts: tuple[Expr, ...]
    is_square: bool
    term_type: str  # Before the term is widened, which is where it overflows.


def _wide(axes: tuple[Var, ...]) -> tuple[Var, ...]:
    return tuple(axis for axis in axes if axis.extent > 1 or axis.bound)


def _over_axes_of(model: Op, op: Op) -> Op | None:
    """`op` in terms of the axes of `model`, if they have the same lengths but for those of 1."""
    shapes = [
        [[(axis.extent, axis.bound) for axis in _wide(part)] for part in (o.axes, o.reduce_axes)]
        for o in (model, op)
    ]
    if shapes[0] != shapes[1]:
        return None
    names = dict(zip(_wide(op.all_axes), _wide(model.all_axes), strict=True))
    moved = op.substituted({axis: names.get(axis, ZERO) for axis in op.all_axes})
    axes, over = tuple(names.get(axis, axis) for axis in op.axes), _wide(model.reduce_axes)
    return replace(moved.with_expressions(with_plain_indices), axes=axes, reduce_axes=over)


def _as_centred(op: Op) -> _Centred | None:
    term, dtype = op.body[0], op.outputs[0].dtype
    if is_op(term, "cast") and (term.args[0].dtype, dtype) == WIDE_FLOATS:
        term = term.args[0]
    is_square, term_type = False, term.dtype
    if is_op(term, "mul", "tirx.pow"):
        is_square = term.args[1] == (term.args[0] if term.op == "mul" else Const(2, term.dtype))
        term = term.args[0] if is_square else term
    shifts: list[Expr] = []
    while is_op(term, "sub") and free_vars(term.args[1]).isdisjoint(op.reduce_axes):
        shifts.insert(0, cast(term.args[1], dtype))
        term = term.args[0]
    fits = shifts and op.reducer_kind == "add" and dtype in WIDE_FLOATS
    return _Centred(cast(term, dtype), tuple(shifts), is_square, term_type) if fits else None


def streamed_by(op: Op) -> set[Load]:
    """The reads that change from one term to the next."""
    return {read for read in op.reads if not free_vars(read).isdisjoint(op.reduce_axes)}


def sharing_a_pass(definition: Definition, last: Op) -> list[tuple[Op, _Centred | None]]:
    """The reductions up to `last` that read what it does, written out in terms of its axes.

    One that needs an earlier one's result must be a sum round it. Empty if `last` stays alone.
    """
    plain = [op for op in definition.ops if op.reducer_kind and takes_every_term(op)]
    if last not in plain[1:]:
        return []
    alike = {op: _over_axes_of(last, op.with_expressions(definition.written_out)) for op in plain}
    model, later = alike[last], set[Tensor]()
    assert model
    members: dict[Op, tuple[Op, _Centred | None]] = {}
    for op in definition.ops[: definition.ops.index(last) + 1]:
        if (term := alike.get(op)) and streamed_by(term) == streamed_by(model):
            if later.isdisjoint(term.input_tensors):
                members[op] = term, None
            elif centred := _as_centred(term):
                if later.isdisjoint(read.tensor for read in loads(centred.value)):
                    members[op] = term, centred
        if op in members or not later.isdisjoint(op.input_tensors):
            later.update(op.outputs)
    return [*members.values()] if last in members and len(members) > 1 else []


def cut_axis(op: Op, block: int) -> tuple[int, int]:
    """The reduction axis that blocks of at most so many terms cut, and their length along it."""
    for position, axis in reversed([*enumerate(op.reduce_axes)]):
        if block < 2 * axis.extent or not position:
            break
        block //= axis.extent
    return position, min(block, axis.extent)


class _Blocks:
    """The results of the whole blocks."""

    def __init__(self, model: Op, block: int, new: NewStages) -> None:
        position, length = cut_axis(model, block)
        self.axis, self._new = model.reduce_axes[position], new
        number, inside = Var("block", self.axis.extent // length), Var(self.axis.name, length)
        self.end = number.extent * length
        self.numbers = (*model.reduce_axes[:position], number)
        self._over = (inside, *model.reduce_axes[position + 1 :])
        self._place = {self.axis: index_op("add", index_op("mul", number, Const(length)), inside)}
        self.size = math.prod(axis.extent for axis in self._over)
        # The axis along which the data lie side by side stays the last.
        across = free_vars(*(index for read in streamed_by(model) for index in read.indices[-1:]))
        rows = _wide(model.axes)
        self.axes = (*rows, *self.numbers) if across.isdisjoint(rows) else (*self.numbers, *rows)
        self._known: dict[tuple[str | None, Expr], Expr] = {}

    def fold(self, reducer: Reducer, term: Expr) -> Expr:
        # Sums all start from 0, so equal ones are made once.
        key = (reducer.kind if reducer.kind == "add" else str(len(self._known)), term)
        if key not in self._known:
            name, moved = f"{reducer.kind}{len(self._known)}", substitute(term, self._place)
            self._known[key] = self._new.fold(name, self.axes, reducer, moved, self._over)
        return self._known[key]

    def moments(self, add: Reducer, value: Expr) -> list[Expr]:
        """A block's mean, the sum of what is left round it, and the sum of the squares of that."""
        if ("mean", value) not in self._known:
            mean = applied("div", self.fold(add, value), Const(self.size, value.dtype))
            self._known["mean", value] = self._new.value(f"mean{len(self._known)}", self.axes, mean)
        gap = applied("sub", value, mean := self._known["mean", value])
        return [mean, self.fold(add, gap), self.fold(add, applied("mul", gap, gap))]


def _moved_centre(centred: _Centred, moments: list[Expr], size: int) -> Expr:
    """A block's share of a centred sum. The distance between the centres is taken first."""
    step, gaps, squares = moments
    for shift in centred.shifts:
        step = applied("sub", step, shift)
    linear = applied("add", gaps, applied("mul", step, Const(size, step.dtype)))
    if not centred.is_square:
        return linear
    total = applied("add", squares, applied("mul", step, applied("add", gaps, linear)))
    return applied("max", total, Const(0, step.dtype))


def one_pass(definition: Definition, op: Op, options: tuple[int, ...]) -> Definition:
    """Reduce each block in all the ways while it is in cache, and then combine the blocks.

    for k: S += X[k]                    ->    for b
    for k: V += (X[k] - S / n)²                 for k: s[b] += X[b, k]
                                                for k: d[b] += gap; q[b] += gap²    round its mean
                                              for b: S += s[b]
                                              for b: V += q[b] + 2 e d[b] + size e²

    `e` is the block's mean less the whole's, so no large squares cancel. The terms that fill no
    block are added as they were, and so are all those of a centred sum that may overflow.
    """
    if not (members := sharing_a_pass(definition, op)):
        raise ScheduleError(f"{op.name} shares its data with no earlier reduction.")
    new, parts = NewStages(op.name), list[list[Expr]]()
    blocks = _Blocks(members[-1][0], block_option("one_pass", options, op.reduction_size), new)
    for member, centred in members:
        reducer = member.reducer
        assert reducer
        value = centred.value if centred else member.body[0]
        parts.append(blocks.moments(reducer, value) if centred else [blocks.fold(reducer, value)])
    distinct = [*dict.fromkeys(value for part in parts for value in part)]
    gathered: dict[Expr, Expr] = dict(zip(distinct, new.gather(blocks.axes, distinct), strict=True))

    axis, end, left = blocks.axis, Const(blocks.end), blocks.axis.extent - blocks.end
    for n, ((member, centred), part) in enumerate(zip(members, parts, strict=True)):
        assert member.reducer
        shares = [gathered[value] for value in part]
        share = _moved_centre(centred, shares, blocks.size) if centred else shares[0]
        if not (centred or left):
            new.add(replace(member, body=(share,), reduce_axes=blocks.numbers))
            continue
        total = new.fold(f"blocks{n}", member.axes, member.reducer, share, blocks.numbers)
        if centred:
            is_finite = is_below(total, float(np.finfo(centred.term_type).max))
            start = applied("select", is_finite, end, ZERO)
            rest = windowed(member, axis, start, applied("sub", Const(axis.extent), start), left)
            init = applied("select", is_finite, total, Const(0, total.dtype))
        else:
            step, init = Var(axis.name, left), total
            over = tuple(step if other is axis else other for other in member.reduce_axes)
            rest = replace(member.substituted({axis: index_op("add", step, end)}), reduce_axes=over)
        new.add(replace(rest, init=(init,)))
    replaced = {member.outputs for member, _ in members}
    kept = [other for other in definition.ops if other.outputs not in replaced]
    unread = [Op.input(tensor) for tensor in definition.inputs if tensor not in definition.producer]
    return in_stage_order([*unread, *kept, *new.ops], definition.arguments)
