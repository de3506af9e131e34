"""Lower `dot_product`: a few narrow products for each lane of a tile, in one instruction."""

from __future__ import annotations

from collections.abc import Sequence

from searchpolicy.codegen.lowering.guards import guarded_nest, specialised
from searchpolicy.codegen.lowering.statements import (
    NOTHING,
    Dot,
    For,
    Scope,
    Statement,
    Store,
    loop_nest,
    with_parts,
)
from searchpolicy.codegen.lowering.storage import temporary
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    ZERO,
    Apply,
    Expr,
    Load,
    Tensor,
    Var,
    cast,
    free_vars,
    substitute,
)
from searchpolicy.ir.schedule.bounds import StageBounds
from searchpolicy.ir.schedule.intrinsics import (
    BFLOAT16_DOTS,
    DOT_TERMS,
    flips_terms,
    has_small_lanes,
)
from searchpolicy.ir.schedule.loops import TENSORIZE, UNROLL, VECTORIZE, Kind, Stage
from searchpolicy.ir.schedule.packs import fills_lanes
from searchpolicy.support.errors import ScheduleError

from .dot_packs import may_end_inside_a_word, top_bit
from .mending import mended

_LANES = dict.fromkeys(DOT_TERMS, (4, 8, 16)) | {"sdot": (4,), "bfdot": (4,)}


def axes_in_dots(stage: Stage, bounds: StageBounds) -> dict[Var, Expr]:
    """The axes as a dot product reads them. A clamp on a term would split the load of its word."""
    if may_end_inside_a_word(stage):
        return bounds.clamped
    return bounds.clamped | {axis: bounds.values[axis] for axis in stage.compute.reduce_axes}


