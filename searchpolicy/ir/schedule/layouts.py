"""The layout of a pack, apart from any schedule.

Each index of a tensor is written in digits, and the pack has one dimension for each digit. A layout
lists them in the pack's order, as pairs of a dimension and an extent. So `0:8,1:256,0:16` cuts a
128×256 matrix into 8 panels of 16 rows, and stores each panel column by column.

Weights in Winograd's form are no rearrangement. Their layout, such as `winograd:16,4,4,52071`, has
the lengths of a panel and of a tile, and a digest of the stages that make the pack.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby
from math import prod

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import Expr, Tensor, Var
from searchpolicy.support.errors import ScheduleError

Layout = tuple[tuple[int, int], ...]  # With no digits, the tensor as it comes.
PLAIN_TEXT = "plain"
WINOGRAD = -1  # In place of a dimension.
_MOST_DIGITS, _MOST_PADDING = 32, 64


def is_winograd(layout: Layout) -> bool:
    return {dimension for dimension, _ in layout} == {WINOGRAD}


def layout_text(layout: Layout) -> str:
    if is_winograd(layout):
        return f"winograd:{','.join(str(number) for _, number in layout)}"
    return ",".join(f"{dimension}:{extent}" for dimension, extent in layout) or PLAIN_TEXT


def parse_layout(text: str) -> Layout:
    bare, pair = "".join(str(text)[:1000].split()).lower(), r"([0-9]{1,2}):([0-9]{1,12})"
    if re.fullmatch(r"winograd:[0-9]{1,12}(,[0-9]{1,12}){2,3}", bare):
        return tuple((WINOGRAD, int(number)) for number in re.findall("[0-9]+", bare))
    if bare != PLAIN_TEXT and not re.fullmatch(f"{pair}(,{pair})*", bare):
        raise ScheduleError(
            f"{text!r:.80} is not a layout, such as '0:8,1:256,0:16' or {PLAIN_TEXT!r}. "
            "A kernel's `layouts` gives its own."
        )
    return tuple((int(dimension), int(extent)) for dimension, extent in re.findall(pair, bare))


def require_covers(layout: Layout, tensor: Tensor) -> None:
    """Refuse a layout that leaves out elements of `tensor`, or pads it out of all proportion."""
    covered = [prod(n for d, n in layout if d == dim) for dim in range(len(tensor.shape))]
    is_sound = all(0 <= dimension < len(covered) and extent > 0 for dimension, extent in layout)
    is_modest = len(layout) <= _MOST_DIGITS and prod(covered) <= _MOST_PADDING * tensor.size + 4096
    if not (is_sound and is_modest and all(map(int.__ge__, covered, tensor.shape))):
        raise ScheduleError(
            f"The layout {layout_text(layout):.200} is not one of {tensor.name}, "
            f"which has the shape {list(tensor.shape)}."
        )


def in_whole_panels(layout: Layout) -> Layout:
    """A layout with the same innermost digits, in which a panel is all in one piece.

    It suits any blocking of the sum, and loops need no division to find their panel.

        1:2,0:12,1:24,0:256,1:2,1:8   ->   1:48,0:3072,1:2,1:8
    """
    runs = [[*digits] for _, digits in groupby(layout, key=lambda digit: digit[0])]
    panels = [n for n, run in enumerate(runs) if run[0][0] == layout[0][0]]
    if len(panels) < 2:
        return layout
    order = sorted(range(panels[-1]), key=lambda n: n not in panels)
    outer = groupby((digit for n in order for digit in runs[n]), key=lambda digit: digit[0])
    merged = ((dimension, prod(n for _, n in digits)) for dimension, digits in outer)
    return (*merged, *(digit for run in runs[panels[-1] :] for digit in run))


def indices_of(layout: Layout, digits: Sequence[Expr], rank: int) -> tuple[Expr, ...]:
    """The tensor's indices, given those of its pack."""
    indices = [Affine()] * rank
    for (dimension, extent), digit in zip(layout, digits, strict=True):
        indices[dimension] = indices[dimension] * extent + Affine.of(digit)
    return tuple(index.expr() for index in indices)


def digits_of(layout: Layout, indices: Sequence[Expr]) -> tuple[Expr, ...]:
    """The pack's indices, given the tensor's. One past the end makes its first digit too large."""
    left, digits = [*map(Affine.of, indices)], []
    for n, (dimension, extent) in reversed(list(enumerate(layout))):
        digit = left[dimension]
        if any(earlier == dimension for earlier, _ in layout[:n]):
            left[dimension], digit = digit.divide(extent)
        digits.append(digit.expr())
    return tuple(digits[::-1])


def layout_of(indices: Sequence[Expr], pieces: Sequence[Var]) -> Layout | None:
    """The layout in which the `pieces` are the digits of these indices, if there is one."""
    sums = [*map(Affine.of, indices)]
    owners = [next((d for d, index in enumerate(sums) if index.factor(p)), -1) for p in pieces]
    layout = tuple((owner, piece.extent) for owner, piece in zip(owners, pieces, strict=True))
    rebuilt = map(Affine.of, indices_of(layout, pieces, len(sums))) if sums else ()
    is_same = all((a - b) == Affine() for a, b in zip(sums, rebuilt, strict=True))
    return layout if layout and is_same and -1 not in owners else None
