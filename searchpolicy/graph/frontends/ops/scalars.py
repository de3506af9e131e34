"""Scalar: a TVM expression whose operators mean what they say.

TVM's own operators fold `x * 0` as they are built, and make float32 of every Python float.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from tvm import tirx

from searchpolicy.ir.definition.dims import Dim
from searchpolicy.ir.definition.expr import is_float, itemsize

from .sizes import as_tir

HALVES = ("float16", "bfloat16")


def working_type(dtype: str) -> str:
    """The type in which values of `dtype` are computed with."""
    return "float32" if dtype in HALVES else "int32" if dtype == "bool" else dtype


def lowest(dtype: str) -> float:
    """The identity of a maximum."""
    return -np.inf if is_float(dtype) else int(np.iinfo(dtype).min)


def _binary(node: type[tirx.Expr], swapped: bool = False) -> Callable[[Scalar, Operand], Scalar]:
    def apply(first: Scalar, other: Operand) -> Scalar:
        operands = first.expr, first.like(other).expr
        return Scalar(node(*(operands[::-1] if swapped else operands)))

    return apply


class Scalar:
    """One element of a tensor, for formulas to compute with. A number beside it takes its type."""

    def __init__(self, expr: tirx.Expr) -> None:
        self.expr, self.dtype = expr, str(expr.ty.dtype)
        self.is_float, self.is_unsigned = is_float(self.dtype), self.dtype.startswith("u")

    def like(self, other: Operand) -> Scalar:
        return other if isinstance(other, Scalar) else constant(other, self.dtype)

    __add__, __radd__ = _binary(tirx.Add), _binary(tirx.Add, swapped=True)
    __sub__, __rsub__ = _binary(tirx.Sub), _binary(tirx.Sub, swapped=True)
    __mul__, __rmul__ = _binary(tirx.Mul), _binary(tirx.Mul, swapped=True)
    __truediv__, __rtruediv__ = _binary(tirx.Div), _binary(tirx.Div, swapped=True)
    __floordiv__, __mod__ = _binary(tirx.FloorDiv), _binary(tirx.FloorMod)
    __lt__, __le__ = _binary(tirx.LT), _binary(tirx.LE)
    __gt__, __ge__ = _binary(tirx.GT), _binary(tirx.GE)
    __and__, __or__ = _binary(tirx.And), _binary(tirx.Or)
    __lshift__, __rshift__ = _binary(tirx.LShift), _binary(tirx.RShift)
    equals, differs, truncated_mod = _binary(tirx.EQ), _binary(tirx.NE), _binary(tirx.Mod)
    maximum, minimum = _binary(tirx.Max), _binary(tirx.Min)
    bit_and, bit_or = _binary(tirx.BitwiseAnd), _binary(tirx.BitwiseOr)
    bit_xor = _binary(tirx.BitwiseXor)

    def __neg__(self) -> Scalar:
        return self * -1 if self.is_float else 0 - self

    def __invert__(self) -> Scalar:
        return Scalar((tirx.Not if self.dtype == "bool" else tirx.BitwiseNot)(self.expr))

    def __abs__(self) -> Scalar:
        return self.call("abs") if self.is_float else select(self < 0, -self, self)

    @property
    def bits(self) -> int:
        return 8 * itemsize(self.dtype)

    @property
    def is_nan(self) -> Scalar:
        return self.call("isnan") if self.is_float else constant(False, "bool")

    def call(self, function: str, *others: Operand) -> Scalar:
        """Apply one of `tirx`'s functions or, if it has none of that name, libm's."""
        operands = self.expr, *(self.like(other).expr for other in others)
        if function not in ("expm1", "erfc", "lgamma"):
            return Scalar(getattr(tirx, function)(*operands))
        name = function if self.dtype == "float64" else f"{function}f"
        return Scalar(tirx.call_pure_extern(self.dtype, name, *operands))

    def astype(self, dtype: str) -> Scalar:
        """Convert it as C does, which is undefined for a float that no integer holds."""
        return Scalar(self.expr.astype(dtype))

    def to(self, dtype: str) -> Scalar:
        """Convert it as PyTorch does on x86: a float that does not fit is the lowest integer."""
        if dtype == self.dtype:
            return self
        if "float32" not in (dtype, self.dtype) and (dtype in HALVES or self.dtype in HALVES):
            return self.to("float32").to(dtype)
        if dtype == "bool":
            return self.differs(0)
        converted = Scalar(tirx.Cast(dtype, self.expr))
        if not self.is_float or converted.is_float:
            return converted
        if dtype not in ("int32", "int64"):
            return self.to("int32" if dtype in ("int8", "int16") else "int64").to(dtype)
        return select(abs(self) < -lowest(dtype), converted, lowest(dtype))


Operand = Scalar | float | Dim
Formula = Callable[..., Scalar]


def constant(value: float | Dim, dtype: str) -> Scalar:
    if isinstance(value, Dim):
        return Scalar(as_tir(value)).to(dtype)
    return Scalar(tirx.const(float(value) if is_float(dtype) else int(value), dtype))


def select(condition: Scalar, then: Operand, otherwise: Operand) -> Scalar:
    """`then if condition else otherwise`, where at least one of the two is a Scalar."""
    typed = then if isinstance(then, Scalar) else otherwise
    assert isinstance(typed, Scalar)
    return Scalar(tirx.Select(condition.expr, typed.like(then).expr, typed.like(otherwise).expr))
