"""Read sizes that are written as text, such as `past + seq`, or a shape such as `1x3x32*hx32*w`."""

from __future__ import annotations

import re
from collections.abc import Mapping

from searchpolicy.ir.definition.dims import Extent, NotFixed

_LONGEST = 1000  # In characters.
_MOST_FACTORS = 8  # A product of many sums has too many terms to multiply out.


class _Scanner:
    """A name may have any characters, `x` among them, so the longest known one is taken."""

    def __init__(self, text: str, names: Mapping[str, Extent]) -> None:
        if len(text) > _LONGEST or text.count("(") > _MOST_FACTORS:
            raise ValueError
        self.rest, self._names = text.strip(), names

    def takes(self, *words: str) -> str:
        word = next((word for word in words if word and self.rest.startswith(word)), "")
        self.rest = self.rest[len(word) :].lstrip()
        return word

    def _factor(self) -> Extent:
        if name := self.takes(*sorted(self._names, key=len, reverse=True)):
            return self._names[name]
        if digits := re.match("[0-9]{1,18}", self.rest):
            return int(self.takes(digits[0]))
        if not self.takes("("):
            raise ValueError
        inner = self.sum()
        if not self.takes(")"):
            raise ValueError
        return inner

    def _product(self) -> Extent:
        value = self._factor()
        while sign := self.takes("*", "//"):
            value = value * self._factor() if sign == "*" else value // self._factor()
        return value

    def sum(self) -> Extent:
        value = self._product()
        while sign := self.takes("+", "-"):
            value = value + self._product() if sign == "+" else value - self._product()
        return value


def read_shape(text: str, names: Mapping[str, Extent]) -> list[Extent] | None:
    """The formulas of these names that `x` or commas divide, or None if the text is no such."""
    try:
        scanner = _Scanner(text, names)
        found = [scanner.sum()]
        while scanner.takes("x", ",") and scanner.rest:
            found.append(scanner.sum())
    except (ValueError, ZeroDivisionError, NotFixed):
        return None
    return None if scanner.rest else found


def read_size(text: str, names: Mapping[str, Extent]) -> Extent | None:
    found = read_shape(text, names)
    return found[0] if found and len(found) == 1 else None
