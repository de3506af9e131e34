"""Versions of a register tile for the remainders of axes whose lengths are fixed.

for j.0 (8):                          for j.0 (8):
  unroll j.1 (2):              ->       if j.0 < 7: unroll j.1 (2): vectorize j.2 (8)
    vectorize j.2 (8): if j < 118       else: vectorize j.2 (8): if j.2 < 6
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import gcd

from searchpolicy.codegen.lowering.guards import holds
from searchpolicy.codegen.lowering.statements import If, Statement
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import Var, is_sized
from searchpolicy.ir.schedule.bounds import StageBounds
from searchpolicy.ir.schedule.loops import VECTORIZE, Stage

from .edges import Cut, cut_of

# A smaller tile is worth compiling if it saves this share of the axis.
LEAST_SAVING = 0.02


@dataclass(frozen=True)
class Remainder:
    """A tile that overhangs has one of `lefts` elements left of its axis.

    There are none if the axis is a whole number of tiles, and only the loops outside overhang.
    """

    cut: Cut
    lefts: range


def remainders_of(stage: Stage, bounds: StageBounds, has_free_masks: bool) -> list[Remainder]:
    """The axes whose tests leave the whole tiles. That of the lanes comes before those of rows."""
    if stage.tile_start is None:
        return []
    marks = {p: o.iterator.annotation for o in bounds.loops[stage.tile_start :] for p in o.pieces}
    exact, in_lanes, in_rows = list[Remainder](), list[Remainder](), list[Remainder]()
    for slack in (g.slack for g in bounds.guards if g.spatial and not is_sized(g.slack.expr())):
        cut = cut_of(slack, marks, cuts_rows=True)
        if cut is None or not _counts_tiles(cut.left):
            continue
        unit = gcd(*(factor for _, factor in cut.left.terms))
        lefts = range((cut.left.const - 1) % unit + 1, cut.width, unit)
        if not lefts:
            exact.append(Remainder(cut, lefts))
            continue
        idle = (cut.width - lefts[-1]) // cut.step * cut.step if cut.rows else 0
        is_lanes = any(marks.get(piece) == VECTORIZE for piece in slack.variables())
        if idle >= LEAST_SAVING * cut.left.const or (is_lanes and not has_free_masks):
            (in_lanes if is_lanes else in_rows).append(Remainder(cut, lefts))
    return exact + in_lanes + in_rows


def _counts_tiles(left: Affine) -> bool:
    return bool(left.terms) and all(isinstance(a, Var) and n < 0 for a, n in left.terms)


def with_remainders(
    tile: Statement, remainders: Sequence[Remainder], whole: Callable[[Statement], Statement]
) -> Statement:
    """`tile` in versions. Their numbers add: one for a remainder keeps the later axes' tests.

    `whole` finishes the version that has no remainder.
    """
    if not remainders:
        return whole(tile)
    first, *others = remainders
    inside = with_remainders(first.cut.whole(tile), others, whole)
    if not first.lefts:
        return inside
    last = first.cut.version(tile, first.lefts[0], first.lefts[-1])
    return If(holds([first.cut.fills_tile]), inside, last)
