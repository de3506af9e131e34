"""The rule that gives a convolution Winograd's form, and takes blocks of tiles through it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from math import hypot, lcm, prod

from cost_models.machine import Machine
from searchpolicy.codegen.cpu.rules.vectors import vectorise_rows
from searchpolicy.codegen.sketches.predicates import (
    fusible_consumer,
    is_strictly_inlinable,
    may_inline,
    steps_along,
)
from searchpolicy.codegen.sketches.rewrite_rule import RewriteRule
from searchpolicy.codegen.sketches.rule import APPLY_AND_SKIP_REST, Branch
from searchpolicy.ir.definition.expr import Var
from searchpolicy.ir.definition.flops import count_points
from searchpolicy.ir.rewrites.winograd import PART, tile_lengths
from searchpolicy.ir.rewrites.winograd_form import Convolution, as_convolution
from searchpolicy.ir.schedule import loops
from searchpolicy.ir.schedule.layouts import Layout, is_winograd, layout_text
from searchpolicy.ir.schedule.preparing import source_of
from searchpolicy.ir.schedule.replay import apply
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.ir.schedule.steps import Rewrite
from searchpolicy.support.errors import ScheduleError

# Costs in multiply-adds of vectors: of a vector that is transformed, or copied into another order.
_TRANSFORM, _COPY = 10, 16
# Of a byte of weights that comes from the last cache or from memory, or that the kernel makes.
_CACHED_BYTE, _COLD_BYTE, _MADE_BYTE = 0.1, 0.2, 0.3
_CORES_AT_FULL_BANDWIDTH = 8
_LONE_VECTOR = 0.3  # What a register tile loses if each scalar that it loads serves one vector.
_CHAINS = 8  # A register tile with fewer results waits for them.
_MOST_FORMS, _CLOSE = 2, 1.12
_TASKS_A_CORE = 4


def _used_share(tasks: int, cores: int) -> float:
    return tasks / (-(-tasks // cores) * cores)


class Winograd(RewriteRule[Machine]):
    """Takes a few rows of tiles through all three steps while they are in cache.

    for f, y, x, c, r, s     ->    for y.0
                                     for tile, c.0: unroll p: vectorize c.1: V = ...
                                     for f.0
                                       for p, tile.0: accumulate: for c: M += V * U
                                       for tile: unroll a: vectorize f.1: Y = ...

    The search chooses the rows of a block and of the register tile, and what threads share.
    """

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        if PART in state.stages[stage_id].compute.attrs:
            return APPLY_AND_SKIP_REST
        return super().meet_condition(state, stage_id)

    def offers(self, state: StateObject) -> Iterator[Rewrite]:
        for stage_id, stage in enumerate(state.stages):
            if conv := as_convolution(stage.compute):
                for options in self._options(conv, self._pack_of(state, conv)):
                    yield Rewrite(stage_id, "winograd", options)

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        if PART in state.stages[stage_id].compute.attrs:
            return [(state, stage_id - 1)]
        sketches = []
        for step in self.offers(state):
            conv = as_convolution(state.stages[step.stage_id].compute)
            assert conv
            _, panel, length, *_ = step.options
            blocks = prod(a.extent for a in conv.batch) * -(-conv.rows[0].extent // length)
            is_few = max(blocks, conv.filter_count // panel) < _TASKS_A_CORE * self.device.cores
            for shares_data in (False, True) if is_few and self.device.cores > 2 else (False,):
                with suppress(ScheduleError):
                    sketch = _Sketch(State(apply(state, step)), conv, step.options, self.device)
                    sketches.append(sketch.written(shares_data, self._pack_of(state, conv)))
        return [(sketch, len(sketch.stages) - 1) for sketch in sketches]

    def _pack_of(self, state: StateObject, conv: Convolution) -> Layout | None:
        """None unless the weights are constant. Then their layout if it is pinned, or else ()."""
        source, settings = source_of(state, conv.weight), self.settings
        return settings.layouts.get(source, ()) if source in settings.constants else None

    def _options(self, conv: Convolution, pack: Layout | None) -> list[tuple[int, ...]]:
        if not pack:
            return self._best_options(conv, is_constant=pack is not None)
        lengths = (number for _, number in pack[:-1])
        return [(self.device.lanes(4), *lengths)] if is_winograd(pack) else []

    def _best_options(self, conv: Convolution, is_constant: bool) -> list[tuple[int, ...]]:
        """The few that a rough count of cycles puts first, if it finds them to pay at all."""
        machine, lanes, last = self.device, self.device.lanes(4), conv.filters[-1].extent
        panels = [n * lanes for n in range(1, machine.vector_registers // 16 + 3)]
        if len(conv.filters) > 1:  # A panel is cut from the outer axis, or from the inner.
            panels = [n for n in panels if len(conv.filters) == 2 and 0 in (n % last, last % n)]
        tiles = product(*(tile_lengths(tap.extent) for tap in conv.taps))
        costs = {
            (lanes, panel, *tile): self._cost(conv, panel, tile, is_constant)
            for tile, panel in product(tiles, panels)
            if max(tile) > 1
        }
        most = min(_CLOSE * min(costs.values(), default=0), 1)
        return [o for o in sorted(costs, key=costs.__getitem__)[:_MOST_FORMS] if costs[o] <= most]

    def _cost(self, conv: Convolution, panel: int, tile: Sequence[int], is_constant: bool) -> float:
        """Roughly the time, as a share of the direct form's."""
        machine, lanes, channels = self.device, self.device.lanes(4), conv.channel_count
        counts = [-(-row.extent // length) for row, length in zip(conv.rows, tile, strict=True)]
        points = prod(length + tap.extent - 1 for length, tap in zip(tile, conv.taps, strict=True))
        batch = prod(axis.extent for axis in conv.batch)
        tiles, panels, vectors = prod(counts), -(-conv.filter_count // panel), panel // lanes
        moved = batch * tiles * (-(-channels // lanes) + panels * vectors)
        steps = batch * points * channels * panels * max(tiles * vectors, _CHAINS)
        work = steps * (1 + _LONE_VECTOR / vectors**2)
        work += moved * (points * _TRANSFORM + prod(tile) * _COPY)
        shares = (
            (batch * counts[0], panels) if machine.cores <= 2 else (batch * counts[0] * panels,)
        )
        work /= max(_used_share(tasks, machine.cores) for tasks in shares)
        made = 4 * points * channels * panels * panel
        weights = self._fetching(made) + made * _MADE_BYTE * (not is_constant)
        plain = self._fetching(4 * conv.op.reduction_size * conv.filter_count)
        return hypot(work, weights) / hypot(count_points(conv.op) / lanes, plain)

    def _fetching(self, size: int) -> float:
        """The cost of reading so many bytes of weights. The cores share memory's bandwidth."""
        machine = self.device
        if machine.is_cold or 2 * size > machine.l3_bytes:
            return size * _COLD_BYTE * min(max(machine.cores, 2), _CORES_AT_FULL_BANDWIDTH)
        return size * _CACHED_BYTE


class _Sketch:
    """Schedules the stages of one convolution, which it finds by their parts."""

    def __init__(
        self, state: State, conv: Convolution, options: Sequence[int], machine: Machine
    ) -> None:
        self._state, self._conv, self._machine = state, conv, machine
        self._lanes, self._panel, *self._tile = options
        self._rank = len(conv.rows)
        parts = (stage.compute.attrs.get(PART) for stage in state.stages)
        self._ids = {part: n for n, part in enumerate(parts) if part}

    def _iters(self, part: str) -> tuple[loops.Iterator, ...]:
        return self._state.stages[self._ids[part]].iters

    def _order(
        self,
        part: str,
        rolled: Sequence[loops.Iterator],
        unrolled: Sequence[loops.Iterator],
        lanes: loops.Iterator,
    ) -> None:
        self._state.reorder(self._ids[part], [*rolled, *unrolled, lanes])
        for it in unrolled:
            self._state.unroll(self._ids[part], it)
        self._state.vectorize(self._ids[part], lanes)

    def _vectors(self, part: str, it: loops.Iterator) -> list[loops.Iterator]:
        return self._state.split(self._ids[part], it, [self._lanes])

    def _attach(self, parts: Sequence[str], host: int, it: loops.Iterator) -> None:
        for part in parts:
            if part in self._ids:
                self._state.compute_at(self._ids[part], host, it)

    def _keep_rolled(self, *parts: str) -> None:
        for part in parts:
            self._state.pragma(self._ids[part], self._iters(part)[0], "auto_unroll_max_step$1")

    def _inline_neighbours(self) -> None:
        """Write the padding into its copy, and the cheap stages that follow into the last."""
        state = self._state
        for n, stage in reversed([*enumerate(state.stages)]):
            readers = {reader for reader, _ in state.state_object.readers[n]}
            feeds = readers in ({self._ids["blocks"]}, {self._ids["taps"]})
            follows = n > self._ids["result"] and is_strictly_inlinable(stage.compute)
            if (feeds or follows) and may_inline(state.state_object, n):
                state.compute_inline(n)

    def _host(self, shares_data: bool) -> tuple[int, loops.Iterator, loops.Iterator]:
        """Cut the last stage into blocks of rows and panels. Returns it, and those two loops."""
        state, conv, result = self._state, self._conv, self._ids["result"]
        host = fusible_consumer(state.state_object, result) or result
        if state.stages[host].compute.reducer or len(state.stages[host].iters) != len(conv.op.axes):
            host = result
        parts = {a: [it] for a, it in zip(conv.op.axes, state.stages[host].iters, strict=True)}
        inner, last = conv.filters[-1], [axis for axis in conv.op.axes if axis.extent > 1][-1]
        cuts: dict[Var, list[int | None]] = {
            axis: [None] for axis in conv.batch if axis.extent > 1 and not axis.bound
        }
        cuts[conv.rows[0]] = [None, lcm(self._tile[0], self._lanes if last is conv.rows[0] else 1)]
        cuts |= {axis: [max(self._panel // inner.extent, 1)] for axis in conv.filters[:-1]}
        cuts[inner] = [self._panel]
        parts |= {a: state.split(host, parts[a][0], cuts[a]) for a in conv.op.axes if a in cuts}
        blocks = [parts[axis].pop(0) for axis in (*conv.batch, conv.rows[0])]
        panels = [parts[axis].pop(0) for axis in conv.filters]
        outer = [*panels, *blocks] if shares_data else [*blocks, *panels]
        state.reorder(host, [*outer, *(it for axis in conv.op.axes for it in parts[axis])])

        if last is inner:
            state.vectorize(host, state.split(host, parts[inner][0], [self._lanes])[1])
            if host != result:
                state.compute_inline(result)
        elif last is not conv.rows[-1] or conv.filters[1:]:
            raise ScheduleError("Neither the filters nor the rows lie side by side in the result.")
        elif host != result:
            vectorise_rows(self._machine, state, host, conv.op.axes.index(last))
            iters = dict(zip(conv.op.axes, self._iters("result"), strict=True))
            self._turn("result", iters[inner], iters[last])
        else:
            self._turn("result", parts[inner][0], parts[last][-1])
        return host, blocks[-1], outer[-1]

    def _turn(self, part: str, read_along: loops.Iterator, written_along: loops.Iterator) -> None:
        """Make a copy load vectors along one loop, and store them along another."""
        lanes = self._vectors(part, read_along)[1]
        rows = self._vectors(part, written_along)[1]
        self._order(
            part, [it for it in self._iters(part) if it not in (rows, lanes)], [rows], lanes
        )

    def _transform(self, part: str, first: int, own: int) -> loops.Iterator:
        """Order a pass whose points are its axes from `first` on. Returns its loop over vectors."""
        *others, last = self._iters(part)
        points = others[first : first + self._rank]
        vectors, lanes = self._vectors(part, last)
        rolled = [*(it for it in others if it not in points), vectors]
        self._order(part, [*rolled, *points[:own], *points[own + 1 :]], [points[own]], lanes)
        return vectors

    def _transforms(self, part: str, first: int) -> None:
        vectors = self._transform(part, first, self._rank - 1)
        if (half := f"{part}_half") in self._ids:
            self._transform(half, first, 0)
            self._attach([half], self._ids[part], vectors)

    def _weights(self) -> None:
        state = self._state
        *rolled, last = self._iters("taps")
        vectors, lanes = self._vectors("taps", last)
        self._order("taps", [*rolled, vectors], [], lanes)
        counts = ("filter_peak", "filter_crowd", "filter_tail")
        for part in counts:
            panel, filters, *terms = self._iters(part)
            vectors, lanes = self._vectors(part, filters)
            self._order(part, [panel, vectors, *terms], [], lanes)
            state.accumulate(self._ids[part], terms[0])
        self._keep_rolled(*counts, "panel_faults")
        self._attach(counts, self._ids["panel_faults"], self._iters("panel_faults")[0])
        self._transforms("weights", 1)

    def _data(self) -> None:
        state, copy = self._state, self._state.state_object.inlined_op(self._ids["blocks"])
        *outer, row, lane = self._iters("blocks")
        if steps_along(copy, copy.axes[-2]) <= {0, 1}:
            self._turn("blocks", row, lane)
        else:
            block = outer.pop(len(self._conv.batch))
            self._order("blocks", [*outer, row, block], [], lane)
        *_, block, lane = self._iters("pixel_peak")
        state.accumulate(self._ids["pixel_peak"], block)
        state.vectorize(self._ids["pixel_peak"], lane)
        self._keep_rolled("tile_peak", "tile_is_unsafe")
        tiles = self._iters("tile_is_unsafe")[-self._rank - 1]
        self._attach(["tile_peak"], self._ids["tile_is_unsafe"], tiles)
        self._transforms("in", 0)
        # Otherwise the points of a tile would compete for a few sets of the cache.
        line = self._machine.cache_line_bytes // 4
        point = next(it for it in self._iters("in") if it.uid == self._rank - 1)
        state.storage_align(self._ids["in"], point, 2 * line, line)

    def _products(self) -> None:
        state, stage_id = self._state, self._ids["products"]
        *outer, tile, filters, channel = self._iters("products")
        tiles, rows = state.split(stage_id, tile, [None])
        vectors, lanes = self._vectors("products", filters)
        self._order("products", [*outer, tiles, channel], [rows, vectors], lanes)
        state.accumulate(stage_id, channel)
        state.prefetch(stage_id)

    def _results(self) -> None:
        iters, stage_id = self._iters("out"), self._ids["out"]
        *outer, row, filters = iters[: -self._rank - 1]
        terms, (vectors, lanes) = iters[-self._rank - 1 :], self._vectors("out", filters)
        self._order("out", [*outer, *terms], [row, vectors], lanes)
        self._state.accumulate(stage_id, terms[0])
        self._keep_rolled("out")
        if "out_half" in self._ids:
            self._transform("out_half", 0, 0)
            self._attach(["out_half"], stage_id, outer[-2])

    def written(self, shares_data: bool, pack: Layout | None) -> StateObject:
        """The sketch. If it `shares_data`, threads get pairs of a panel and a block."""
        self._inline_neighbours()
        host, block, panel = self._host(shares_data)
        self._results()
        self._products()
        self._data()
        self._weights()
        if not shares_data:
            self._attach(["blocks", "pixel_peak", "tile_is_unsafe", "in"], host, block)
        self._attach(["products", "out"], host, panel)
        if host != (result := self._ids["result"]) and self._state.stages[result].has_loops:
            self._attach(["result"], host, panel)
        if pack is not None:
            self._state.pack_ahead(self._ids["products"], 1)
        if pack:
            self._state.lay_out(self._ids["products"], 1, layout_text(pack))
        return self._state.state_object
