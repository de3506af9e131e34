"""Lower Relax's operators to PrimFuncs.

We use our own te for those that TVM computes inaccurately, or as if on real numbers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial

import tvm
from tvm import relax, te, tirx, topi

from searchpolicy.graph.graph import require_few_operators
from searchpolicy.graph.relax_form import bindings_of, operator_name
from searchpolicy.ir.definition.dims import largest, product
from searchpolicy.support.errors import DefinitionError, last_line

from .index_operators import INDEX_OPERATORS
from .ops.formulas import sign, softplus
from .ops.scalars import HALVES, Formula, Scalar, select
from .ops.sizes import from_tir
from .ops.stages import elementwise, replaced, reshaped, shape_of
from .repeats import Legaliser, remembering

Axes = Sequence[int]

# A longer sum is kept in float64, as frameworks add pairwise and we may add in a row.
_LONGEST_FLOAT32_SUM = 1 << 14
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _axes(x: te.Tensor, given: Axes | int | None) -> list[int]:
    listed = range(x.ndim) if given is None else [given] if isinstance(given, int) else given
    return sorted(int(axis) % x.ndim for axis in listed)


def _cast(x: te.Tensor, dtype: str) -> te.Tensor:
    return x if x.dtype == dtype else topi.cast(x, dtype)


def _widened(x: te.Tensor) -> te.Tensor:
    return _cast(x, "float32") if x.dtype in HALVES else x


def _total(x: te.Tensor, axes: Axes) -> te.Tensor:
    """The sum over some axes, which stay with a size of 1, as in every reduction here."""
    terms = largest(product(shape_of(x)[axis] for axis in axes))
    if x.dtype == "float32" and terms > _LONGEST_FLOAT32_SUM:
        return _cast(topi.sum(_cast(x, "float64"), axes, True), "float32")
    return topi.sum(x, axes, True) if axes else x


def _mean(x: te.Tensor, axes: Axes) -> te.Tensor:
    count = product(shape_of(x)[axis] for axis in axes)
    return elementwise("mean", lambda total: total / count, _total(x, axes))


def _centred(x: te.Tensor, axes: Axes) -> te.Tensor:
    """`x` less its mean, twice over, as the rounding of a large mean can exceed the spread."""
    roughly = elementwise("less_mean", operator.sub, x, _mean(x, axes))
    return elementwise("centred", operator.sub, roughly, _mean(roughly, axes))


def _mean_square(x: te.Tensor, axes: Axes) -> te.Tensor:
    return _mean(elementwise("square", lambda value: value * value, x), axes)


def _variance(x: te.Tensor, axes: Axes) -> te.Tensor:
    return _mean_square(_centred(x, axes), axes)


def _position(extreme: Callable[..., te.Tensor], x: te.Tensor, axes: Axes) -> te.Tensor:
    """The position of the first NaN or, with none, of the first extreme element."""
    if len(axes) != 1:
        x, axes = reshaped(x, [product(shape_of(x))]), [0]
    (axis,), top = axes, extreme(x, axes, True)
    size = shape_of(x)[axis]
    dtype, k = (
        "int32" if largest(size) < 2**31 else "int64",
        te.reduce_axis((0, x.shape[axis]), "k"),
    )

    def first(*at: tirx.Expr) -> tirx.Expr:
        value = Scalar(x(*replaced(at, axis, k)))
        is_it = value.equals(Scalar(top(*at)))
        is_it = is_it | value.is_nan if value.is_float else is_it
        return te.min(select(is_it, Scalar(k.astype(dtype)), size - 1).expr, k)

    return te.compute(top.shape, first, "position")


def _reduction(name: str, reduce: Callable[[te.Tensor, Axes], te.Tensor]) -> Legaliser:
    def legalise(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        def stages(x: te.Tensor) -> te.Tensor:
            result = _cast(reduce(_widened(x), _axes(x, call.attrs.axis)), str(call.ty.dtype))
            return reshaped(result, [*map(from_tir, call.ty.shape.values)])

        return builder.call_te(stages, call.args[0], primfunc_name_hint=name)

    return legalise


def _standardised(x: te.Tensor, axes: Axes, epsilon: float) -> te.Tensor:
    centred = _centred(_widened(x), axes)
    variance = _mean_square(centred, axes)
    scale = elementwise("scale", lambda v: 1 / (v + epsilon).call("sqrt"), variance)
    return elementwise("normal", operator.mul, centred, scale)


def _weighted(normal: te.Tensor, axes: Axes, weights: Sequence[te.Tensor], dtype: str) -> te.Tensor:
    """Apply a norm's `weights`: a scale and a bias, which run along `axes`."""
    shape = [size if axis in axes else 1 for axis, size in enumerate(shape_of(normal))]
    scale, bias = (_cast(reshaped(w, shape), str(normal.dtype)) for w in weights)
    return _cast(elementwise("norm", lambda x, a, b: x * a + b, normal, scale, bias), dtype)


def _layer_norm(call: relax.Call, x: te.Tensor, *weights: te.Tensor) -> te.Tensor:
    axes = _axes(x, call.attrs.axes)
    return _weighted(_standardised(x, axes, call.attrs.epsilon), axes, weights, str(x.dtype))


def _instance_norm(call: relax.Call, x: te.Tensor, *weights: te.Tensor) -> te.Tensor:
    normal = _standardised(x, _axes(x, call.attrs.axes), call.attrs.epsilon)
    return _weighted(normal, _axes(x, call.attrs.channel_axis), weights, str(x.dtype))


