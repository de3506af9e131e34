"""Which ops suit register tiles, tensor cores and dot-product instructions."""

from __future__ import annotations

from searchpolicy.ir.definition.expr import Apply, Load, SevenBits, Var, free_vars
from searchpolicy.ir.definition.graph import Op

FRAGMENT = 16  # The side of the matrices that a tensor core multiplies.
# The products that each dot-product instruction sums into a lane. `vpmaddwd` is two of those
# instructions, on a word's even and odd bytes. `vpmaddwd2` is one, on bytes that are widened first.
DOT_TERMS = {
    "vpdpbusd": 4, "sdot": 4, "vpmaddwd": 4, "vpmaddubsw": 4, "vpmaddwd2": 2, "vdpbf16ps": 2,
    "bfdot": 2,
}  # fmt: skip
BFLOAT16_DOTS = ("vdpbf16ps", "bfdot")
REGISTER_SIZES = (16, 32, 64)  # In bytes.


def can_accumulate(op: Op) -> bool:
    """Whether the op is a reduction whose terms may be taken in any order."""
    return op.reducer is not None and not op.keeps_order


def half_factors(op: Op) -> list[Load]:
    """The two operands, if the op sums their products in a way that tensor cores can."""
    return _operands(op, ("float16", "float32"), ("float16",))


def byte_factors(op: Op) -> list[Load]:
    """The two operands, if the op sums their products in a way that dot-product units can."""
    return _operands(op, ("int32",), ("int8", "uint8")) if len(op.reads) == 2 else []


def dot_factors(op: Op, instruction: str) -> list[Load]:
    """The two operands, if this instruction can sum their products."""
    if instruction not in BFLOAT16_DOTS:
        return byte_factors(op)
    return _operands(op, ("float32",), ("bfloat16",)) if len(op.reads) == 2 else []


def fills_words(axis: Var, instruction: str) -> bool:
    """Whether a sum along the axis is sure to end with all the terms of an instruction."""
    return not axis.bound and axis.extent % DOT_TERMS[instruction] == 0


def has_small_lanes(op: Op, lanes: set[Var]) -> bool:
    """Whether the factor that runs along these axes is so small that `vpmaddubsw` is exact."""
    along = [factor for factor in byte_factors(op) if lanes & free_vars(factor)]
    return len(along) == 1 and isinstance(along[0].tensor, SevenBits)


def terms_type(instruction: str, vector_type: str, terms: str) -> str:
    """The type in which a dot product takes its terms, which are stored as `terms`."""
    other = "uint8" if vector_type == "int8" else "int8"
    wanted = {"vpdpbusd": other, "vpmaddubsw": other, "sdot": vector_type, "vpmaddwd2": "int16"}
    return wanted.get(instruction, terms)


def flips_terms(instruction: str, vector_type: str, terms: str) -> bool:
    """Whether the instruction wants the terms as bytes of the other sign."""
    return terms_type(instruction, vector_type, terms) not in (terms, "int16")


def _operands(op: Op, sum_types: tuple[str, ...], factor_types: tuple[str, ...]) -> list[Load]:
    if not op.factors or op.init or op.lengths or op.body[0].dtype not in sum_types:
        return []
    bare = [a.args[0] if isinstance(a, Apply) and a.op == "cast" else a for a in op.factors]
    found = [arg for arg in bare if isinstance(arg, Load) and arg.dtype in factor_types]
    return found if len(set(found)) == 2 else []
