"""Lower `accumulate`: clear a tile, update it, and add it to the stage's buffer."""

from __future__ import annotations

from collections.abc import Sequence

from ..definition.affine import Affine
from ..definition.expr import ZERO, Expr, Load, Var, all_of, compare
from ..definition.graph import Reducer
from ..schedule.loops import PLAIN, VECTORIZE
from .guards import certain, guarded_nest, holds
from .packing import element_stride
from .statements import For, If, Scope, Statement, Store
from .storage import temporary


class RegisterTile:
    """Only unrolled and vector loops touch the tile, so LLVM can keep all of it in registers."""

    def __init__(self, name: str, reducer: Reducer, loops: list[For], target: Load) -> None:
        self._name, self._reducer, self._loops, self._target = name, reducer, loops, target
        self._pieces = tuple(piece for loop in loops for piece in loop.pieces)
        self.element = self._new_tile("tile")

    def _new_tile(self, suffix: str) -> Load:
        shape = tuple(piece.extent for piece in self._pieces)
        return Load(temporary(f"{self._name}.{suffix}", shape, self._target.dtype), self._pieces)

    def _fill(self, suffix: str, target: Load, values: tuple[Expr, ...]) -> Statement:
        return guarded_nest(self._loops, [], Store(f"{self._name}_{suffix}", (target,), values))

    def around(
        self, update: Statement, slacks: list[Affine], earlier: list[Var], start: tuple[Expr, ...]
    ) -> Statement:
        """`earlier` are the reduction loops outside the tile; `start` is the op's `init`."""

        def store(source: Load, loops: Sequence[For], inside: list[Affine]) -> Statement:
            def write(totals: tuple[Expr, ...]) -> Statement:
                values = self._reducer.combine(totals, (source,)) if totals else (source,)
                return guarded_nest(
                    loops, inside, Store(f"{self._name}_store", (self._target,), values)
                )

            if not earlier:
                return write(start)
            first = all_of([compare("eq", piece, ZERO) for piece in earlier])
            return If(first, write(start), write((self._target,)))

        # A transposed tile goes through memory, and is stored by plain loops.
        spill = self._new_tile("spill")
        by_stride = sorted(self._pieces, key=lambda piece: -element_stride(self._target, piece))
        plain = [For((piece,), Scope(()), PLAIN) for piece in by_stride]
        steps = (self._fill("spill", spill, (self.element,)), store(spill, plain, slacks))
        finish: Statement = Scope(steps, (spill.tensor,))

        lanes = [loop.pieces[-1] for loop in self._loops if loop.annotation == VECTORIZE]
        if all(element_stride(self._target, lane) == 1 for lane in lanes):
            # A row past the edge is simply skipped. Only a vector across it needs the slow way.
            across = [slack for slack in slacks if slack.variables() & set(lanes)]
            tests = [s for s in certain(across, set(self._pieces)) if not s.never_negative()]
            direct = store(self.element, self._loops, [s for s in slacks if s not in across])
            finish = If(holds(tests), direct, finish) if tests else direct
        clear = self._fill("init", self.element, self._reducer.identity)
        return Scope((clear, update, finish), (self.element.tensor,))
