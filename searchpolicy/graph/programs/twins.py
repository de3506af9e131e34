"""Twins: a decoder's caches that are just like an earlier one. A loop in `twins.ll` checks them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from measure.parts import PARAMETERS, symbol
from searchpolicy.ir.definition.expr import itemsize
from searchpolicy.runtime.manifest import Argument, CacheFacts

from .call_table import constant_ir


def twins_among(arguments: Sequence[Argument], caches: Sequence[CacheFacts]) -> dict[int, int]:
    """For the position of each twin, that of the first cache like it."""
    firsts, twins = dict[object, int](), {}
    for position in sorted(cache.argument for cache in caches):
        whole = arguments[position]
        if (first := firsts.setdefault((whole.extents, whole.dtype), position)) != position:
            twins[position] = first
    return twins


def without_twins(entry: str) -> str:
    """The name of the function to which an entry point passes only its twins' addresses."""
    return f"{entry}_body"


def twins_ir(
    arguments: Sequence[Argument], twins: Mapping[int, int], entries: Mapping[str, int]
) -> str:
    """LLVM's IR of the `entries`, each of which takes so many arguments."""
    lines, rows = [Path(__file__).with_suffix(".ll").read_text()], []
    for n, first in twins.items():
        words = (
            f"The argument {arguments[n].name} must be a contiguous array with the shape and the "
            f"dtype of {arguments[first].name}.\0"
        )
        lines.append(constant_ir(f"words{n}", words.encode(errors="replace")))
        alignment = itemsize(arguments[n].dtype)
        rows.append(f"%twin {{ i32 {n}, i32 {first}, i64 {alignment}, ptr @words{n} }}")
    lines.append(f"@twins = private constant [{len(rows)} x %twin] [{', '.join(rows)}]")
    for entry, count in entries.items():
        body = symbol(without_twins(entry))
        lines.append(f"""
declare i32 @{body}({PARAMETERS})
define i32 @{symbol(entry)}({PARAMETERS}) {{
  %status = call i32 @with_addresses(
    ptr @{body}, i32 {count}, ptr @twins, i32 {len(rows)}, {PARAMETERS}
  )
  ret i32 %status
}}""")
    return "\n".join(lines)
