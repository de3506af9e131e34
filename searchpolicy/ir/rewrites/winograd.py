"""Winograd's minimal filtering: a convolution as products of transformed tiles and weights.

    Y[y, f] += X[y + r, c] * W[f, c, r]   ->   V[p, t, c] = IN[p, :] @ X[t*4 : t*4 + 6, c]
                                               U[p, c, f] = TAPS[p, :] @ W[f, c, :]
                                               M[p, t, f] += V[p, t, c] * U[p, c, f]
                                               Y[t*4 + a, f] = OUT[a, :] @ M[:, t, f]

Along two axes, tiles of 4x4 take a quarter of the multiplications. A tile that `winograd_guard`
finds unsafe gets the direct sum instead, whose loop over the channels is otherwise empty.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Var,
    all_of,
    cast,
    compare,
    index_op,
    substitute,
)
from searchpolicy.ir.definition.graph import Definition, Op
from searchpolicy.ir.schedule.layouts import digits_of, indices_of
from searchpolicy.support.errors import ScheduleError

from .winograd_form import Convolution, as_convolution
from .winograd_guard import filter_guards, tile_guards
from .winograd_transforms import MOST_PRODUCTS, LinearMap, transforms

PART = "searchpolicy.part"  # Each new op has its part in the method under this attribute.
CASES = "searchpolicy.cases"  # How many cases an op's body has, of which it evaluates one.
_MOST_LANES, _WIDEST_PANEL, _MOST_TAPS = 64, 256, 16
_NOUGHT = Const(0.0, "float32")

_Read = Callable[[Sequence[Expr]], Expr]


def _at(op: Op, *indices: Expr) -> Load:
    return Load(op.outputs[0], indices)


def _copies(axes: Sequence[Var]) -> list[Var]:
    return [replace(axis) for axis in axes]


def _digits(number: Expr, axes: Sequence[Var]) -> tuple[Expr, ...]:
    return digits_of(tuple((0, axis.extent) for axis in axes), [number])


def _number(digits: Sequence[Expr], axes: Sequence[Var]) -> Expr:
    return indices_of(tuple((0, axis.extent) for axis in axes), digits, 1)[0]


def _cut(number: Expr, length: int) -> list[Expr]:
    return [part.expr() for part in Affine.of(number).divide(length)]


def _in_blocks(axes: Sequence[Var], block: Var, lane: Var) -> dict[Var, Expr]:
    """The axes at an element of their product. If it can, only the last moves with the lane."""
    *outer, last = axes
    if not outer or last.extent % lane.extent:
        return dict(zip(axes, _digits(_number([block, lane], [block, lane]), axes), strict=True))
    *digits, part = _digits(block, [*outer, Var(last.name, last.extent // lane.extent)])
    return dict(zip(axes, [*digits, _number([part, lane], [block, lane])], strict=True))


def _inside(value: Expr, ends: Sequence[tuple[Expr, int]]) -> Expr:
    """`value`, or 0 where an index is past its end."""
    open_ends = (e for e in ends if not (Affine((), e[1] - 1) - Affine.of(e[0])).never_negative())
    tests = [compare("lt", index, Const(end)) for index, end in open_ends]
    return Apply("if_then_else", (all_of(tests), value, _NOUGHT), "float32") if tests else value


def _passes(
    name: str, axes: Sequence[Var], first: int, read: _Read, maps: Sequence[LinearMap]
) -> list[Op]:
    """A stage for each map, which transforms one more of the axes from the `first` on."""
    ops: list[Op] = []
    for n, each in enumerate(maps, first):
        rows, columns = each.matrix.shape
        axes = _copies([*axes[:n], replace(axes[n], extent=rows), *axes[n + 1 :]])
        places: list[list[Expr]] = [[*axes[:n], Const(k), *axes[n + 1 :]] for k in range(columns)]
        values = [_at(ops[-1], *place) if ops else read(place) for place in places]
        part = name if n == first + len(maps) - 1 else f"{name}_half"
        op = Op.compute(part, axes, each.result(axes[n], values))
        ops.append(replace(op, attrs={CASES: rows}))
    return ops


@dataclass(frozen=True)
class _Method:
    """Makes the stages. Channels are in blocks of `lanes`, and filters in panels."""

    conv: Convolution
    lanes: int
    panel: int
    tile: tuple[int, ...]

    @property
    def _tiles(self) -> list[Var]:
        pairs = zip(self.conv.rows, self.tile, strict=True)
        return [Var(row.name, -(-row.extent // length)) for row, length in pairs]

    @property
    def _points(self) -> list[Var]:
        pairs = enumerate(zip(self.tile, self.conv.taps, strict=True))
        return [Var(f"p{n}", length + tap.extent - 1) for n, (length, tap) in pairs]

    def _maps(self, which: str) -> list[LinearMap]:
        pairs = zip(self.tile, self.conv.taps, strict=True)
        return [getattr(transforms(length, tap.extent), which) for length, tap in pairs]

    def _rows(self, tiles: Sequence[Expr], *offsets: Sequence[Expr]) -> list[Expr]:
        """The rows that lie this far past the starts of these tiles."""
        starts = map(Affine.__mul__, map(Affine.of, tiles), self.tile)
        parts = zip(starts, *offsets, strict=True)
        return [sum(map(Affine.of, steps), start).expr() for start, *steps in parts]

    def _data(self) -> Op:
        """The data, with zeros up to whole tiles and blocks."""
        conv, batch = self.conv, _copies(self.conv.batch)
        block, lane = Var("c", -(-conv.channel_count // self.lanes)), Var("lane", self.lanes)
        parts = zip(self._tiles, self.tile, conv.taps, strict=True)
        rows = [Var(t.name, t.extent * length + tap.extent - 1) for t, length, tap in parts]
        values = dict[Var, Expr](zip((*conv.batch, *conv.rows), (*batch, *rows), strict=True))
        values |= dict.fromkeys(conv.taps, ZERO) | _in_blocks(conv.channels, block, lane)
        sizes = (row.extent + tap.extent - 1 for row, tap in zip(conv.rows, conv.taps, strict=True))
        channel = _number([block, lane], [block, lane])
        ends = [*zip(rows, sizes, strict=True), (channel, conv.channel_count)]
        value = _inside(substitute(conv.data, values), ends)
        return Op.compute("blocks", [*batch, block, *rows, lane], value)

    def _taps(self) -> Op:
        """The weights in panels. The last filter fills up the last."""
        conv, taps = self.conv, _copies(self.conv.taps)
        panel, lane = Var("f", -(-conv.filter_count // self.panel)), Var("lane", self.panel)
        channel, number = Var("c", conv.channel_count), _number([panel, lane], [panel, lane])
        if conv.filter_count % self.panel:
            number = index_op("min", number, Const(conv.filter_count - 1))
        at = (*_digits(number, conv.filters), *_digits(channel, conv.channels), *taps)
        values = dict(zip((*conv.filters, *conv.channels, *conv.taps), at, strict=True))
        return Op.compute("taps", [panel, channel, *taps, lane], substitute(conv.weight, values))

    def _spread_data(self, data: Op) -> list[Op]:
        rank, batch = len(self.tile), self.conv.batch

        def read(at: Sequence[Expr]) -> Expr:
            *outer, tile, block, lane = at[rank:]
            rows = self._rows(_digits(tile, self._tiles), at[:rank])
            return _at(data, *outer, block, *rows, lane)

        tile = Var("tile", prod(axis.extent for axis in self._tiles))
        axes = [*self._points, *batch, tile, data.axes[len(batch)], data.axes[-1]]
        return _passes("in", axes, 0, read, self._maps("data"))

    def _spread_weights(self, taps: Op) -> list[Op]:
        panel, channel, *_, lane = taps.axes
        points = (
            replace(p, extent=t.extent) for p, t in zip(self._points, self.conv.taps, strict=True)
        )

        def read(at: Sequence[Expr]) -> Expr:
            return _at(taps, at[0], at[-2], *at[1:-2], at[-1])

        return _passes("weights", [panel, *points, channel, lane], 1, read, self._maps("weights"))

    def _products(self, data: Op, weights: Op) -> Op:
        outer, channel = _copies(data.axes[:-2]), Var("c", self.conv.channel_count)
        number = Var("f", weights.axes[0].extent * self.panel)
        panel, lane = _cut(number, self.panel)
        factors = (
            _at(data, *outer, *_cut(channel, self.lanes)),
            _at(weights, panel, *outer[: len(self.tile)], channel, lane),
        )
        term = Apply("mul", factors, "float32")
        return Op.compute("products", [*outer, number], term, [channel], self.conv.op.reducer)

    def _results(self, gathered: Op, data: Op, taps: Op, tile_flags: Op, panel_flags: Op) -> Op:
        """What `gathered` would hold, or else the direct sum."""
        conv, rank = self.conv, len(self.tile)
        batch, tiles, number = _copies(conv.batch), self._tiles, replace(gathered.axes[-1])
        inside, (panel, lane) = _copies(gathered.axes[:rank]), _cut(number, self.panel)
        flags = _at(tile_flags, *batch, *tiles), cast(_at(panel_flags, panel), "int32")
        is_unsafe = compare("lt", ZERO, Apply("max", flags))
        fast = gathered.value_at(_at(gathered, *inside, *batch, _number(tiles, tiles), number))
        channel, window = Var("c", 1, varies=True), _copies(conv.taps)
        block, in_block = _cut(channel, self.lanes)
        factors = (
            _at(data, *batch, block, *self._rows(tiles, inside, window), in_block),
            _at(taps, panel, channel, *window, lane),
        )
        axes, term = [*batch, *tiles, *inside, number], Apply("mul", factors, "float32")
        return replace(
            Op.compute("out", axes, term, [channel, *window], conv.op.reducer),
            init=(Apply("select", (is_unsafe, _NOUGHT, fast), "float32"),),
            lengths=(Apply("select", (is_unsafe, Const(conv.channel_count), ZERO)),),
        )

    def _as_given(self, results: Op) -> Op:
        conv = self.conv
        tiles, inside = zip(*map(_cut, conv.rows, self.tile), strict=True)
        read = _at(results, *conv.batch, *tiles, *inside, _number(conv.filters, conv.filters))
        return Op(conv.op.name, conv.op.outputs, conv.op.axes, body=(read,), attrs={PART: "result"})

    def ops(self) -> list[Op]:
        data, taps = self._data(), self._taps()
        panels = filter_guards(taps, self.conv.op.reducer)
        of_weights = [taps, *panels, *self._spread_weights(taps)]
        tiles = tile_guards(self.conv, self.tile, data)
        of_data = [data, *tiles, *self._spread_data(data)]
        sums = self._products(of_data[-1], of_weights[-1])
        maps = self._maps("results")
        *half, gathered = _passes("out", sums.axes, 0, lambda at: _at(sums, *at), maps)
        results = self._results(gathered, data, taps, tiles[-1], panels[-1])
        parts = (*of_weights, *of_data, sums, *half, results)
        named = (
            replace(op, name=f"{self.conv.op.name}.{op.name}", attrs={**op.attrs, PART: op.name})
            for op in parts
        )
        return [*named, self._as_given(results)]


def tile_lengths(taps: int) -> range:
    """The lengths that a tile may have along an axis with so many taps."""
    return range(1, max(MOST_PRODUCTS - taps + 1, 1) + 1) if taps <= _MOST_TAPS else range(0)


def winograd(definition: Definition, op: Op, options: tuple[int, ...]) -> Definition:
    """The options are the channels in a block, the filters in a panel, and a tile's lengths."""
    conv = as_convolution(op)
    if conv is None:
        raise ScheduleError(
            f"{op.name} is not a float32 convolution with a stride of 1, no groups and fixed "
            "sizes but for its batch, so it has no Winograd form."
        )
    allowed = [range(1, _MOST_LANES + 1), range(1, _WIDEST_PANEL + 1)]
    allowed += [tile_lengths(tap.extent) for tap in conv.taps]
    if len(options) != len(allowed) or not all(map(range.__contains__, allowed, options)):
        limits = [len(each) for each in allowed]
        raise ScheduleError(
            f"The Winograd form of {op.name} takes the lengths of a block, a panel and a tile, "
            f"from 1 up to {limits}, and not {[*options]!r:.80}."
        )
    new, at = _Method(conv, options[0], options[1], options[2:]).ops(), definition.ops.index(op)
    return replace(definition, ops=(*definition.ops[:at], *new, *definition.ops[at + 1 :]))
