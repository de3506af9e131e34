"""Where Winograd's result would be wrong, compute the convolution directly.

Winograd mixes all the inputs of a tile. A NaN or a huge value there would reach outputs whose local
windows do not hold it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.dims import axis_over, dims_of
from searchpolicy.ir.definition.expr import (
    BRANCHES,
    Apply,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    cast,
    compare,
    free_vars,
    is_op,
    replace_loads,
    substitute,
)
from searchpolicy.ir.definition.graph import Op, Patch, Reducer

DIRECT = "searchpolicy.direct"  # The attribute of the op that gives Winograd's result.
# Magnitudes are compared by their bits, among which a NaN is the largest.
_FACTOR_OF_128 = 7 << 23
_NEAR_OVERFLOW = int(np.float32(1e30).view(np.int32))
_TOTAL, _TERM = Var("total"), Var("term")
_LARGEST = Reducer((_TOTAL,), (_TERM,), (Apply("max", (_TOTAL, _TERM)),), (Const(0),))


@dataclass(frozen=True, eq=False)
class Direct:
    """The convolution `op` as it was. Dimension `place` of its `data` is read at `row + tap`."""

    op: Op
    data: Load
    place: int
    row: Var
    tap: Var
    tile: int  # In rows of the result.
    weight: Load
    weights: np.ndarray


def _magnitude(value: Expr) -> Expr:
    if isinstance(value, Const):
        return Const(int(np.float32(abs(float(value.value))).view(np.int32)))
    if is_op(value, *BRANCHES):
        return Apply("if_then_else", (value.args[0], *map(_magnitude, value.args[1:])))
    return Apply("bitand", (Apply("tirx.reinterpret", (value,)), Const(2**31 - 1)))


def _stage(name: str, axes: Sequence[Var], body: Expr, over: Sequence[Var] = ()) -> Op:
    return Op.compute(name, axes, body, over, _LARGEST if over else None)


def _guards(direct: Direct, places: Sequence[Var], read: Callable[[Expr], Expr]) -> list[Op]:
    """Stages that find each place whose tile holds a value far above those of its window."""
    op, data, row, tap = direct.op, direct.data, direct.row, direct.tap
    dims = [axis_over(f"i{n}", size) for n, size in enumerate(dims_of(data.tensor))]
    kept = [n for n, index in enumerate(data.indices) if not free_vars(index).isdisjoint(op.axes)]
    channels = [dim for n, dim in enumerate(dims) if n not in kept]
    size = _magnitude(read(Load(data.tensor, tuple(dims))))
    peak = _stage("peak", [dims[n] for n in kept], size, channels)

    line = Var("line", row.extent + tap.extent - 1)
    at = Load(peak.outputs[0], tuple(line if n == direct.place else data.indices[n] for n in kept))
    taps = [axis for axis in op.reduce_axes if axis in free_vars(at)]
    lines = _stage("line_peak", [line if axis is row else axis for axis in places], at, taps)

    def largest(first: Affine, count: int) -> Expr:
        whole = Load(lines.outputs[0], lines.axes)
        rows = (Apply("min", ((first + n).expr(), Const(line.extent - 1))) for n in range(count))
        peaks = (substitute(whole, {line: index}) for index in rows)
        return reduce(lambda a, b: Apply("max", (a, b)), peaks)

    start = Affine.of(row).divide(direct.tile)[0] * direct.tile
    tile, window = largest(start, direct.tile + tap.extent - 1), largest(Affine.of(row), tap.extent)
    limit = Apply("add", (Apply("min", (window, Const(_NEAR_OVERFLOW))), Const(_FACTOR_OF_128)))
    return [peak, lines, _stage("is_unsafe", places, cast(compare("lt", limit, tile), "int8"))]


def patch_for(
    group: Sequence[Op], stored: Callable[[Expr], Expr]
) -> tuple[Patch, dict[Tensor, Tensor], dict[Tensor, np.ndarray]] | None:
    """The patch of a layer, if it gives Winograd's result.

    With it come the network's tensor for each of the patch's inputs, and a new constant.
    `stored` makes an expression read only what layers store.
    """
    last = next((op for op in group if DIRECT in op.attrs), None)
    if last is None:
        return None
    direct: Direct = last.attrs[DIRECT]
    op, weight = direct.op, direct.weight
    order = [axis for axis in (*op.reduce_axes, *op.axes) if axis in weight.indices]
    weights = direct.weights.transpose([*map(weight.indices.index, order)])
    taps = Load(Tensor("constant", weights.shape, weight.dtype), tuple(order))
    op = op.with_expressions(lambda expr: stored(replace_loads(expr, {weight: taps})))
    places = tuple(axis for axis in op.axes if axis in free_vars(direct.data))
    guards, stages = _guards(direct, places, stored), [op, *(o for o in group if o is not last)]

    made = {part.outputs[0] for part in (*guards, *stages)}
    read = (t for part in (*guards, *stages) for t in part.input_tensors if t not in made)
    inputs = {t: replace(t, name=f"direct_{n}") for n, t in enumerate(dict.fromkeys(read))}
    guards, stages = ([part.with_inputs(inputs) for part in parts] for parts in (guards, stages))
    is_unsafe = compare("ne", Load(guards[-1].outputs[0], places), Const(0, "int8"))
    patch = Patch(tuple(inputs.values()), tuple(guards), places, is_unsafe, tuple(stages))
    return patch, {local: tensor for tensor, local in inputs.items()}, {taps.tensor: weights}
