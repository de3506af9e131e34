"""Halve the multiplications of a convolution, by Winograd's F(4, 3) along one axis.

    Y[y, f] += X[y + r, c] * W[f, c, r]   ->   U[t, p, c] += X[t*4 + k, c] * IN[p, k]
                                               M[t, p, f] += U[t, p, c] * W'[p, f, c]
                                               Y[y, f] += M[y // 4, k, f] * OUT[y, k]

Along two axes it would save half again. But it would move twice the data and the weights,
which at a small batch costs as much, and it would round worse.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.dims import axis_over, dim_of, dims_of, limits, varies
from searchpolicy.ir.definition.expr import (
    Apply,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    free_vars,
    is_sized,
)
from searchpolicy.ir.definition.flops import count_points
from searchpolicy.ir.definition.graph import Op

from .network import FLOPS_A_BYTE, Network, has_sizes, may_sum_exactly, weight_of
from .winograd_guard import DIRECT, Direct

_OUTPUTS, _TAPS, _PRODUCTS = 4, 3, 6
# Each product is that of two polynomials' values at one of these points, or at infinity.
_POINTS = np.array([0, 1, -1, 2, -0.5])


def _values_at_points(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# The results are _OUT @ ((_WEIGHTS @ taps) * (_IN @ inputs)).
_OUT, _WEIGHTS = _values_at_points(_OUTPUTS).T, _values_at_points(_TAPS)
_IN = np.linalg.inv(_values_at_points(_PRODUCTS)).T


def _window(op: Op, data: Load, weight: Load) -> tuple[int, Var, Var] | None:
    """The first dimension of the data that is read at `row + tap`, and those two."""
    for place, index in enumerate(data.indices):
        others = free_vars(*data.indices[:place], *data.indices[place + 1 :])
        for row in set(op.axes) & free_vars(index) - others - free_vars(weight):
            for tap in set(op.reduce_axes) & free_vars(index) - others:
                is_window = Affine.of(index) == Affine.of(row) + Affine.of(tap)
                if is_window and tap.extent == _TAPS and weight.indices.count(tap) == 1:
                    return place, row, tap
    return None


def _only_batch_varies(op: Op, data: Load) -> bool:
    """Whether all sizes are fixed, but perhaps a first axis that runs over all of the data's."""
    batch, *others = op.all_axes
    if is_sized(*(axis.bound for axis in others), *op.expressions, *data.tensor.bounds[1:]):
        return False
    if not (has_sizes(op) or varies(data.tensor)):
        return True
    is_plain = data.indices[0] is batch and batch not in free_vars(*data.indices[1:])
    return is_plain and dims_of(data.tensor)[0] == dim_of(batch)


def _pays(op: Op, data: Load, weight: Load, row: Var) -> bool:
    """Whether the saving outweighs larger weights, and two more tensors written and read.

    All batches share the weights, so it must at the smallest.
    """
    growth = -(-row.extent // _OUTPUTS) * _PRODUCTS / row.extent
    share = limits(dim_of(op.axes[0]))[0] / op.axes[0].extent
    saved = 2 * share * count_points(op) * (1 - growth / _TAPS)
    moved = weight.tensor.size + 2 * share * growth * (data.tensor.size + op.outputs[0].size)
    return saved > 1.5 * FLOPS_A_BYTE * 4 * moved


def _sum(like: Op, name: str, axes: list[Var], over: list[Var], *factors: Expr) -> Op:
    return Op.compute(name, axes, Apply("mul", factors, "float32"), over, like.reducer, tag=name)


def _direct(op: Op, network: Network) -> Direct | None:
    """The op as a convolution with three taps, if the transform is safe for it and pays."""
    weight = weight_of(op, network.constants)
    data = next((read for read in op.reads if read != weight), None)
    if not weight or not data or weight.dtype != "float32" or {data, weight} != set(op.factors):
        return None
    is_plain = all(isinstance(index, Var) for index in weight.indices)
    if not is_plain or not (window := _window(op, data, weight)):
        return None
    if not _only_batch_varies(op, data):
        return None
    place, row, tap = window
    weights = network.constants[weight.tensor]
    if not _pays(op, data, weight, row) or may_sum_exactly(weights):
        return None
    if not np.isfinite(weights).all() or len({*weight.indices}) < len(weight.indices):
        return None
    return Direct(op, data, place, row, tap, _OUTPUTS, weight, weights)


def _transform(direct: Direct, constants: dict[Tensor, np.ndarray]) -> list[Op]:
    """The input transform, the products and the output transform. Adds to `constants`."""
    op, data, weight = direct.op, direct.data, direct.weight
    place, row, tap = direct.place, direct.row, direct.tap

    def constant(values: np.ndarray, *indices: Expr) -> Load:
        constants[tensor := Tensor("constant", values.shape, "float32")] = values.astype("float32")
        return Load(tensor, indices)

    tiles, last = -(-row.extent // _OUTPUTS), row.extent + _TAPS - 2
    sizes = enumerate(dims_of(data.tensor))
    axes = [axis_over(f"i{n}", tiles if n == place else size) for n, size in sizes]
    point, source = Var("point", _PRODUCTS), Var("k", _PRODUCTS)
    at = (Affine.of(axes[place]) * _OUTPUTS + Affine.of(source)).expr()
    # Rows past the end count only for results past the end, so any row will do for them.
    at = Apply("min", (at, Const(last))) if row.extent % _OUTPUTS else at
    whole = Load(data.tensor, (*axes[:place], at, *axes[place + 1 :]))
    axes.insert(place + 1, point)
    spread = _sum(op, "winograd_in", axes, [source], whole, constant(_IN, point, source))

    tile, point, where = Var("tile", tiles), Var("point", _PRODUCTS), weight.indices.index(tap)
    taps = np.tensordot(_WEIGHTS, direct.weights, (1, where))
    n = op.axes.index(row)
    products = _sum(
        op,
        op.tag,
        [*op.axes[:n], tile, point, *op.axes[n + 1 :]],
        [axis for axis in op.reduce_axes if axis is not tap],
        Load(spread.outputs[0], (*data.indices[:place], tile, point, *data.indices[place + 1 :])),
        constant(taps, point, *weight.indices[:where], *weight.indices[where + 1 :]),
    )

    copies, point = {axis: replace(axis) for axis in op.axes}, Var("k", _PRODUCTS)
    tile_of_row = Affine.of(copies[row]).divide(_OUTPUTS)[0].expr()
    at_row: list[Expr] = [*copies.values()]
    at_row[n : n + 1] = tile_of_row, point
    factors = constant(_OUT[np.arange(row.extent) % _OUTPUTS], copies[row], point)
    read = Load(products.outputs[0], tuple(at_row))
    gathered = _sum(op, "winograd_out", [*copies.values()], [point], read, factors)
    result = replace(gathered, name=op.name, outputs=op.outputs, attrs={DIRECT: direct})
    return [spread, products, result]


def apply_winograd(network: Network) -> Network:
    ops, constants = list[Op](), dict[Tensor, np.ndarray]()
    for op in network.ops:
        direct = _direct(op, network)
        ops += _transform(direct, constants) if direct else [op]
    return network.with_ops(ops, constants)
