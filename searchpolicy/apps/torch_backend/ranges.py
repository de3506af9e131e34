"""Choose the ranges of sizes that a library is built for, as Dynamo's mostly have no end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from searchpolicy.ir.definition.sizing import LARGEST_SIZE, MOST_SIZES

from .piece import Piece, Point

Ranges = tuple[range, ...]  # For each of a piece's symbols.
# A size gets room to grow fourfold, or to 64. The check runs at the end of the ranges, so tensors
# that are not small may grow only eightfold in all.
_ROOM, _LEAST_END, _GROWTH, _SMALL = 4, 64, 8, 1 << 20
_GROWTH_TO_BOUNDS, _SMALL_AT_BOUNDS = 64, 1 << 24  # Those of `mark_dynamic`, or of a guard.


def fixed_at(point: Point) -> Ranges:
    return tuple(range(value, value + 1) for value in point)


def contains(ranges: Ranges, point: Point) -> bool:
    return all(value in each for value, each in zip(point, ranges, strict=True))


def _allowed(piece: Piece) -> list[range]:
    """What Dynamo's guards let through."""
    found = []
    for symbol, example in zip(piece.symbols, piece.examples, strict=False):
        bounds = example.node.shape_env.bound_sympy(symbol)
        low = int(bounds.lower) if bounds.lower.is_Integer else 1
        high = int(bounds.upper) if bounds.upper.is_Integer else LARGEST_SIZE
        found.append(range(max(low, 1), min(high, LARGEST_SIZE) + 1))
    return found


def _ends(piece: Piece, point: Point, reached: Point, allowed: Sequence[range]) -> list[int]:
    volume = piece.volume(reached)
    ends = [r[-1] if r[-1] < LARGEST_SIZE else end for r, end in zip(allowed, reached, strict=True)]
    if piece.volume(tuple(ends)) > max(_GROWTH_TO_BOUNDS * volume, _SMALL_AT_BOUNDS):
        ends = [*reached]
    most = max(_GROWTH * piece.volume(tuple(ends)), _SMALL)
    # Each doubles in its turn, until it is long enough or the tensors would be too large.
    growing = [n for n in range(len(ends)) if reached[n] == point[n]]
    while growing:
        n = growing.pop(0)
        wider = [*ends[:n], min(1 << ends[n].bit_length(), allowed[n][-1]), *ends[n + 1 :]]
        if ends[n] < min(max(_ROOM * point[n], _LEAST_END), wider[n]):
            if piece.volume(tuple(wider)) <= most:
                ends = wider
                growing.append(n)
    return ends


def attempts(piece: Piece, point: Point, before: Ranges | None) -> Iterator[Ranges]:
    """Ranges that take in a call's sizes and the ranges `before`, the widest first."""
    allowed = _allowed(piece)
    if not 0 < len(point) <= MOST_SIZES or not contains(tuple(allowed), point):
        return
    pairs = [*zip(point, before or fixed_at(point), strict=True)]
    ends = _ends(piece, point, tuple(max(value, old[-1]) for value, old in pairs), allowed)
    # A graph may not run at the smallest sizes, as when a window is larger than its image.
    for starts in dict.fromkeys(
        [tuple(r[0] for r in allowed), tuple(min(v, r[0]) for v, r in pairs)]
    ):
        yield tuple(range(start, end + 1) for start, end in zip(starts, ends, strict=True))
