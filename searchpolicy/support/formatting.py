"""Times, speeds and failures as people read them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(items: Sequence[str], separator: str = ", ", most: int = 40) -> str:
    """The first `most` of the items, and the count of the rest."""
    more = [f"{len(items) - most} more"] if len(items) > most else []
    return separator.join([*items[:most], *more])


def printable(text: str) -> str:
    """Escape text from a file, if it could drive the terminal."""
    return text if text.isprintable() else ascii(text)


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.4g} {unit}"


def speed(flops: float, seconds: float) -> str:
    rate = f", {flops / seconds / 1e9:.4g} GFLOP/s" if flops > 0 else ""
    return duration(seconds) + rate


def failure_counts(failures: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in failures.items()) or "none"
