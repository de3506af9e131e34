"""Which ops suit register tiles, tensor cores and 8-bit dot-product instructions."""

from __future__ import annotations

from searchpolicy.ir.definition.expr import Apply, Load, SevenBits, Var, free_vars
from searchpolicy.ir.definition.graph import Op

FRAGMENT = 16  # The side of the matrices that a tensor core multiplies.
DOT_TERMS = 4  # The products that one dot-product instruction sums into each lane.
DOT_INSTRUCTIONS = ("vpdpbusd", "sdot", "vpmaddwd", "vpmaddubsw")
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


def has_small_lanes(op: Op, lanes: set[Var]) -> bool:
    """Whether the factor that runs along these axes is so small that `vpmaddubsw` is exact."""
    along = [factor for factor in byte_factors(op) if lanes & free_vars(factor)]
    return len(along) == 1 and isinstance(along[0].tensor, SevenBits)


def terms_type(instruction: str, vector_type: str, terms: str) -> str:
    """The type in which a dot product takes its four terms, which are stored as `terms`."""
    other = "uint8" if vector_type == "int8" else "int8"
    return {"vpdpbusd": other, "vpmaddubsw": other, "sdot": vector_type}.get(instruction, terms)


def _operands(op: Op, sum_types: tuple[str, ...], factor_types: tuple[str, ...]) -> list[Load]:
    if not op.factors or op.init or op.lengths or op.body[0].dtype not in sum_types:
        return []
    bare = [a.args[0] if isinstance(a, Apply) and a.op == "cast" else a for a in op.factors]
    found = [arg for arg in bare if isinstance(arg, Load) and arg.dtype in factor_types]
    return found if len(set(found)) == 2 else []
