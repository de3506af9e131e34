"""The forms in which quantised weights appear in a sum of floats."""

from __future__ import annotations

from typing import NamedTuple

from searchpolicy.ir.definition.expr import ZERO, Const, Expr, children, is_float, is_op, loads
from searchpolicy.ir.definition.intervals import Intervals, is_within

_LARGEST_CODE = 1 << 16
_BITS_OF_MASK: dict[Expr, int] = {Const(3): 2, Const(15): 4}
_ZERO_POINTS = (-256, 256)


class Field(NamedTuple):
    """The float32 of `(word >> shift & 2**bits - 1) - zero`."""

    word: Expr
    shift: Expr
    bits: int
    zero: Expr


class ScaledCodes(NamedTuple):
    """The term `other * (code * scale)`. The code is the float32 of an integer up to `largest`."""

    other: Expr
    code: Expr
    scale: Expr
    largest: int


def field_of(node: Expr) -> Field | None:
    if not (is_op(node, "cast") and node.dtype == "float32"):
        return None
    masked, zero = code.args if is_op(code := node.args[0], "sub") else (code, ZERO)
    if not (is_op(masked, "bitand") and is_op(shifted := masked.args[0], "shr")):
        return None
    (word, shift), bits = shifted.args, _BITS_OF_MASK.get(masked.args[1])
    is_small = is_within(Intervals().of(zero), _ZERO_POINTS)
    return Field(word, shift, bits, zero) if bits and is_small and loads(word) else None


def _both_ways(term: Expr) -> list[tuple[Expr, ...]]:
    is_product = is_op(term, "mul") and term.dtype == "float32"
    return [children(term), children(term)[::-1]] if is_product else []


def scaled_codes(term: Expr) -> ScaledCodes | None:
    for other, weight in _both_ways(term):
        for code, scale in _both_ways(weight):
            if is_op(code, "cast") and not is_float(code.args[0].dtype):
                if 0 < (largest := max(map(abs, Intervals().of(code.args[0])))) <= _LARGEST_CODE:
                    return ScaledCodes(other, code, scale, largest)
    return None
