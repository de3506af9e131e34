"""Attention in blocks of queries and of keys, which never needs a whole row of scores.

Each block of keys has its own maximum, sum and product with the values. Those are then moved to
the maximum of all, and the division comes last. Blocks that a mask hides are dead.

    peak[b, i] = max(score[b, k, i])                  top[i] = max(peak[b, i])
    power[b, k, i] = exp(score - peak[b, i])          weight[b, i] = exp(peak[b, i] - top[i])
    total[b, i] += power[b, k, i]                     totals[i] += weight[b, i] * total[b, i]
    mixed[b, c, i] += power[b, k, i] * V[b, k, c]     sums[i, c] += weight[b, i] * mixed[b, c, i]

The queries of a block are the last axis, so no reduction crosses it and the keys stay as they lie.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum, StrEnum

import numpy as np

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    Apply,
    Const,
    Expr,
    Load,
    Var,
    cast,
    compare,
    free_vars,
    index_op,
    is_op,
    loads,
    rewrite,
    rewrite_loads,
    substitute,
)
from searchpolicy.ir.definition.graph import Definition, Live, Op
from searchpolicy.support.errors import ScheduleError

from .attention import Attention, find_attention
from .folds import NewStages, applied, folding
from .masks import (
    FINITE,
    all_hold,
    last_of,
    reading_inside,
    unless,
    unsafety,
    without_unread,
)

_MOST_QUERIES, _MOST_KEYS = 1024, 2**20


class Role(StrEnum):
    """The tags of the new stages. Those from PARTS to SUMS exist only with blocks of keys."""

    BIAS, DOTS, SCORES = "attention.bias", "attention.dots", "attention.scores"
    PEAK, POWER, TOTAL = "attention.peak", "attention.power", "attention.total"
    MIXED, PARTS, TOP = "attention.mixed", "attention.parts", "attention.top"
    WEIGHT, TOTALS, SUMS = "attention.weight", "attention.totals", "attention.sums"
    RESULT = "attention.result"


class Skipping(IntEnum):
    """Whether dead keys are skipped, and which operands are first tested to make that safe."""

    NONE, AFTER_VALUES, AFTER_ALL = range(3)

    @staticmethod
    def needed_by(found: Attention) -> Skipping:
        if not found.dead_keys:
            return Skipping.NONE
        return Skipping.AFTER_VALUES if found.dead_keys.limit == math.inf else Skipping.AFTER_ALL


def _blocks(name: str, axis: Var, length: int) -> Var:
    bound = (last_of(axis) + length).divide(length)[0].expr() if axis.bound else None
    return Var(name, -(-axis.extent // length), bound=bound)


def _for_any(slack: Affine, axis: Var) -> Affine:
    """The slack's greatest value along an axis of a fixed length."""
    return slack.at(axis, axis.extent - 1 if slack.factor(axis) > 0 else 0)


def _select(test: Expr, then: Expr, otherwise: Expr, op: str = "select") -> Expr:
    return Apply(op, (test, then, otherwise), then.dtype)