def _group_norm(call: relax.Call, x: te.Tensor, *weights: te.Tensor) -> te.Tensor:
    (at,), shape, groups = _axes(x, call.attrs.channel_axis), shape_of(x), call.attrs.num_groups
    grouped = reshaped(x, replaced(shape, at, groups, shape[at] // groups))
    axes = sorted([at + 1, *(axis + (axis > at) for axis in _axes(x, call.attrs.axes))])
    normal = _standardised(grouped, axes, call.attrs.epsilon)
    return reshaped(_weighted(normal, [at, at + 1], weights, str(x.dtype)), shape)


def _selu(x: Scalar) -> Scalar:
    return select(x > 0, x * _SELU_SCALE, x.call("expm1") * (_SELU_SCALE * _SELU_ALPHA))


def _softplus(call: relax.Call, x: te.Tensor) -> te.Tensor:
    beta, threshold = call.attrs.beta, call.attrs.threshold

    def formula(x: Scalar) -> Scalar:
        if beta == 1:
            return select(x > threshold, x, softplus(x))
        return select(x * beta > threshold, x, softplus(x * beta) / beta)

    return _cast(elementwise("softplus", formula, _widened(x)), str(x.dtype))


def _log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    gap = select(a.equals(b), 0, abs(a - b))  # Two equal infinities have no difference.
    return a.maximum(b) + softplus(0 - gap)


def _of_arguments(name: str, stages: Callable[..., te.Tensor]) -> Legaliser:
    """A legaliser from `stages`, which takes the call and a tensor for each of its arguments."""

    def legalise(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        arguments = [
            [builder.emit(arg[n]) for n in range(len(arg.ty.fields))]
            if isinstance(getattr(arg, "ty", None), relax.TupleType)
            else arg
            for arg in call.args
        ]
        return builder.call_te(partial(stages, call), *arguments, primfunc_name_hint=name)

    return legalise


def _full(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """Fill a tensor. TVM fails to do so with an infinity, which is how a mask is usually made."""

    def stages(value: te.Tensor) -> te.Tensor:
        return topi.broadcast_to(_cast(value, str(call.ty.dtype)), call.ty.shape.values)

    return builder.call_te(stages, call.args[1], primfunc_name_hint="full")


def _of_elements(name: str, formula: Formula) -> Legaliser:
    """A legaliser from a formula. A constant stays a tensor, as TVM would fold `x * 0`."""
    return _of_arguments(name, lambda call, *tensors: elementwise(f"T_{name}", formula, *tensors))


_FORMULAS: dict[str, Formula] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul,
    "divide": operator.truediv, "floor_divide": operator.floordiv, "floor_mod": operator.mod,
    "mod": Scalar.truncated_mod, "maximum": Scalar.maximum, "minimum": Scalar.minimum,
    "equal": Scalar.equals, "not_equal": Scalar.differs, "less": operator.lt,
    "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge,
    "log_add_exp": _log_add_exp, "sign": sign, "nn.selu": _selu,
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[[te.Tensor, Axes], te.Tensor]] = {
    "sum": _total, "mean": _mean, "variance": _variance,
    "std": lambda x, axes: topi.sqrt(_variance(x, axes)),
    "argmax": partial(_position, topi.max), "argmin": partial(_position, topi.min),
}  # fmt: skip
_STAGES: dict[str, Callable[..., te.Tensor]] = {
    "nn.layer_norm": _layer_norm, "nn.instance_norm": _instance_norm,
    "nn.group_norm": _group_norm, "nn.softplus": _softplus, **INDEX_OPERATORS,
}  # fmt: skip

_LEGALISERS: dict[str, Legaliser] = (
    {f"relax.{op}": _of_elements(op.removeprefix("nn."), f) for op, f in _FORMULAS.items()}
    | {f"relax.{op}": _reduction(op, reduce) for op, reduce in _REDUCTIONS.items()}
    | {f"relax.{op}": _of_arguments(op.removeprefix("nn."), f) for op, f in _STAGES.items()}
    | {"relax.full": _full, "relax.full_like": _full}
)


@cache
def _all_legalisers() -> dict[str, Legaliser]:
    names = (name for name in map(str, tvm.ir.Op.list_op_names()) if name.startswith("relax."))
    of_tvm = {name: tvm.ir.Op.get(name).get_attr("FLegalize") for name in names}
    return {name: each for name, each in of_tvm.items() if each} | _LEGALISERS


def legalised(module: tvm.IRModule) -> tvm.IRModule:
    """The same module, with a `main` that only calls PrimFuncs."""
    calls = [b.value for b in bindings_of(module) if isinstance(b.value, relax.Call)]
    require_few_operators(len(calls))
    passes = relax.transform
    tidy = [passes.CanonicalizeBindings(), passes.DeadCodeElimination()]
    try:
        with tvm.transform.PassContext():
            module = tvm.transform.Sequential([passes.InlinePrivateFunctions(), *tidy])(module)
            steps = [
                # It compiles each operator that it folds, so it is kept for shapes.
                *([passes.FoldConstant()] if _computes_shapes(module) else []),
                passes.DecomposeOpsForInference(),
                passes.EliminateCommonSubexpr(True),
                relax.backend.DispatchSortScan(),
                passes.LegalizeOps({name: remembering(f) for name, f in _all_legalisers().items()}),
                *tidy,
            ]
            with tvm.target.Target("llvm"):
                return tvm.transform.Sequential(steps)(module)
    except Exception as error:
        raise DefinitionError(f"The model cannot be lowered: {last_line(error):.500}") from error


def _computes_shapes(module: tvm.IRModule) -> bool:
    names = (operator_name(binding.value) for binding in bindings_of(module))
    return any(word in name for name in names for word in ("shape_to_", "to_shape", "dynamic_"))
