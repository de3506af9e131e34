"""The rule that gives a convolution Winograd's form, and takes blocks of tiles through it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from math import hypot, prod

from cost_models.machine import Machine
from searchpolicy.codegen.sketches.rewrite_rule import RewriteRule
from searchpolicy.codegen.sketches.rule import APPLY_AND_SKIP_REST, Branch
from searchpolicy.ir.definition.flops import count_points
from searchpolicy.ir.rewrites.winograd import PART, tile_lengths
from searchpolicy.ir.rewrites.winograd_form import Convolution, as_convolution
from searchpolicy.ir.schedule.layouts import Layout, is_winograd
from searchpolicy.ir.schedule.preparing import source_of
from searchpolicy.ir.schedule.replay import apply
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.ir.schedule.steps import Rewrite, Step
from searchpolicy.support.errors import ScheduleError

from .winograd_sketch import SHARED_DATA, WinogradSketch, panel_length

# Costs in multiply-adds of vectors: of a vector that is transformed, or copied into another order.
_TRANSFORM, _COPY = 10, 16
# Of a byte of weights that comes from the last cache or from memory, or that the kernel makes.
_CACHED_BYTE, _COLD_BYTE, _MADE_BYTE = 0.1, 0.2, 0.3
_CORES_AT_FULL_BANDWIDTH = 8
_LONE_VECTOR = 0.45  # What a register tile loses if each scalar that it loads serves one vector.
_CHAINS = 8  # A register tile with fewer results waits for them.
_MOST_FORMS, _CLOSE, _SURE = 2, 1.12, 0.65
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

    The search chooses the rows of a block and of the register tile. If blocks are few, threads
    also get groups of panels, and either transform the data each for itself or share that.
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

    def is_always_better(self, state: StateObject) -> bool:
        """A model has many layers to search, and no test data of a user's that could fail it."""
        convs = filter(None, (as_convolution(stage.compute) for stage in state.stages))
        offers = ((c, o) for c in convs for o in self._options(c, self._pack_of(state, c)))
        costs = (
            self._cost(c, panel, tile, bool(self.settings.constants))
            for c, (_, panel, *tile) in offers
        )
        return self.device.is_cold and any(cost < _SURE for cost in costs)

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        if PART in state.stages[stage_id].compute.attrs:
            return [(state, stage_id - 1)]
        if (steps := state.transform_steps) not in self._known:
            self._known[steps] = self._sketches(state)
        return [(sketch, len(sketch.stages) - 1) for sketch in self._known[steps]]

    @cached_property
    def _known(self) -> dict[tuple[Step, ...], list[StateObject]]:
        """The sketches of each form. `meet_condition` needs them before `apply` does."""
        return {}

    def _sketches(self, state: StateObject) -> list[StateObject]:
        sketches = []
        for step in self.offers(state):
            conv = as_convolution(state.stages[step.stage_id].compute)
            assert conv
            with suppress(ScheduleError):
                form, pack = apply(state, step), self._pack_of(state, conv)
                for groups in self._divisions(conv, *step.options[1:3]):
                    sketch = WinogradSketch(State(form), conv, step.options, self.device)
                    sketches.append(sketch.written(groups, pack))
        return sketches

    def _divisions(self, conv: Convolution, panel: int, length: int) -> list[int]:
        """The numbers of groups of panels to try. Threads need several only if blocks are few."""
        cores, blocks = self.device.cores, prod(axis.extent for axis in conv.batch)
        if cores == 1 or blocks * -(-conv.rows[0].extent // length) >= _TASKS_A_CORE * cores:
            return [1]
        panels = -(-conv.filters[0].extent // panel_length(conv, panel))
        most = max(n for n in range(1, cores + 1) if panels % n == 0)
        return [*dict.fromkeys([most, 1, SHARED_DATA])]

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
        best = sorted(costs, key=costs.__getitem__)[: 1 if machine.is_cold else _MOST_FORMS]
        return [options for options in best if costs[options] <= most]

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
