"""Work out, as formulas, the operators on shapes that vary.

What cannot be worked out exactly is left to the operator's converter, and so to each call.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from math import lcm

import numpy as np

from searchpolicy.graph.frontends.ops.size_values import SizeValue, size_value
from searchpolicy.graph.frontends.ops.sizes import any_varies
from searchpolicy.graph.frontends.ops.values import Value
from searchpolicy.ir.definition.dims import Extent, NotFixed, fixed, least, limits, most

from .node import Converters, Node, dtype_of
from .schemas import LONGEST_SHAPE

_folds = Converters()
_Binary = Callable[[Extent, Extent], Extent | bool]
# Up to these, a type holds every whole number.
_EXACT = {"int32": 2**31 - 1, "int64": 2**63 - 1, "float32": 2**24, "float64": 2**53}


class _Inexact(NotFixed):
    """A formula would not give what the operator gives."""

    def __init__(self) -> None:
        super().__init__("it is no formula of the sizes")


def _fractions(x: Value) -> tuple[np.ndarray, int]:
    """The elements as Extents, and the number that divides them all."""
    if isinstance(x, SizeValue):
        return x.formulas, x.divisor
    assert x.data is not None
    if not x.is_float:
        return x.data.astype(object), 1
    if not np.isfinite(x.data).all():
        raise _Inexact
    exact = [Fraction(float(number)) for number in x.data.flat]
    divisor = lcm(*(number.denominator for number in exact))
    return np.array([int(n * divisor) for n in exact], object).reshape(x.data.shape), divisor


def _unrounded(x: Value) -> tuple[np.ndarray, int]:
    """As `_fractions`, for elements that a float holds with no rounding."""
    formulas, divisor = _fractions(x)
    if divisor & (divisor - 1):
        raise _Inexact
    return formulas, divisor


def _alike(tensors: Sequence[Value]) -> tuple[list[np.ndarray], int]:
    """The elements of several tensors, over one divisor."""
    parts = [*map(_unrounded, tensors)]
    common = lcm(*(divisor for _, divisor in parts))
    return [x if n == common else _each(operator.mul, x, common // n) for x, n in parts], common


def _each(function: Callable[..., object], *arrays: np.ndarray | int) -> np.ndarray:
    given = (np.array(array, object) for array in arrays)
    return np.array(np.frompyfunc(function, len(arrays), 1)(*given), object)


def _result(formulas: np.ndarray, dtype: str, divisor: int = 1) -> Value:
    reach = max((abs(end) for formula in formulas.flat for end in limits(formula)), default=0)
    if reach > _EXACT.get(dtype, -1):
        raise _Inexact
    return size_value(formulas, dtype, divisor)


def _truncated(a: Extent, b: Extent) -> Extent:
    """The quotient, rounded towards zero."""
    if b == 0:
        raise _Inexact
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


def _is_equal(a: Extent, b: Extent) -> bool:
    low, high = limits(a - b)
    if low <= 0 <= high and low != high:
        raise _Inexact
    return low == high == 0


_ARITHMETIC: dict[str, _Binary] = {
    "Add": operator.add, "Sum": operator.add, "Sub": operator.sub, "Min": least, "Max": most,
}  # fmt: skip
_TESTS: dict[str, _Binary] = {
    "Equal": _is_equal, "Less": operator.lt, "LessOrEqual": operator.le,
    "Greater": operator.gt, "GreaterOrEqual": operator.ge,
}  # fmt: skip
_REDUCTIONS: dict[str, _Binary] = {
    "ReduceSum": operator.add, "ReduceProd": operator.mul, "ReduceMin": least, "ReduceMax": most,
}  # fmt: skip


@_folds(*_ARITHMETIC)
def _arithmetic(node: Node) -> Value:
    parts, divisor = _alike(node.tensors)
    return _result(reduce(partial(_each, _ARITHMETIC[node.op]), parts), node[0].dtype, divisor)


@_folds(*_TESTS)
def _test(node: Node) -> Value:
    return Value(_each(_TESTS[node.op], *_alike(node.tensors)[0]).astype(bool))


@_folds("Mul")
def _product(node: Node) -> Value:
    (a, first), (b, second) = map(_unrounded, node.tensors)
    return _result(_each(operator.mul, a, b), node[0].dtype, first * second)


@_folds("Pow")
def _power(node: Node) -> Value:
    (a, first), (b, second) = map(_unrounded, node.tensors)
    if second > 1 or b.shape not in ((), a.shape) or {*b.flat} != {2}:
        raise _Inexact
    return _result(_each(operator.mul, a, a), node[0].dtype, first * first)


@_folds("Div")
def _quotient(node: Node) -> Value:
    (a, b), _ = _alike(node.tensors)
    if not node[0].is_float:
        return _result(_each(_truncated, a, b), node[0].dtype)
    if min(map(fixed, b.flat), default=0) < 1:
        raise _Inexact
    divisor = lcm(*b.flat)
    return _result(_each(lambda x, y: x * (divisor // y), a, b), node[0].dtype, divisor)


@_folds("Mod")
def _remainder(node: Node) -> Value:
    (a, b), divisor = _alike(node.tensors)
    if 0 in [*b.flat]:
        raise _Inexact
    rule = (lambda x, y: x - _truncated(x, y) * y) if node.get("fmod") else operator.mod
    return _result(_each(rule, a, b), node[0].dtype, divisor)


@_folds("Neg", "Abs")
def _signed(node: Node) -> Value:
    formulas, divisor = _fractions(node[0])
    rule = operator.neg if node.op == "Neg" else lambda x: most(x, -x)
    return _result(_each(rule, formulas), node[0].dtype, divisor)


@_folds("Floor", "Ceil")
def _whole(node: Node) -> Value:
    """One rounding of a quotient cannot carry it over a whole number, so any divisor will do."""
    formulas, divisor = _fractions(node[0])
    raised = divisor - 1 if node.op == "Ceil" else 0
    return _result(_each(lambda x: (x + raised) // divisor, formulas), node[0].dtype)


@_folds("Cast", "CastLike")
def _cast(node: Node) -> Value:
    dtype = dtype_of(node.get("to")) if node.op == "Cast" else node[1].dtype
    if not isinstance(x := node[0], SizeValue) or dtype == x.dtype:
        return x.cast(dtype)
    if dtype == "bool":
        return Value(_each(lambda n: not _is_equal(n, 0), x.formulas).astype(bool))
    if dtype.startswith("float"):
        formulas, divisor = _unrounded(x)
        return _result(formulas, dtype, divisor)
    whole = x.formulas if x.divisor == 1 else _each(_truncated, x.formulas, x.divisor)
    return _result(whole, dtype)


@_folds("Clip")
def _clip(node: Node) -> Value:
    if node.opset < 11:
        raise _Inexact
    bounds = [(rule, node[n]) for n, rule in ((1, most), (2, least)) if node.optional(n)]
    (x, *ends), divisor = _alike([node[0], *(end for _, end in bounds)])
    for (rule, _), end in zip(bounds, ends, strict=True):
        x = _each(rule, x, end.reshape(()))
    return _result(x, node[0].dtype, divisor)


@_folds(*_REDUCTIONS)
def _reduced(node: Node) -> Value:
    x, (formulas, divisor) = node[0], _unrounded(node[0])
    axes = [*map(x.axis, node.numbers(1, "axes"))]
    if divisor > 1 or (not axes and node.get("noop_with_empty_axes")):
        raise _Inexact
    for axis in sorted(axes or range(x.rank), reverse=True):
        rows = [np.take(formulas, [n], axis) for n in range(formulas.shape[axis])]
        formulas = reduce(partial(_each, _REDUCTIONS[node.op]), rows)
        formulas = formulas if node.get("keepdims") else formulas.squeeze(axis)
    return _result(formulas, x.dtype)


@_folds("Concat")
def _joined(node: Node) -> Value:
    parts, divisor = _alike([x for x in node.tensors if x.size])
    return size_value(np.concatenate(parts, node.get("axis")), node[0].dtype, divisor)


@_folds("Where")
def _chosen(node: Node) -> Value:
    parts, divisor = _alike(node.tensors[1:])
    return size_value(np.where(node.constant(0), *parts), node[1].dtype, divisor)


@_folds("Gather", "Transpose", "Expand", "Tile", "ScatterND")
def _moved(node: Node) -> Value:
    x = node[0]
    if node.op == "Transpose":
        return x.transposed(node.get("perm", range(x.rank)[::-1]))
    if node[1].data is None:
        raise _Inexact
    (formulas, *updates), divisor = _alike([x, *node.tensors[2:]])
    if node.op == "Gather":
        indices, size = node[1].data, formulas.shape[node.axis()]
        if ((indices < -size) | (indices >= size)).any():
            raise _Inexact
        formulas = np.array(np.take(formulas, indices, node.axis()), object)
    elif node.op == "ScatterND":
        if node.get("reduction", "none") != "none":
            raise _Inexact
        formulas = formulas.copy()
        formulas[tuple(np.moveaxis(node[1].data, -1, 0))] = updates[0]
    else:
        counts = node.numbers(1)
        if x.size * int(np.prod(counts)) > LONGEST_SHAPE:
            raise _Inexact
        if node.op == "Tile":
            formulas = np.tile(formulas, counts)
        else:
            formulas = np.broadcast_to(formulas, np.broadcast_shapes(formulas.shape, counts))
    return size_value(formulas, x.dtype, divisor)


def worked_out(node: Node) -> Value | None:
    """The result of a node that reads only sizes and small constants, if a formula gives it."""
    tensors = [x for x in node.operands if isinstance(x, Value)]
    if node.proto.domain not in ("", "ai.onnx"):
        return None
    tensors = tensors[:1] if node.op == "CastLike" else tensors
    if node.op not in _folds or not any(isinstance(x, SizeValue) for x in tensors):
        return None
    for x in (x for x in tensors if not isinstance(x, SizeValue)):
        if x.data is None or any_varies(*x.shape) or x.size > LONGEST_SHAPE:
            return None
    try:
        found = _folds[node.op](node)
    except NotFixed:
        return None
    assert isinstance(found, Value)
    return found
