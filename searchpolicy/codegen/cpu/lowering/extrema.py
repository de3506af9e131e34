"""A running minimum or maximum that keeps a NaN without a blend, which AVX2 is slow at."""

from __future__ import annotations

from dataclasses import replace

from searchpolicy.ir.definition.expr import ZERO, Apply, Const, compare
from searchpolicy.ir.definition.graph import Op

_AVX_BYTES = 32


def with_unblended_extremum(op: Op, register_bytes: int) -> Op:
    """`op`, with a NaN among its terms setting every bit of the total, which makes that one too."""
    is_extremum = op.reducer_kind in ("min", "max") and op.outputs[0].dtype == "float32"
    if not (op.reducer and is_extremum and register_bytes == _AVX_BYTES):
        return op
    (total,), (term,) = op.reducer.totals, op.reducer.terms
    wins = compare("lt" if op.reducer_kind == "max" else "gt", total, term)
    best = Apply("tirx.reinterpret", (Apply("select", (wins, term, total), "float32"),))
    mark = Apply("select", (compare("eq", term, term), ZERO, Const(-1)))
    marked = Apply("tirx.reinterpret", (Apply("bitor", (best, mark)),), "float32")
    return replace(op, reducer=replace(op.reducer, results=(marked,)))
