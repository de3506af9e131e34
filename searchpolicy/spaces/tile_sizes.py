"""Knobs that fill in split lengths. Their values are [rows, lengths] arrays."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from math import isqrt, prod

import numpy as np

from cost_models.machine import Machine

from ..definition.expr import Const, Hole, itemsize
from ..features.motion import Motions
from ..schedule import steps
from ..schedule.loops import UNROLL, VECTORIZE, SplitOf, Stage, constant
from ..schedule.state_object import StateObject

_LONGEST_TABLE = 50_000


@functools.lru_cache(maxsize=256)
def divisors(number: int) -> np.ndarray:
    small = np.arange(1, isqrt(number) + 1)
    small = small[number % small == 0]
    return np.union1d(small, number // small)


@functools.lru_cache(maxsize=256)
def _factorisations(extent: int, count: int, innermost: int) -> np.ndarray:
    """The lists of `count` lengths whose product divides `extent`: all, or a sample of many."""
    factors = divisors(extent)
    table = factors[factors <= innermost][:, None]
    for _ in range(count - 1):
        rows, columns = np.nonzero((extent // table.prod(axis=1))[:, None] % factors == 0)
        table = np.column_stack([factors[columns], table[rows]])
        if len(table) > _LONGEST_TABLE:
            table = np.random.default_rng(0).permutation(table)[:_LONGEST_TABLE]
    return table


def _random_true(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    chosen: np.ndarray = (mask * (1 + rng.random(mask.shape))).argmax(axis=1)
    return chosen


class DividingSizes:
    """Ansor's lengths for one split: their product divides the extent."""

    def __init__(self, holes: list[Hole], extent: int, innermost: int) -> None:
        self.holes, self._extent, self._innermost = holes, extent, innermost
        self._table = _factorisations(extent, len(holes), innermost)
        self.weight = float(len(self._table) > 1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._table[rng.integers(len(self._table), size=count)]

    def mutate(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Move a divisor from one level to another. The implied outermost one takes part."""
        rows, factors = np.arange(len(values)), divisors(self._extent)[1:]
        levels = np.column_stack([np.maximum(self._extent // values.prod(axis=1), 1), values])
        source = _random_true(levels > 1, rng)
        target = (source + rng.integers(1, levels.shape[1], len(rows))) % levels.shape[1]
        movable = levels[rows, source][:, None] % factors == 0
        movable &= (target < len(self.holes))[:, None] | (
            levels[:, -1:] * factors <= self._innermost
        )
        factor = np.where(movable.any(axis=1), factors[_random_true(movable, rng)], 1)
        levels[rows, source] //= factor
        levels[rows, target] *= factor
        return levels[:, 1:]


@dataclass(frozen=True)
class _Level:
    column: int | None  # None if the length is given.
    given: int
    annotation: int


class CoveringSizes:
    """The lengths of a stage that has a register tile. They cover the extents, and may overhang.

    Vectors have a length that the machine has, and the unrolled ones fit its registers.
    """

    def __init__(self, stage: Stage, splits: list[tuple[SplitOf, int]], machine: Machine) -> None:
        annotation = {it.uid: it.annotation for it in stage.iters}
        self.holes: list[Hole] = []
        self._splits: list[tuple[int, list[_Level]]] = []
        for split, extent in splits:
            levels = []
            for length, part in zip(split.lengths, split.parts[1:], strict=True):
                column = len(self.holes) if isinstance(length, Hole) else None
                self.holes += [length] if isinstance(length, Hole) else []
                levels.append(_Level(column, constant(length) or 1, annotation.get(part, 0)))
            self._splits.append((extent, levels[::-1]))
        open_levels = [v for _, levels in self._splits for v in levels if v.column is not None]
        self._unrolled = [v.column or 0 for v in open_levels if v.annotation == UNROLL]
        self._vector = np.isin(
            range(len(self.holes)),
            [v.column or 0 for v in open_levels if v.annotation == VECTORIZE],
        )
        self._lanes = machine.lanes(itemsize(stage.compute.outputs[0].dtype))
        self._registers = machine.vector_registers
        self.weight = float(len(splits))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._fitted(np.zeros((count, len(self.holes)), np.int64), rng)

    def mutate(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Double, halve, step or redraw one length."""
        rows = np.arange(len(values))
        chances = np.where(self._vector, 0.3, 1.0)
        column = rng.choice(len(chances), len(rows), p=chances / chances.sum())
        old = values[rows, column]
        step = np.maximum(old // 4, 1)
        changes = [old * 2, old // 2, old + step, old - step, 0 * old, 0 * old]
        values[rows, column] = np.choose(rng.integers(len(changes), size=len(rows)), changes)
        return self._fitted(values, rng)

    def _fitted(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw each length that is 0, and bring all within their limits, innermost first."""
        for extent, levels in self._splits:
            left = np.full(len(values), extent)
            for level in levels:
                length = np.full(len(values), level.given)
                if level.column is not None:
                    length = values[:, level.column] = self._length(level, values, left, rng)
                left = -(-left // length)
        return values

    def _length(
        self, level: _Level, values: np.ndarray, left: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        length, luck = values[:, level.column], rng.random((2, len(left)))
        if level.annotation == VECTORIZE:
            drawn = np.maximum(self._lanes >> np.searchsorted([0.75, 0.92], luck[0]), 1)
            power = 1 << np.ceil(np.log2(np.where(length, length, drawn))).astype(np.int64)
            return np.minimum(np.minimum(power, self._lanes), left)
        most = left
        if level.annotation == UNROLL:
            others = [column for column in self._unrolled if column != level.column]
            taken = np.maximum(values[:, others], 1).prod(axis=1)
            most = np.clip(self._registers // taken, 1, left)
        drawn = np.select([luck[1] < 0.15, luck[1] < 0.35], [1, most], np.rint(most ** luck[0]))
        length = np.minimum(np.where(length, length, drawn.astype(np.int64)), most)
        # The shortest length that needs no more tiles wastes the least.
        return -(-left // -(-left // length))


SizeKnob = DividingSizes | CoveringSizes


def size_knobs(sketch: StateObject, machine: Machine, innermost: int) -> list[SizeKnob]:
    knobs: list[SizeKnob] = []
    notes = {n: s for n, s in enumerate(sketch.transform_steps) if isinstance(s, steps.Split)}
    open_steps = {n: step for n, step in notes.items() if None in step.lengths}
    extents = {n: step.extent for n, step in open_steps.items()}
    ones = Motions(
        {}, {Hole(n, level): 1.0 for n, s in notes.items() for level in range(len(s.lengths))}
    )
    for stage in reversed(sketch.stages):
        whole = stage.extents([Const(axis.extent) for axis in stage.axes])
        covering = []
        for split in (r for r in stage.relations if isinstance(r, SplitOf)):
            step_id = next((n.step for n in split.lengths if isinstance(n, Hole)), None)
            if step_id not in open_steps or len(split.lengths) != len(notes[step_id].lengths):
                continue
            extents[step_id] = extents[step_id] or int(ones.number(whole[split.parent]))
            if stage.accumulate_from is not None and split.inner_to_outer:
                covering.append((split, extents[step_id]))
                del open_steps[step_id]
        knobs += [CoveringSizes(stage, covering, machine)] if covering else []
    for step_id, step in open_steps.items():
        holes = [Hole(step_id, n) for n, length in enumerate(step.lengths) if length is None]
        left = -(-max(extents[step_id], 1) // prod(filter(None, step.lengths)))
        knobs.append(DividingSizes(holes, left, innermost if step.lengths[-1] is None else left))
    return knobs
