"""Write one tensor into a part of another, as a stage that selects between them."""

from __future__ import annotations

from collections.abc import Mapping

from tvm import te, tirx

from searchpolicy.ir.definition.dims import limits

from .sizes import as_index, as_tir
from .spans import Span
from .stages import Index
from .values import Value, stage


def overwritten(x: Value, spans: Mapping[int, Span], new: Value) -> Value:
    """`x` with `new` at the positions that `x.sliced(spans)` reads. They must lie inside it."""
    new = new.broadcast([spans[n].count if n in spans else size for n, size in enumerate(x.shape)])
    if not new.size:
        return x
    parts = {axis: span for axis, span in spans.items() if span != Span(0, x.shape[axis])}
    if not parts:
        return new

    def element(at: Index, old: te.Tensor, given: te.Tensor) -> tirx.Expr:
        index, tests = [*at], []
        for axis, span in parts.items():
            step, ahead = abs(span.step), at[axis] - as_index(span.start)
            ahead = ahead if span.step > 0 else as_tir(span.start) - at[axis]
            if span.step < 0 or limits(span.start) != (0, 0):
                tests.append(ahead >= 0)
            tests.append(ahead < as_tir(span.count * step))
            tests += [tirx.EQ(ahead % step, as_tir(0))] if step > 1 else []
            index[axis] = ahead // step
        return tirx.if_then_else(tirx.all(*tests), given(*index), old(*at))

    return stage("overwrite", x.shape, element, x, new)
