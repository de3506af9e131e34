"""Lower `dot_product`: four 8-bit products for each lane of a tile, in one instruction."""

from __future__ import annotations

from collections.abc import Sequence

from ...definition.expr import (
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    cast,
    free_vars,
    substitute,
)
from ...errors import ScheduleError
from ...schedule.loops import VECTORIZE
from ...schedule.replay import DOT_TERMS
from ..guards import guarded_nest, specialised
from ..statements import Dot, For, Scope, Statement, Store

_OTHER_SIGN = {"int8": "uint8", "uint8": "int8"}
_LANES = {"vpdpbusd": (4, 8, 16), "sdot": (4,)}


class DotProducts:
    """One factor is a packed vector, and the four `terms` of the other go to every lane.

    Where the instruction wants those terms with the other sign, their top bit is flipped, which
    shifts each by 128. The products of the vector with that shift are summed too, and taken off.
    """

    def __init__(
        self,
        name: str,
        instruction: str,
        tile: Load,
        loops: Sequence[For],
        term: Var,
        product: Expr,
    ) -> None:
        assert isinstance(product, Apply)
        self._name, self._instruction, self._tile, self._loops = name, instruction, tile, loops
        self._lane, self._term = loops[-1].pieces[-1], term
        factors = [f.args[0] if isinstance(f, Apply) else f for f in product.args]
        self._scalar, vector = sorted(factors, key=lambda f: self._lane in free_vars(f))
        packed = isinstance(vector, Load) and vector.indices[-2:] == (self._lane, term)
        if not packed or self._lane in free_vars(self._scalar):
            raise ScheduleError(
                f"In the dot product of {name}, one packed factor must fill the lanes."
            )
        if loops[-1].annotation != VECTORIZE or self._lane.extent not in _LANES[instruction]:
            raise ScheduleError(
                f"{instruction} takes a vector loop of {_LANES[instruction]} lanes."
            )
        assert isinstance(vector, Load)
        self._vector = vector
        self._wanted = _OTHER_SIGN[vector.dtype] if instruction == "vpdpbusd" else vector.dtype
        self._shifted = [loop for loop in loops if free_vars(vector) & set(loop.pieces)]
        pieces = tuple(piece for loop in self._shifted for piece in loop.pieces)
        shift = Tensor(f"{name}.shift", tuple(p.extent for p in pieces), "int32", "local")
        self._shift = Load(shift, pieces) if self._wanted != self._scalar.dtype else None

    def _dots(self, target: Load, loops: Sequence[For], terms: Expr) -> Statement:
        word = Tensor(f"{self._name}.terms", (DOT_TERMS,), self._wanted, "local")
        fill = Store(word.name, (Load(word, (self._term,)),), (terms,))
        first, vector = (
            substitute(e, {self._lane: ZERO, self._term: ZERO}) for e in (target, self._vector)
        )
        assert isinstance(first, Load) and isinstance(vector, Load)
        dot = Dot(self._instruction, self._lane.extent, first, vector, word)
        steps = (specialised(For((self._term,), fill, VECTORIZE)), dot)
        return guarded_nest(loops[:-1], [], Scope(steps, (word,)))

    def update(self) -> Statement:
        if self._shift is None:
            return self._dots(self._tile, self._loops, self._scalar)
        top_bit = Const(128 if self._wanted == "uint8" else -128, self._wanted)
        flipped = Apply("bitxor", (cast(self._scalar, self._wanted), top_bit), self._wanted)
        return Scope(
            (
                self._dots(self._tile, self._loops, flipped),
                self._dots(self._shift, self._shifted, top_bit),
            )
        )

    def around(self, updates: Statement) -> Statement:
        if self._shift is None:
            return updates
        clear = Store(f"{self._name}_shift_init", (self._shift,), (ZERO,))
        fix = Store(
            f"{self._name}_unshift", (self._tile,), (Apply("sub", (self._tile, self._shift)),)
        )
        steps = (
            guarded_nest(self._shifted, [], clear),
            updates,
            guarded_nest(self._loops, [], fix),
        )
        return Scope(steps, (self._shift.tensor,))
