"""Turn a field of a few bits into a float with one OR and one subtraction.

The OR sets all the bits round the field, and an exponent at which the field counts in ones. Taking
off the float that a field of zeros gives then leaves the field's value exactly.

    float((byte >> 4 & 15) - 8)    ->    as_float(byte | 0x4900FF0F) - (as_float(0x4900FF0F) + 8)
"""

from __future__ import annotations

from dataclasses import replace

from searchpolicy.codegen.lowering.statements import For, Statement, Store, with_parts
from searchpolicy.ir.definition.affine import Affine, is_index
from searchpolicy.ir.definition.expr import Apply, Const, Expr, Var, cast, rewrite
from searchpolicy.ir.definition.intervals import Intervals, is_within
from searchpolicy.ir.schedule.loops import UNROLL, VECTORIZE
from searchpolicy.ir.schedule.quantised import field_of

_WORD, _HALF = 32, 16  # Only half a word fits below an exponent.
_MANTISSA, _BIAS = 23, 127
_LOW_HALF = (1 << _HALF) - 1


def _of(op: str, a: Expr | int, b: Expr | int) -> Expr:
    return Apply(op, tuple(Const(n) if isinstance(n, int) else n for n in (a, b)))


def _is_fixed(shift: Expr, bits: int, unrolled: frozenset[Var]) -> bool:
    """Whether each copy of the code shifts by a constant number of whole fields."""
    if not is_index(shift) or not Affine.of(shift).variables() <= unrolled:
        return False
    limits = Affine.of(shift).limits()
    is_inside = limits is not None and is_within(limits, (0, _WORD - bits))
    return is_inside and Affine.of(shift).divide(bits)[1] == Affine()


def _as_float(node: Expr, unrolled: frozenset[Var]) -> Expr:
    field, intervals = field_of(node), Intervals()
    if not field or not _is_fixed(field.shift, field.bits, unrolled):
        return node
    word, (half, place) = field.word, Affine.of(field.shift).divide(_HALF)
    if half != Affine() or not is_within(intervals.of(word), (0, _LOW_HALF)):
        word = _of("bitand", _of("shr", word, (half * _HALF).expr()), _LOW_HALF)
    exponent = (Affine((), _BIAS + _MANTISSA) - place) * (1 << _MANTISSA)
    others = _of("sub", (exponent + _LOW_HALF).expr(), _of("shl", 2**field.bits - 1, place.expr()))
    marked, origin = (
        Apply("tirx.reinterpret", (bits,), "float32")
        for bits in (_of("bitor", word, others), others)
    )
    origin = Apply("add", (origin, cast(field.zero, "float32")), "float32")
    return Apply("sub", (marked, origin), "float32")


def with_float_fields(statement: Statement, unrolled: frozenset[Var] = frozenset()) -> Statement:
    """`statement`, with that form in its vector loops wherever unrolling fixes a field's place."""
    loop = statement
    if isinstance(loop, For) and loop.annotation == VECTORIZE and isinstance(loop.body, Store):
        values = (rewrite(v, lambda node: _as_float(node, unrolled)) for v in loop.body.values)
        return replace(loop, body=replace(loop.body, values=tuple(values)))
    if isinstance(loop, For) and loop.annotation == UNROLL:
        unrolled |= {*loop.pieces}
    return with_parts(statement, lambda part: with_float_fields(part, unrolled))