class _Builder:
    """Writes the new stages of one attention."""

    def __init__(self, found: Attention, queries: int, keys: int, skipping: Skipping) -> None:
        self._found, self.stages = found, NewStages(found.result.name)
        self._dtype = found.mixed.dtype
        self._block, self._lane = _blocks("queries", found.query, queries), Var("query", queries)
        self._parts = [_blocks("keys", found.key, keys)] if keys else []
        self._key = Var("key", keys) if keys else found.key
        self._rows = [*found.batch, self._block]
        self._outer = [*self._rows, *self._parts]
        self._places = {found.query: Affine.of(self._block) * queries + Affine.of(self._lane)}
        self._slacks: list[Affine] = []
        for part in self._parts:
            self._places[found.key] = Affine.of(part) * keys + Affine.of(self._key)
            if found.key.bound or found.key.extent % keys:
                self._slacks.append(last_of(found.key) - self._places[found.key])
        self._slacks += self._unhidden(skipping)
        # Unless the original adds the same terms, they are scaled so that no sum can overflow.
        is_same = not (keys or found.share)
        self._scale = 1.0 if is_same else 2.0 ** (found.key.extent - 1).bit_length()

    def _at_places(self, expr: Expr) -> Expr:
        """`expr` in the new axes. Past the last query or key, it reads that one again."""
        held = {}
        for axis, place in self._places.items():
            fits = not axis.bound and (last_of(axis) - place).never_negative()
            held[axis] = (
                place.expr() if fits else index_op("min", place.expr(), last_of(axis).expr())
            )
        inside = rewrite_loads(expr, lambda read: substitute(read, held))
        return substitute(inside, {axis: place.expr() for axis, place in self._places.items()})

    def _unhidden(self, skipping: Skipping) -> list[Affine]:
        """The slacks of the keys that some query of a block sees.

        The stages follow from the option alone, so that one schedule serves all of a size's range.
        """
        found, dead = self._found, self._found.dead_keys
        if not skipping:
            return []
        limits = [(found.values, FINITE)]
        if skipping == Skipping.AFTER_ALL:
            limit = min(dead.limit if dead else FINITE, FINITE)
            limits += [(found.queries, limit), (found.keys, limit)]
        axes = [*found.batch, found.query, found.key, found.depth, found.channel]
        tests = [all_hold(dead.sizes)] if dead and dead.sizes else []
        operands = [(reading_inside(operand), limit) for operand, limit in limits]
        unsafe = unsafety(self.stages, axes, found.batch, operands, tests)
        if not dead or skipping < Skipping.needed_by(found):
            return []
        moved = (Affine.of(self._at_places(slack.expr())) for slack in dead.slacks)
        return [unless(_for_any(slack, self._lane), unsafe) for slack in moved]

    def _stage(
        self,
        role: Role,
        axes: Sequence[Var],
        body: Expr,
        slacks: Sequence[Affine],
        over: Var | None = None,
    ) -> Load:
        """An elementwise stage, or a sum or a maximum. `slacks` bound its terms, if it has any."""
        name = f"{self._found.result.name}.{role.name.lower()}"
        name += f"{len(self.stages.ops)}" if role == Role.BIAS else ""
        reducer = folding("add", self._dtype) if over else None
        if role in (Role.PEAK, Role.TOP):  # From the lowest number, so that no NaN comes of -inf.
            lowest = Const(float(np.finfo(self._dtype).min), self._dtype)
            reducer = replace(folding("max", self._dtype), identity=(lowest,))
        op = Op.compute(name, axes, body, [over] if over else [], reducer, role)
        is_strict = over is not None and role != Role.DOTS
        live = tuple(Live(slack.expr(), is_strict) for slack in slacks)
        return self.stages.add(replace(op, live=live))[0]

    def _with_biases(self, expr: Expr, dots: Load) -> Expr:
        """`expr`, with each largest part that reads other data along the queries as a stage."""
        reads = loads(expr)
        if all(read is dots or self._lane not in free_vars(read) for read in reads):
            return expr
        if dots in reads:
            assert isinstance(expr, Apply)
            return replace(expr, args=tuple(self._with_biases(arg, dots) for arg in expr.args))
        axes = [a for a in (*self._outer, self._key, self._lane) if a in free_vars(expr)]
        slacks = [s for s in self._slacks if free_vars(dots) & s.variables() <= {*axes}]
        if expr.dtype != "bool":
            return self._stage(Role.BIAS, axes, expr, slacks)
        flag = self._stage(Role.BIAS, axes, cast(expr, self._dtype), slacks)
        return compare("gt", flag, Const(0, self._dtype))

    def _scores(self) -> Load:
        found, axes = self._found, [*self._outer, self._key, self._lane]
        term = self._at_places(applied("mul", found.keys, found.queries))
        dots = self._stage(Role.DOTS, axes, term, self._slacks, found.depth)

        def rule(node: Expr) -> Expr:
            if isinstance(node, Load) and node.tensor is found.dots.tensor:
                return dots
            return replace(node, op="select") if is_op(node, "if_then_else") else node

        score = rewrite(self._at_places(reading_inside(found.score)), rule)
        return self._stage(Role.SCORES, axes, self._with_biases(score, dots), self._slacks)

    def _sums(self) -> tuple[Load, Load]:
        """For each query, the sum of its powers, and that of their products with the values."""
        found, outer, key, lane = self._found, self._outer, self._key, self._lane
        scores, slacks = self._scores(), self._slacks
        peak = self._stage(Role.PEAK, [*outer, lane], scores, slacks, key)
        power = applied("tirx.exp", applied("sub", scores, peak))
        if self._scale != 1:
            power = applied("mul", power, Const(1 / self._scale, self._dtype))
        power = self._stage(Role.POWER, [*outer, key, lane], power, slacks)
        total = self._stage(Role.TOTAL, [*outer, lane], power, slacks, key)
        term = applied("mul", power, self._at_places(reading_inside(found.values)))
        slacks = [*slacks, *(Affine.of(self._at_places(s.expr())) for s in found.value_mask)]
        inner = [found.channel, lane] if self._parts else [lane, found.channel]
        mixed = self._stage(Role.MIXED, [*outer, *inner], term, slacks, key)
        return self._joined(peak, total, mixed) if self._parts else (total, mixed)

    def _joined(self, peak: Load, total: Load, mixed: Load) -> tuple[Load, Load]:
        """The sums over all blocks of keys. One stage collects a block's, to give them one loop."""
        (part,), rows, lane, channel = self._parts, self._rows, self._lane, self._found.channel
        slacks = [_for_any(slack, self._key) for slack in self._slacks]
        bound = (last_of(channel) + 3).expr() if channel.bound else None
        place = Var("place", channel.extent + 2, bound=bound)
        ends = _select(compare("lt", place, Const(1)), peak, total, "if_then_else")
        shifted = substitute(mixed, {channel: (Affine.of(place) - 2).expr()})
        body = _select(compare("lt", place, Const(2)), ends, shifted, "if_then_else")
        parts = self._stage(Role.PARTS, [*self._outer, place, lane], body, slacks)
        places = (Const(0), Const(1), (Affine.of(channel) + 2).expr())
        peaks, totals, mixeds = (substitute(parts, {place: at}) for at in places)
        top = self._stage(Role.TOP, [*rows, lane], peaks, slacks, part)
        weight = applied("tirx.exp", applied("sub", peaks, top))
        weight = self._stage(Role.WEIGHT, [*self._outer, lane], weight, slacks)
        return (
            self._stage(Role.TOTALS, [*rows, lane], applied("mul", weight, totals), slacks, part),
            self._stage(
                Role.SUMS, [*rows, lane, channel], applied("mul", weight, mixeds), slacks, part
            ),
        )

    def add_stages(self) -> None:
        found, count = self._found, Const(self._lane.extent)
        block, lane = (
            index_op(op, cast(found.query, count.dtype), count) for op in ("floordiv", "floormod")
        )
        total, mixed = (substitute(s, {self._block: block, self._lane: lane}) for s in self._sums())
        factor: Expr = Const(self._scale, self._dtype)
        if found.empty_is_nan:
            is_empty = compare("eq", total, Const(0, self._dtype))
            factor = _select(is_empty, Const(math.nan, self._dtype), factor)
        whole = applied("mul", total, factor)
        if found.share:
            factor = applied("mul", factor, rewrite_loads(found.share, lambda _: whole))
        sums = {found.total: whole, found.mixed: applied("mul", mixed, factor)}
        body = rewrite_loads(found.finish, lambda read: sums.get(read.tensor, read))
        result = Op(found.result.name, found.result.outputs, found.result.axes, body=(body,))
        self.stages.add(replace(result, tag=Role.RESULT))


def online_softmax(definition: Definition, op: Op, options: tuple[int, ...]) -> Definition:
    """`op` is the product with the values. With 0 for the keys of a block, it has them all."""
    limits = ((1, _MOST_QUERIES), (0, _MOST_KEYS), (0, max(Skipping)))
    if len(options) != len(limits) or not all(
        low <= n <= high for n, (low, high) in zip(options, limits, strict=True)
    ):
        raise ScheduleError(
            "The rewrite 'online_softmax' takes three options: the queries of a block, from 1 to "
            f"{_MOST_QUERIES}; its keys, from 0 to {_MOST_KEYS}; and what it skips, from 0 to 2."
        )
    if not (found := find_attention(definition, op)):
        raise ScheduleError(f"{op.name} is not the product of an attention's weights and values.")
    builder = _Builder(found, options[0], options[1], Skipping(options[2]))
    builder.add_stages()
    return without_unread(builder.stages.in_place_of(found.result, definition))