class DotProducts:
    """Writes a tile's updates: one factor is a packed vector, and the other gives the terms.

    Where the instruction wants those terms with the other sign, their top bit is flipped, which
    shifts each by 128. The vector's products with that shift are summed too, and taken off: once
    after each packing, or, if the pack is made ahead, alongside the tile.
    """

    def __init__(self, stage: Stage, bounds: StageBounds, product: Expr) -> None:
        self._name, self._instruction = stage.name, stage.dot_instruction
        self._lane, self._term = _innermost_pieces(stage, bounds)
        assert isinstance(product, Apply)
        factors = [f.args[0] if isinstance(f, Apply) else f for f in product.args]
        self._scalar, vector = sorted(factors, key=lambda f: self._lane in free_vars(f))
        packed = isinstance(vector, Load) and vector.indices[-2:] == (self._lane, self._term)
        if not isinstance(vector, Load) or not packed or self._lane in free_vars(self._scalar):
            raise ScheduleError(
                f"In the dot product of {stage.name}, one packed factor must fill the lanes."
            )
        axes = {axis for axis, value in bounds.values.items() if self._lane in free_vars(value)}
        if self._instruction == "vpmaddubsw" and not has_small_lanes(stage.compute, axes):
            raise ScheduleError(f"In {stage.name}, vpmaddubsw could saturate. Use vpmaddwd.")
        if self._instruction in BFLOAT16_DOTS and may_end_inside_a_word(stage):
            raise ScheduleError(f"For {self._instruction}, {stage.name} must sum whole pairs.")
        self.vector = vector
        stored = next(read.dtype for read in stage.compute.reads if not fills_lanes(stage, read))
        self._flips = flips_terms(self._instruction, vector.dtype, stored)
        self._top_bit = top_bit("int8" if stored == "uint8" else "uint8")
        self._alongside = bool(stage.ahead)

        in_tile = {
            p: o.iterator.annotation for o in bounds.loops[stage.tile_start :] for p in o.pieces
        }
        used = free_vars(*vector.indices[:-1])
        pieces = [piece for loop in bounds.chain for piece in loop.pieces if piece in used]
        self._loops = {p: For((p,), NOTHING, in_tile.get(p, 0)) for p in pieces}
        kept = [p for p in pieces if not (p in in_tile and p in bounds.reducing)]
        self._kept = [p for p in kept if p in in_tile or not self._alongside]
        shift = temporary(f"{stage.name}.shift", tuple(p.extent for p in self._kept), "int32")
        self._shift = Load(shift, tuple(self._kept))

    def _dots(
        self, target: Load, loops: Sequence[For], terms: Expr, slacks: Sequence[Affine] = ()
    ) -> Statement:
        word = Tensor(f"{self._name}.terms", (self._term.extent,), terms.dtype, "local")
        fill = Store(word.name, (Load(word, (self._term,)),), (terms,))
        first, vector = (
            substitute(e, {self._lane: ZERO, self._term: ZERO}) for e in (target, self.vector)
        )
        assert isinstance(first, Load) and isinstance(vector, Load)
        dot = Dot(self._instruction, self._lane.extent, first, vector, word)
        steps = (specialised(For((self._term,), fill, VECTORIZE)), dot)
        return guarded_nest(loops[:-1], slacks, Scope(steps, (word,)))

    def _cleared_shift(self, slacks: Sequence[Affine] = ()) -> Statement:
        clear = Store(f"{self._name}_shift_init", (self._shift,), (ZERO,))
        return guarded_nest([self._loops[piece] for piece in self._kept], slacks, clear)

    def after_packing(self, filled: Sequence[Affine]) -> Scope:
        """The sums of the shift, if they follow the pack. Their buffer lives as long as it."""
        if not self._flips or self._alongside:
            return NOTHING
        sums = self._dots(self._shift, list(self._loops.values()), self._top_bit, filled)
        return Scope((self._cleared_shift(filled), sums), (self._shift.tensor,))

    def update(self, tile: Load, loops: Sequence[For]) -> Statement:
        steps = [self._dots(tile, loops, self._scalar)]
        if self._flips and self._alongside:
            steps.append(
                self._dots(self._shift, [self._loops[p] for p in self._kept], self._top_bit)
            )
        return Scope(tuple(steps))

    def _spelt_out(self, statement: Statement) -> Statement:
        """`statement`, with multiply-adds of floats in place of its dot products."""
        if not isinstance(statement, Dot):
            return with_parts(statement, self._spelt_out)
        first, lane, term = statement.target, self._lane, self._term
        target = Load(first.tensor, (*first.indices[:-1], lane))
        vector = Load(statement.vector.tensor, (*statement.vector.indices[:-2], lane, term))
        factors = (cast(each, first.dtype) for each in (vector, Load(statement.terms, (term,))))
        total = Apply("add", (target, Apply("mul", (*factors,), first.dtype)), first.dtype)
        return loop_nest((lane, term), Store(self._name, (target,), (total,)))

    def around(self, updates: Statement, tile: Load, loops: Sequence[For]) -> Statement:
        """`updates`, followed by taking the shift off the tile."""
        if self._instruction in BFLOAT16_DOTS:  # To these, a subnormal times an infinity is NaN.
            return Scope((updates, mended(tile, loops, self._spelt_out(updates))))
        if not self._flips:
            return updates
        fix = Store(f"{self._name}_unshift", (tile,), (Apply("sub", (tile, self._shift)),))
        steps = (updates, guarded_nest(loops, [], fix))
        if self._alongside:
            return Scope((self._cleared_shift(), *steps), (self._shift.tensor,))
        return Scope(steps)


def _innermost_pieces(stage: Stage, bounds: StageBounds) -> tuple[Var, Var]:
    """The lanes and the terms, if the stage's loops end as a dot product needs."""
    start = len(bounds.loops) if stage.tile_start is None else stage.tile_start
    shape = [
        (o.iterator.iter_kind, o.iterator.annotation) for o in bounds.loops[start:] if o.pieces
    ]
    rolled = shape.count((Kind.REDUCTION, 0))
    wanted = [(Kind.REDUCTION, 0)] * rolled + [(Kind.SPATIAL, UNROLL)] * (len(shape) - rolled - 2)
    ends = [(Kind.SPATIAL, VECTORIZE), (Kind.REDUCTION, TENSORIZE)]
    pieces = [piece for loop in bounds.loops[-2:] for piece in loop.pieces]
    lanes, terms = _LANES[stage.dot_instruction], DOT_TERMS[stage.dot_instruction]
    if shape != wanted + ends or [p.extent for p in pieces] not in [[n, terms] for n in lanes]:
        raise ScheduleError(
            f"For a dot product, {stage.name} must accumulate over plain reduction loops, unrolled "
            f"loops, a vector of {' or '.join(map(str, lanes))} lanes, and {terms} terms."
        )
    return pieces[0], pieces[1]
