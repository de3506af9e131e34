"""Do at build time whatever depends only on the weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import EllipsisType

import numpy as np

from measure.arrays import numpy_type
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    Apply,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    free_vars,
    is_float,
    is_op,
    loads,
    unconditional_loads,
)
from searchpolicy.ir.definition.graph import Op
from searchpolicy.ir.reference.arithmetic import Unsupported
from searchpolicy.ir.reference.evaluator import UnsuitableInputs, evaluate
from searchpolicy.support.errors import DefinitionError

from .network import (
    Network,
    definition_of,
    has_sizes,
    is_elementwise,
    is_view,
    may_sum_exactly,
    reads_in_place,
    simplify,
    weight_of,
)

Constants = Mapping[Tensor, np.ndarray]
_MOST_GROWTH = 1 << 16  # In elements. A large broadcast is cheaper to compute than to read.


def _gather(read: Expr, axes: Sequence[Var], constants: Constants) -> np.ndarray | None:
    """A read of a constant at every point, with a dimension of 1 for each that it ignores."""
    if isinstance(read, Const):
        return np.full([1] * len(axes), read.value)
    if not isinstance(read, Load) or read.tensor not in constants:
        return None
    data, indices = constants[read.tensor], [*map(Affine.of, read.indices)]
    for index, size in zip(indices, data.shape, strict=True):
        low, high = index.limits() or (-1, -1)
        if any(atom not in axes for atom, _ in index.terms) or low < 0 or high >= size:
            return None
    strides = [int(np.dot([index.factor(a) for index in indices], data.strides)) for a in axes]
    shape = [axis.extent if axis in free_vars(read) else 1 for axis in axes]
    corner: tuple[slice | EllipsisType, ...] = (*(slice(i.const, None) for i in indices), ...)
    start = data[corner]
    # NumPy cannot stride over every type, but it can over their bits.
    bits = start.view(f"u{data.itemsize}")
    return np.lib.stride_tricks.as_strided(bits, shape, strides).view(data.dtype)


def _value(op: Op, constants: Constants) -> np.ndarray | None:
    """The result of an op that reads only constants, unless it is too dear to compute or keep."""
    (result,), inputs = op.outputs, {tensor: constants[tensor] for tensor in op.input_tensors}
    if result.size > sum(tensor.size for tensor in inputs) + _MOST_GROWTH:
        return None
    if is_view(op) and (moved := _gather(op.body[0], op.axes, constants)) is not None:
        return np.broadcast_to(moved, result.shape)
    with suppress(Unsupported, UnsuitableInputs, DefinitionError):
        found = evaluate(definition_of([op], [result]), inputs, np.random.default_rng(0))[result]
        if found.sample is None:
            with np.errstate(over="ignore"):
                return found.data.astype(numpy_type(result.dtype)).reshape(result.shape)
    return None


def _scalar(read: Load, data: np.ndarray) -> Expr:
    """The value of a constant that has one element, if a Const can hold it."""
    kind = float if is_float(read.dtype) else int
    return read if read.dtype == "uint64" else Const(kind(data.flat[0]), read.dtype)


def _dequantises(op: Op) -> bool:
    """Whether the op scales a table of bytes."""
    if not is_elementwise(op) or not is_op(body := op.body[0], "mul") or not is_float(body.dtype):
        return False
    return any(r.dtype in ("int8", "uint8") and len(r.indices) > 1 for r in loads(body.args[0]))


def fold_constants(network: Network) -> Network:
    """Replace each op that reads only constants by its result, and each scalar by its value.

    T[k, j] = W[j, k]
    Y[j] += X[k] * T[k, j]   ->   Y[j] += X[k] * T[k, j], with T a constant

    Quantised weights stay in their few bits, and each reader unpacks them as it goes.
    """
    constants, ops, narrow = dict(network.constants), [], dict[Tensor, Op]()

    def unpacked(read: Load) -> Expr:
        return narrow[read.tensor].value_at(read) if read.tensor in narrow else read

    for op in network.ops:
        stays_narrow = False
        if not op.opaque and narrow.keys() & op.input_tensors:
            stays_narrow = is_view(op) or (is_elementwise(op) and is_op(op.body[0], "cast"))
            op = simplify(op.with_loads(unpacked))
        scalars = (r for r in op.reads if r.tensor in constants and not r.tensor.shape)
        if not op.opaque and (known := {r: _scalar(r, constants[r.tensor]) for r in scalars}):
            op = simplify(op.with_reads(known))
        is_fixed = all(tensor in constants for tensor in op.input_tensors) and not has_sizes(op)
        may_fold = is_fixed and not op.opaque and op.outputs[0] not in network.exposed
        if may_fold and (stays_narrow or _dequantises(op)):
            narrow[op.outputs[0]] = op
            ops.append(op)
        elif may_fold and (value := _value(op, constants)) is not None:
            constants[op.outputs[0]] = value
        else:
            ops.append(op)
    return network.with_ops(ops, constants)


def _scale_and_shift(
    op: Op, tensor: Tensor, constants: Constants
) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and the shift, if the op is `tensor * scale + shift` with both constant."""
    if not reads_in_place(op, tensor) or not is_op(body := op.body[0], "add", "sub", "mul", "div"):
        return None
    read = Load(tensor, op.axes)
    is_first = body.args[0] == read
    if read not in body.args or (body.op == "div" and not is_first):
        return None
    if (other := _gather(body.args[1 if is_first else 0], op.axes, constants)) is None:
        return None
    other, one = other.astype(np.float64), np.ones([1] * len(op.axes))
    if body.op in ("mul", "div"):
        return other if body.op == "mul" else 1 / other, 0 * one
    sign = 1 if body.op == "add" else -1
    return (one, sign * other) if is_first else (sign * one, other)


