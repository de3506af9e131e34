"""Span: evenly spaced positions along an axis, as a `range` whose ends may vary."""

from __future__ import annotations

from dataclasses import dataclass

from searchpolicy.ir.definition.dims import Dim, Extent, fixed, largest, least, most


@dataclass(frozen=True)
class Span:
    """The `count` positions from `start` on, which are `step` apart."""

    start: Extent
    count: Extent
    step: int = 1

    @staticmethod
    def of(positions: range | Span) -> Span:
        if isinstance(positions, Span):
            return positions
        return Span(positions.start, len(positions), positions.step)

    @staticmethod
    def between(start: Extent, stop: Extent, step: int = 1) -> Span:
        """As `range(start, stop, step)`."""
        distance = stop - start if step > 0 else start - stop
        return Span(start, most((distance + abs(step) - 1) // abs(step), 0), step)

    @staticmethod
    def of_slice(size: Extent, start: Extent | None, stop: Extent | None, step: int = 1) -> Span:
        """As `range(size)[start:stop:step]`. Raises NotFixed for an end whose sign may change."""
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def inside(end: Extent | None, default: Extent) -> Extent:
            if end is None:
                return default
            if not isinstance(end, Dim) and abs(end) > largest(size):
                return high if end > 0 else low
            return most(end + size, low) if end < 0 else least(end, high)

        first, last = (low, high) if step > 0 else (high, low)
        found = Span.between(inside(start, first), inside(stop, last), step)
        return Span(found.start, 1) if found.count == 1 else found

    def as_slice(self) -> slice:
        """For NumPy. Raises NotFixed if it varies."""
        stop = fixed(self.start + self.count * self.step)
        return slice(fixed(self.start), stop if stop >= 0 else None, self.step)
