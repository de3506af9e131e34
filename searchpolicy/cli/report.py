"""What a command gives back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

DONE, FAILED, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130


@dataclass(frozen=True)
class Report:
    """`fields` are printed with `--json`, and `text` without. A `problem` goes to stderr."""

    fields: Mapping[str, Any]
    text: str
    status: int = DONE
    problem: str = ""


def table(rows: Mapping[str, object]) -> str:
    """Aligned lines, less the rows that have no value."""
    width = max(map(len, rows))
    return "".join(
        f"{name:<{width}}  {value}\n" for name, value in rows.items() if value not in (None, "")
    )
