"""A model's sizes as torch's symbols, and the proof of what tracing assumed about them.

torch traces as if no size that varies were 0 or 1, and notes each other assumption as a guard.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Sequence
from math import prod

import numpy as np
import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from searchpolicy.ir.definition.dims import Dim, Extent, NotFixed, folded, on_arrays, value_at
from searchpolicy.ir.definition.expr import Var
from searchpolicy.ir.definition.sizing import Point, Sizing
from searchpolicy.support.errors import UsageError

from .formulas import as_extent, holds, plainly_holds

_MOST_POINTS = 1 << 22  # At which a guard is tried, if limits do not prove it.
_ON_SYMBOLS = {
    "add": operator.add, "mul": operator.mul, "floordiv": operator.floordiv,
    "min": torch.sym_min, "max": torch.sym_max,
}  # fmt: skip


def typical_point(sizing: Sizing) -> dict[str, int]:
    """Sizes to trace at. They are far from the ends, where torch would find special cases."""
    point = {}
    for each in sizing.ranges:
        caps = [(names, cap) for names, cap in sizing.caps if each.name in names]
        rooms = ((cap - sum(sizing[n].low for n in names)) // len(names) for names, cap in caps)
        inside = each.low + min([each.high - each.low, *rooms]) * 2 // 3
        point[each.name] = max(inside, 2) if each.low < each.high else inside
    return point


def small_points(sizing: Sizing) -> list[dict[str, int]]:
    """Points at which sizes are 0 or 1: each alone among small ones, and all together."""
    ranges = [each for each in sizing.ranges if each.low < min(each.high, 2)]
    small = {each.name: min(max(each.low, 3), each.high) for each in sizing.ranges}
    changes = [{each.name: n} for each in ranges for n in range(each.low, 2)]
    changes += [{each.name: max(each.low, n) for each in ranges} for n in (0, 1) if ranges[1:]]
    points = {tuple((small | change).items()): None for change in changes}
    return [point for point in map(dict, points) if sizing.admits(point)]


def described_point(point: Point) -> str:
    return ", ".join(f"{name} = {value}" for name, value in point.items())


class Symbols:
    """Makes the tensors that are traced in `mode`, and reads their sizes back."""

    def __init__(self, sizing: Sizing | None) -> None:
        self.sizing, self._env = sizing, ShapeEnv()
        with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self.mode = FakeTensorMode(
                allow_non_fake_inputs=True, shape_env=self._env, static_shapes=True
            )
        self._by_name: dict[str, torch.SymInt] = {}
        self._values: dict[sympy.Symbol, Extent] = {}
        self._extents: dict[sympy.Expr, Extent] = {}
        self._blamed: list[str] = []
        for n, (name, hint) in enumerate(typical_point(sizing).items() if sizing else ()):
            if sizing and name in sizing.sizes:
                symbol = self._env.create_symbol(hint, ConstantSource(f"n{n}"), DimDynamic.DYNAMIC)
                low = max(sizing[name].low, 2)
                self._env.constrain_symbol_range(symbol, low, max(sizing[name].high, low + 1))
                self._by_name[name] = self._env.create_symintnode(symbol, hint=hint)
                self._values[symbol] = sizing.dims[name]

    def symbolic(self, extent: Extent) -> int | torch.SymInt:
        return folded(
            extent,
            lambda number: number,
            lambda size: self._by_name[size.name],
            lambda op, a, b: _ON_SYMBOLS[op](a, b),
        )

    def tensor(
        self, shape: Sequence[Extent], order: Sequence[int], of: torch.dtype
    ) -> torch.Tensor:
        """A dense tensor with no values, whose dimensions lie in `order` from the slowest."""
        sizes, strides = [*map(self.symbolic, shape)], [1] * len(shape)
        for outer, inner in zip(order[-2::-1], order[:0:-1], strict=True):
            strides[outer] = strides[inner] * sizes[inner]
        with self.mode:
            return torch.empty_strided(sizes, strides, dtype=of)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.mode.from_tensor(tensor.detach(), static_shapes=True)

    def is_known(self, number: object) -> bool:
        """Whether it is a symbolic integer that follows from the sizes, and not from data."""
        if not isinstance(number, torch.SymInt):
            return False
        return bool(number.node.expr.free_symbols <= self._values.keys())

    def extent(self, size: int | torch.SymInt) -> Extent:
        if isinstance(size, int):
            return size
        if (formula := size.node.expr) not in self._extents:
            if not self.is_known(size):
                raise ValueError("the shape of its result depends on its data")
            self._extents[formula] = as_extent(formula, self._values)
        return self._extents[formula]

    def at(self, value: object, point: Point) -> object:
        """`value` at a point, if it is a size."""
        return value_at(self.extent(value), point) if isinstance(value, torch.SymInt) else value

    def blame(self, name: str) -> None:
        """Name what the guards that are new come from."""
        self._blamed += [name] * (len(self._env.guards) - len(self._blamed))

    def prove(self, sizes: Collection[Dim] = ()) -> list[Point]:
        """Raises unless each guard holds all over the ranges.

        Where one of the tensors' `sizes` is 0 or 1 it may fail. Returns some such points.
        """
        self.blame("The model")
        excused = []
        for guard, name in zip(self._env.guards, self._blamed, strict=True):
            try:
                if not plainly_holds(guard.expr, self._values):
                    excused += self._failures(guard.expr, sizes, name)
            except NotFixed as error:
                raise self._refusal(name, guard.expr, f"cannot be proved, as {error}") from None
        return excused

    def _failures(self, guard: sympy.Basic, sizes: Iterable[Dim], name: str) -> list[Point]:
        assert self.sizing
        names = sorted(str(self._values[symbol]) for symbol in guard.free_symbols)
        ranges = [np.arange(self.sizing[n].low, self.sizing[n].high + 1) for n in names]
        if prod(map(len, ranges)) > _MOST_POINTS:
            raise NotFixed("its ranges have too many points")
        point: dict[str, np.ndarray | int] = {each.name: each.low for each in self.sizing.ranges}
        point.update(zip(names, np.ix_(*ranges), strict=True))
        grid: dict[Var, np.ndarray] = {self.sizing.sizes[n]: np.asarray(point[n]) for n in names}
        fails = ~holds(guard, self._values, lambda extent: on_arrays(extent, grid))
        fails = np.broadcast_to(fails, [*map(len, ranges)])
        for summed, cap in self.sizing.caps:
            fails = fails & (sum(point[n] for n in summed) <= cap)
        matters = fails
        for size in (size for size in sizes if size.variables <= grid.keys()):
            matters = matters & (on_arrays(size, grid) > 1)

        def where(mask: np.ndarray) -> list[Point]:
            rows = np.argwhere(mask)
            ends = rows[[0, -1]] if len(rows) else ()
            return [
                {n: int(r[i]) for n, r, i in zip(names, ranges, at, strict=True)} for at in ends
            ]

        if matters.any():
            raise self._refusal(name, guard, f"fails at {described_point(where(matters)[0])}")
        lowest = {each.name: each.low for each in self.sizing.ranges}
        return [{**lowest, **failure} for failure in where(fails)]

    def _refusal(self, name: str, guard: sympy.Basic, why: str) -> UsageError:
        def text(part: sympy.Basic) -> str:
            return str(part.xreplace({s: sympy.Symbol(str(v)) for s, v in self._values.items()}))

        is_test = isinstance(guard, sympy.Rel)
        condition = f" {guard.rel_op} ".join(map(text, guard.args)) if is_test else text(guard)
        return UsageError(
            f"{name} needs {condition:.200}, which {why}. Narrow the ranges in sizes=, or say in "
            "shapes= how the sizes go together."
        )
