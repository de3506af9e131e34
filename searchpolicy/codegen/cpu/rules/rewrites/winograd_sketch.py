"""The loops of the stages of a convolution in Winograd's form."""

from __future__ import annotations

from collections.abc import Sequence
from math import lcm

from cost_models.machine import Machine
from searchpolicy.codegen.cpu.rules.vectors import vectorise_rows
from searchpolicy.codegen.sketches.predicates import (
    fusible_consumer,
    is_strictly_inlinable,
    may_inline,
    steps_along,
)
from searchpolicy.codegen.sketches.tiling import fuse_all
from searchpolicy.ir.definition.expr import Var
from searchpolicy.ir.rewrites.winograd import PART
from searchpolicy.ir.rewrites.winograd_form import Convolution
from searchpolicy.ir.schedule import loops
from searchpolicy.ir.schedule.layouts import Layout, layout_text
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.support.errors import ScheduleError

SHARED_DATA = 0  # In place of a number of groups: the data are transformed first, for all threads.
_OF_DATA = ("blocks", "pixel_peak", "tile_is_unsafe", "in")


def panel_length(conv: Convolution, panel: int) -> int:
    """How much of the filters' first axis a panel covers, or 1 if less."""
    return max(panel // (conv.filter_count // conv.filters[0].extent), 1)


class WinogradSketch:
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

    def _epilogue(self) -> int | None:
        """The elementwise stage that reads each of the results in place, if there is one."""
        state, result = self._state.state_object, self._ids["result"]
        host = fusible_consumer(state, result)
        if host is None or state.stages[host].compute.reducer:
            return None
        axes = state.stages[host].compute.axes
        return host if all(read.indices == axes for _, read in state.readers[result]) else None

    def _host(self, groups: int) -> tuple[int, loops.Iterator, loops.Iterator]:
        """Cut the last stage into blocks of rows and panels. Returns it, and those two loops."""
        state, conv, result = self._state, self._conv, self._ids["result"]
        host = self._epilogue() or result
        parts = {a: [it] for a, it in zip(conv.op.axes, state.stages[host].iters, strict=True)}
        inner, last = conv.filters[-1], [axis for axis in conv.op.axes if axis.extent > 1][-1]
        cuts: dict[Var, list[int | None]] = {
            axis: [None] for axis in conv.batch if axis.extent > 1 and not axis.bound
        }
        cuts[conv.rows[0]] = [None, lcm(self._tile[0], self._lanes if last is conv.rows[0] else 1)]
        cuts |= {axis: [panel_length(conv, self._panel)] for axis in conv.filters[:-1]}
        cuts[inner] = [self._panel]
        parts |= {a: state.split(host, parts[a][0], cuts[a]) for a in conv.op.axes if a in cuts}
        blocks = [parts[axis].pop(0) for axis in (*conv.batch, conv.rows[0])]
        panels = [parts[axis].pop(0) for axis in conv.filters]
        if groups > 1:
            group, panels[0] = state.split(host, panels[0], [groups], inner_to_outer=False)
            blocks.insert(0, group)
        outer = [*panels, *blocks] if groups == SHARED_DATA else [*blocks, *panels]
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

    def _share(self, part: str, count: int) -> None:
        """Divide the first loops of a stage at the root among the threads."""
        if self._machine.cores > 1:
            stage_id = self._ids[part]
            self._state.parallel(
                stage_id, fuse_all(self._state, stage_id, self._iters(part)[:count])
            )

    def _data(self, is_shared: bool) -> None:
        state, copy = self._state, self._state.state_object.inlined_op(self._ids["blocks"])
        *outer, row, lane = self._iters("blocks")
        if steps_along(copy, copy.axes[-2]) <= {0, 1}:
            if is_shared and self._rank > 1:  # The same thread goes on with these rows.
                state.reorder(self._ids["blocks"], [*outer[:-2], outer[-1], outer[-2], row, lane])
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

    def written(self, groups: int, pack: Layout | None) -> StateObject:
        """The sketch, in which each of so many `groups` of panels transforms the data anew."""
        self._inline_neighbours()
        host, block, panel = self._host(groups)
        self._results()
        self._products()
        self._data(groups == SHARED_DATA)
        self._weights()
        for part in _OF_DATA:
            if groups == SHARED_DATA:
                self._share(part, len(self._conv.batch) + (1 if part == "in" else self._rank))
            else:
                self._attach([part], host, block)
        self._attach(["products", "out"], host, panel)
        if host != (result := self._ids["result"]) and self._state.stages[result].has_loops:
            self._attach(["result"], host, panel)
        if pack is None:
            for part, count in (("taps", 2), ("panel_faults", 1), ("weights", 2)):
                self._share(part, count)
        else:
            self._state.pack_ahead(self._ids["products"], 1)
        if pack:
            self._state.lay_out(self._ids["products"], 1, layout_text(pack))
        return self._state.state_object