def _fold_scale(
    network: Network, op: Op, weight: Load, constants: dict[Tensor, np.ndarray]
) -> dict[Op, Op]:
    """Fold the scales that follow the product `op` into `weight`. Returns the changed ops."""
    scale, shift = np.ones([1] * len(op.axes)), np.zeros([1] * len(op.axes))
    last, tensor = op, op.outputs[0]
    while (reader := network.only_reader(tensor)) and (
        line := _scale_and_shift(reader, tensor, constants)
    ):
        varying = (axis for axis, size in zip(op.axes, line[0].shape, strict=True) if size > 1)
        if not all(weight.indices.count(axis) == 1 for axis in varying):
            break
        scale, shift = scale * line[0], shift * line[0] + line[1]
        last, tensor = reader, reader.outputs[0]
    if (scale == 1).all():
        return {}
    factors, along = _new_constant(scale, op.axes)
    weight_axes = [index if isinstance(index, Var) else Var("") for index in weight.indices]
    shaped = _gather(factors, weight_axes, along)
    assert shaped is not None
    scaled = (constants[weight.tensor] * shaped).astype(numpy_type(weight.dtype))
    offsets, added = _new_constant(shift.astype(numpy_type(weight.dtype)), last.axes)
    if not all(np.isfinite(data).all() for data in (scaled, *added.values())):
        return {}
    new = Load(replace(weight.tensor), weight.indices)
    constants |= {new.tensor: scaled, **added}
    product = Load(op.outputs[0], last.axes)
    body = Apply("add", (product, offsets), product.dtype) if shift.any() else product
    return {
        op: op.with_reads({weight: new}),
        last: replace(last, body=(body,)),
    }


def _new_constant(data: np.ndarray, axes: Sequence[Var]) -> tuple[Load, dict[Tensor, np.ndarray]]:
    """A new constant for an array that is broadcast over `axes`, and its read."""
    used = tuple(axis for axis, size in zip(axes, data.shape, strict=True) if size > 1)
    tensor = Tensor("constant", tuple(axis.extent for axis in used), str(data.dtype))
    return Load(tensor, used), {tensor: data.reshape(tensor.shape)}


def fold_scales(network: Network) -> Network:
    """Fold scales and shifts after a product, such as a batch norm, into weights and a bias.

    P[j] += X[k] * W[j, k]               P[j] += X[k] * W'[j, k]
    Y[j] = (P[j] - m[j]) * s[j]   ->     Y[j] = P[j] + b[j]
    """
    constants, changed = dict(network.constants), dict[Op, Op]()
    for op in network.ops:
        weight = weight_of(op, network.constants)
        if weight and weight.dtype in ("float32", "float64"):
            if may_sum_exactly(network.constants[weight.tensor]):
                continue
            with np.errstate(all="ignore"):
                changed |= _fold_scale(network, op, weight, constants)
    return network.with_ops([changed.get(op, op) for op in network.ops], constants)


def rearrange_constants(network: Network) -> Network:
    """Rearrange each constant so that its indices are plain axes, as packing it ahead requires.

    ... W[jo*16 + ji, k]   ->   ... W'[jo, ji, k]
    """
    constants, ops = dict[Tensor, np.ndarray](), []
    for op in network.ops:
        swaps: dict[Load, Expr] = {}
        always_read = [] if op.where else unconditional_loads(*op.body)
        for read in always_read:
            is_plain = all(isinstance(index, Var) for index in read.indices)
            data = None if is_plain else _gather(read, op.all_axes, network.constants)
            if data is not None and data.size <= read.tensor.size:
                swaps[read], made = _new_constant(data, op.all_axes)
                constants |= made
        ops.append(op.with_reads(swaps))
    return network.with_ops(ops, constants)
