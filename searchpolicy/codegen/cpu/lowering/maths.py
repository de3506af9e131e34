"""exp, log, tanh, erf and sigmoid of float32, with no call or branch, so that they vectorise.

Each is within 4 ulp of the true value, subnormal results included, with or without fused
multiply-adds. Coefficients are minimax fits, lowest power first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from searchpolicy.codegen.lowering.arithmetic import Formula, Node, as_type, opaque, type_of

# (exp(r) - 1 - r) / r², for |r| up to log(2) / 2. Functions built on exp need the finer one.
_EXP = (0.4999923, 0.16667116, 0.041890275, 0.008312509)
_FINER_EXP = (0.49999994, 0.16666521, 0.04166839, 0.008368736, 0.0013814558)
# (log(1 + f) - f) / f², for 1 + f from √½ to √2.
_LOG = (
    -0.4999999, 0.3333395, -0.25001755, 0.19962071, -0.16570514, 0.14917989, -0.14307483,
    0.08734751,
)  # fmt: skip
# (tanh(x) - x) / x³ in x², for |x| up to 0.625.
_TANH = (-0.3333328, 0.13331442, -0.053739715, 0.02063909, -0.0057049906)
# r * coth(r / 2) in r², for |r| up to log(2) / 2.
_COTH = (2, 1 / 6, -0.0027709)
# (erf(x) - x) / x in x², for |x| up to 1.
_ERF_NEAR = (0.12837912, -0.37612328, 0.11280182, -0.026711354, 0.0049175946, -0.0005631578)
# erf(x) - 1 in x - 2.5, for x from 1 to 4.
_ERF_FAR = (
    -0.00040691785, 0.002178021, -0.005447187, 0.008353905, -0.008612042, 0.006101185,
    -0.0028253878, 0.00057291583, 0.0002935905, -0.00028025446, 5.87141e-05, 2.1299316e-05,
    -8.5958445e-06,
)  # fmt: skip
_ERF_IS_ONE = 3.83  # From here on, to the nearest float32.

# The first part is short enough for its product with any exponent to be exact.
_LOG2_HIGH = 0.693359375
_LOG2_LOW = math.log(2) - _LOG2_HIGH
# Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the lowest bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_BIAS, _FRACTION_BITS = 127, 23
_SIGMOID_SHIFT = 32
_HEADROOM = 26  # Powers of two below the normal numbers, past which all rounds to 0.
_SIGN = -(2**31)
_ROOT_OF_HALF = 0x3F3504F3


class _Formula:
    """Names values. `scales` says that one instruction can multiply by a power of two."""

    def __init__(self, names: Formula, scales: bool) -> None:
        self.name, self.scales = names.name, scales


def _real(value: float) -> Node:
    return tirx.const(value, "float32")


def _bits(x: Node) -> Node:
    return tirx.reinterpret("int32", x)


def _from_bits(bits: Node) -> Node:
    return tirx.reinterpret("float32", bits)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    total = _real(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + _real(coefficient)
    return total


def _at_most(x: Node, limit: float) -> Node:
    """`x`, lowered to `limit`. A NaN stays one."""
    return tirx.Select(_real(limit) < x, _real(limit), x)


def _with_sign_of(x: Node, size: Node) -> Node:
    return _from_bits(_bits(size) | (_bits(x) & tirx.const(_SIGN, "int32")))


def _exp(f: _Formula, x: Node, coefficients: Sequence[float] = _EXP) -> Node:
    """2^n * exp(r). With no instruction for it, the power is applied in two halves.

    That keeps subnormal results right. Far below, as for a masked score, a factor is made 0:
    an underflow takes some CPUs a hundred cycles.
    """
    x = f.name(x if f.scales else tirx.Select(x < _real(-176), _real(-176), x))
    x = f.name(_at_most(x, 89))
    rounder = _real(_ROUNDER + 2 * _BIAS)
    shifted = f.name(x * _real(1 / math.log(2)) + rounder)
    power = f.name(_bits(shifted) - (_ROUNDER_BITS + 2 * _BIAS))
    n = f.name(power.astype("float32") if f.scales else shifted - rounder)
    r = f.name(n * _real(-_LOG2_LOW) + f.name(n * _real(-_LOG2_HIGH) + x))
    near = _polynomial(r, (1, 1, *coefficients))
    if f.scales:
        near = tirx.Select(x < _real(-104), _real(0), near)
        return tirx.call_llvm_pure_intrin("float32", "llvm.ldexp", near, power)
    half = f.name(_bits(shifted) >> 1)
    first, second = (_from_bits(e << _FRACTION_BITS) for e in (half, _bits(shifted) - half))
    return f.name(near * first) * second


def _decay(f: _Formula, x: Node) -> Node:
    """exp, of what is not positive. It gives what `_exp` does, with only one power of two.

    The polynomial is scaled down by as much as that power is scaled up, so the power stays normal
    for every result that is not 0. At the clamp it is itself 0.
    """
    least = _real(-(_BIAS + _HEADROOM) * math.log(2))
    x = f.name(tirx.Select(x < least, least, x))
    rounder = _real(_ROUNDER + _BIAS + _HEADROOM)
    shifted = f.name(x * _real(1 / math.log(2)) + rounder)
    n = f.name(shifted - rounder)
    r = f.name(n * _real(-_LOG2_LOW) + f.name(n * _real(-_LOG2_HIGH) + x))
    near = _polynomial(r, [c * 2.0**-_HEADROOM for c in (1, 1, *_EXP)])
    return f.name(near) * _from_bits(_bits(shifted) << _FRACTION_BITS)


def _log(f: _Formula, x: Node) -> Node:
    subnormal = x < _real(2.0**-126)
    bits = f.name(_bits(tirx.Select(subnormal, x * _real(2.0**_FRACTION_BITS), x)))
    power = f.name((bits - _ROOT_OF_HALF) >> _FRACTION_BITS)
    rest = f.name(_from_bits(bits - (power << _FRACTION_BITS)) - _real(1))
    n = f.name(power.astype("float32") - tirx.Select(subnormal, _real(_FRACTION_BITS), _real(0)))
    small = f.name(rest * rest) * _polynomial(rest, _LOG) + n * _real(_LOG2_LOW)
    finite = n * _real(_LOG2_HIGH) + (small + rest)
    return tirx.Select(
        _real(0) < x,
        tirx.Select(x < _real(math.inf), finite, x),
        tirx.Select(tirx.EQ(x, _real(0)), _real(-math.inf), _real(math.nan)),
    )


def _tanh(f: _Formula, x: Node) -> Node:
    size = f.name(_at_most(f.name(tirx.abs(x)), 10))
    square = f.name(size * size)
    near = (size * square) * _polynomial(square, _TANH) + size
    far = _real(1) - _real(2) / (f.name(_exp(f, f.name(size + size), _FINER_EXP)) + _real(1))
    return _with_sign_of(x, tirx.Select(size < _real(0.625), near, far))


def _erf(f: _Formula, x: Node) -> Node:
    size = f.name(tirx.abs(x))
    near = size * _polynomial(f.name(size * size), _ERF_NEAR) + size
    tail = _polynomial(f.name(size - _real(2.5)), _ERF_FAR)
    far = tirx.Select(_real(_ERF_IS_ONE) < size, _real(1), tail + _real(1))
    return _with_sign_of(x, tirx.Select(size < _real(1), near, far))


def _sigmoid(f: _Formula, x: Node) -> Node:
    """1 / (1 + 2^n * exp(-r)), with exp(-r) as (R - r) / (R + r) for R = r * coth(r / 2).

    So one division serves both. Above and below it all is scaled down, so that 2^n fits one float
    wherever the result is not 0. At the lowest `x` it is infinite, and nothing underflows.
    """
    x = f.name(_at_most(f.name(tirx.Select(x < _real(-111), _real(-111), x)), 20))
    rounder, small = _real(_ROUNDER + _BIAS - _SIGMOID_SHIFT), 2.0**-_SIGMOID_SHIFT
    shifted = f.name(x * _real(-1 / math.log(2)) + rounder)
    n = f.name(shifted - rounder)
    r = f.name(n * _real(_LOG2_LOW) + f.name(n * _real(_LOG2_HIGH) + x))
    even = f.name(_polynomial(f.name(r * r), [small * c for c in _COTH]))
    above, below = f.name(r * _real(small) + even), f.name(even * _real(1 / small) - r)
    return above / (below * _from_bits(_bits(shifted) << _FRACTION_BITS) + above)


_FORMULAS: dict[str, Callable[[_Formula, Node], Node]] = {
    f"tirx.{formula.__name__[1:]}": formula
    for formula in (_exp, _decay, _log, _tanh, _erf, _sigmoid)
}


def polynomial_form(names: Formula, function: str, argument: Node, scales: bool) -> Node:
    """The TIR of a function that `definition.expr.has_polynomial` accepts."""
    x = names.name(opaque(as_type(argument, "float32")))
    result = _FORMULAS[function](_Formula(names, scales), x)
    return as_type(names.name(result), type_of(argument))
