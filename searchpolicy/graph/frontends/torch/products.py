"""Matrix products. Halves are summed in float32, and rounded after the bias."""

from __future__ import annotations

from functools import partial

from searchpolicy.graph.frontends.ops.scalars import working_type
from searchpolicy.graph.frontends.ops.values import Value

from .call import Call, Converters
from .elementwise import pointwise
from .narrow import product

converts = Converters(dict.fromkeys(("mm", "bmm"), lambda op, a, b: product(a, b)))


@converts("addmm", "baddbmm")
def _biased(op: Call, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    apply = partial(pointwise, op, common=working_type(op.dtype))
    if alpha == beta == 1:
        return apply(lambda p, bias: p + bias, product(a, b), bias)
    if beta == 0:  # The bias is then not read, and may hold NaN.
        return apply(lambda p, alpha: p * alpha, product(a, b), alpha)
    return apply(
        lambda p, alpha, bias, beta: p * alpha + bias * beta, product(a, b), alpha, bias, beta
    )
