"""The tests by which a stage leaves out the points that its op's `live` calls dead.

for j.0 (32)                          for j.0 (min(32, i.0*3 + 3))
  for k: unroll j.1 (16): ...   ->      for k: unroll j.1 (16): ...          if j <= i.0*48 + 47
"""

from __future__ import annotations

from collections.abc import Sequence

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    ZERO,
    Apply,
    Var,
    all_of,
    compare,
    free_vars,
    rewrite_loads,
    substitute,
)
from searchpolicy.ir.schedule.bounds import Loop, StageBounds
from searchpolicy.ir.schedule.loops import PARALLEL, PLAIN, Stage

from .guards import holds, possible
from .statements import If, Statement
from .storage import Storage


def _pieces(loops: Sequence[Loop]) -> set[Var]:
    return {piece for loop in loops for piece in loop.pieces}


class Skips:
    """Slacks in terms of a stage's loops. Only strict ones cut into straight code.

    `results` may be tested in any loop. `terms` only inside the first value's, which a result
    needs even if it has no live term.
    """

    def __init__(self, stage: Stage, bounds: StageBounds, storage: Storage) -> None:
        op, loops = stage.compute, bounds.loops
        straight = _pieces([o for o in loops if o.iterator.annotation not in (PLAIN, PARALLEL)])
        self._tile = _pieces(loops[len(loops) if stage.tile_start is None else stage.tile_start :])
        self.results, self.terms = list[Affine](), list[Affine]()
        for live in op.live:
            read = rewrite_loads(live.slack, lambda load: substitute(load, bounds.clamped))
            slack = Affine.of(storage.place_all(substitute(read, bounds.values)))
            if live.is_strict:
                self.terms += possible([slack], set())
            elif free_vars(live.slack).isdisjoint(op.reduce_axes):
                self.results += possible([slack], straight | self._tile)
            else:
                self.terms += possible([slack], straight)

    def around_tile(self, tile: Statement, earlier: Sequence[Var]) -> Statement:
        """Leave out a tile with no live term, unless it is the first of the `earlier` loops."""
        needed = possible(self.terms, self._tile)
        if not (needed and earlier):
            return tile
        is_first = all_of([compare("eq", piece, ZERO) for piece in earlier])
        return If(Apply("or", (is_first, holds(needed)), "bool"), tile)
