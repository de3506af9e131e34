"""Knobs that mark loops as parallel or as vectors."""

from __future__ import annotations

import numpy as np

from searchpolicy.codegen.cpu.rules.ansor import TASKS_A_CORE
from searchpolicy.codegen.features.batch import Batch, Nest
from searchpolicy.codegen.features.outline import StageOutline
from searchpolicy.codegen.knobs.choices import REDRAW, Choice, any_of, last_of
from searchpolicy.codegen.settings import Settings
from searchpolicy.codegen.sketches.predicates import is_tiled
from searchpolicy.ir.schedule import steps
from searchpolicy.ir.schedule.loops import PARALLEL, VECTORIZE, Kind

_ROWS_A_TASK, _MANY_TILES = 8, (8, 32)


class _StageLoops:
    """A stage's own loops by position, as [loops, rows] arrays."""

    def __init__(self, nest: Nest) -> None:
        outline, stage = nest.outline, nest.outline.stage
        starts = outline.first + np.flatnonzero(np.diff(outline.positions, prepend=-1))
        self.extents = np.multiply.reduceat(nest.extents, starts)
        self.real = self.extents > 1
        self.held = np.logical_or.reduceat(nest.held, starts)
        spatial = np.array([it.iter_kind == Kind.SPATIAL for it in stage.iters])
        self.free = spatial[:, None] & (nest.marks[starts] == 0)
        self.positions = np.arange(len(starts))[:, None]
        if stage.tile_start:
            self.held[stage.tile_start - 1] = True


def _mark(nest: Nest, start: np.ndarray, end: np.ndarray, annotation: int) -> None:
    positions = nest.outline.positions[:, None]
    nest.marks[nest.outline.first :][(positions >= start) & (positions < end)] = annotation


def _marked_positions(nest: Nest, sketch_positions: np.ndarray, annotation: int) -> np.ndarray:
    return np.asarray(sketch_positions[nest.marks[nest.outline.first :, 0] == annotation])


def _fuse_and_mark(stage_id: int, start: int, end: int, annotation: int) -> list[steps.Step]:
    fuse = [steps.Fuse(stage_id, tuple(range(start, end)))] if end - start > 1 else []
    return [*fuse, steps.Annotate(stage_id, start, annotation)] if end > start else []


class Parallel(Choice):
    """The end and the start of the leading loops that are fused and shared among threads.

    for i.0, j.0, i.1, k      ->    parallel i.0@j.0           with the end at 2
                                      for i.1, k
    """

    width, weight, follows_sizes = 2, 0.04, True

    def __init__(self, outline: StageOutline, settings: Settings, cores: int) -> None:
        super().__init__(outline, settings)
        self._cores = cores

    def repair(self, batch: Batch, values: np.ndarray, rng: np.random.Generator) -> None:
        nest = batch.nests[self.stage_id]
        loops = _StageLoops(nest)
        free = loops.free & (loops.positions < (self.outline.stage.tile_start or len(loops.free)))
        first = loops.real.argmax(axis=0)
        before = loops.positions < first
        start = ((before & (~free | loops.held)) * (loops.positions + 1)).max(axis=0)
        after_held = np.roll(loops.held, 1, axis=0) & (loops.positions > first)
        fusible = np.logical_and.accumulate(before | (free & ~after_held), axis=0)
        outermost = (nest.extents[: self.outline.first] == 1).all(axis=0)
        options = fusible & loops.real & outermost & (self._cores > 1)

        options &= self._stays_balanced(loops)

        enough = loops.extents.cumprod(axis=0) > TASKS_A_CORE * self._cores
        usual = np.where(enough.any(axis=0), enough.argmax(axis=0) + 1, len(options))
        if self.settings.extended:  # A small operator is faster without threads.
            usual[rng.random(batch.size) < 0.1] = REDRAW
        end = self.choose(values, options, usual, rng)
        values[:, 1] = start * (end > 0)
        _mark(nest, start, end, PARALLEL)

    def _stays_balanced(self, loops: _StageLoops) -> np.ndarray:
        """Whether the threads' shares are also even at other values of the sizes that vary.

        A loop over tiles of such an axis ends in a partial one. So the tiles must be many, or
        the loops outside must already share the work out.
        """
        stage, cores = self.outline.stage, self._cores
        axes = [stage.axes_of(it.uid) for it in stage.iters]
        sizes = np.array([max((a.extent for a in group if a.bound), default=0) for group in axes])
        sized = (sizes > 0)[:, None] & loops.real
        tiled = sized & (loops.extents < sizes[:, None])
        many = np.clip(sizes / _ROWS_A_TASK, *_MANY_TILES)
        fixed = np.where(sized, 1, loops.extents)
        is_shared_out = fixed.cumprod(axis=0) / fixed % cores == 0
        is_fine = (loops.extents >= many[:, None]) & (tiled.cumsum(axis=0) == 1)
        coarse = tiled & ~is_shared_out & ~is_fine
        balanced: np.ndarray = ~np.logical_or.accumulate(coarse, axis=0)
        return balanced

    def steps(self, values: list[int], fused: dict[int, int]) -> list[steps.Step]:
        end, start = values
        fused[self.stage_id] = max(end - start - 1, 0)
        return _fuse_and_mark(self.stage_id, start, end, PARALLEL)

    def read(self, nest: Nest) -> int:
        return int(_marked_positions(nest, self.outline.positions, PARALLEL).max(initial=-1)) + 1


class Vectorize(Choice):
    """How many of the innermost loops are fused into one vector.

    for i, j (2), c (4)      ->    for i: vectorize j@c (8)          with a count of 2
    """

    weight, follows_sizes = 0.02, True

    def repair(self, batch: Batch, values: np.ndarray, rng: np.random.Generator) -> None:
        nest = batch.nests[self.stage_id]
        loops = _StageLoops(nest)
        stage = self.outline.stage
        grows = np.array([stage.grows(it.uid) for it in stage.iters])[:, None] & loops.real
        free, real = (loops.free & ~loops.held & ~grows)[::-1], loops.real[::-1]
        options = np.logical_and.accumulate(free, axis=0) & real
        options &= loops.extents[::-1].cumprod(axis=0) <= self.settings.max_vectorize_size
        if is_tiled(stage):
            options &= real.cumsum(axis=0) == 1
        # Ansor leaves the outermost of several loops out.
        likely = options & ((loops.positions != last_of(options)) | (options.sum(axis=0) == 1))
        count = self.choose(values, options, any_of(likely, rng) + 1, rng)
        _mark(nest, len(options) - count, np.full_like(count, len(options)), VECTORIZE)

    def steps(self, values: list[int], fused: dict[int, int]) -> list[steps.Step]:
        end = len(self.outline.stage.iters) - fused.get(self.stage_id, 0)
        return _fuse_and_mark(self.stage_id, end - values[0], end, VECTORIZE)

    def read(self, nest: Nest) -> int:
        return len(set(_marked_positions(nest, self.outline.positions, VECTORIZE)))
