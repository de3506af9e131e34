"""What became of a program."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum


class MeasureErrorNo(IntEnum):
    """Ansor's numbers for the ways in which a trial fails."""

    NO_ERROR = 0
    INSTANTIATION_ERROR = 1
    COMPILE_HOST = 2
    COMPILE_DEVICE = 3
    RUNTIME_DEVICE = 4
    WRONG_ANSWER = 5
    BUILD_TIMEOUT = 6
    RUN_TIMEOUT = 7
    UNKNOWN_ERROR = 8


@dataclass(frozen=True)
class Outcome:
    """The result of a build, which leaves a file at `path`, or of a run, with its `costs`."""

    error: MeasureErrorNo = MeasureErrorNo.NO_ERROR
    message: str = ""
    seconds: float = 0.0
    path: str = ""
    costs: tuple[float, ...] = ()
    probe_seconds: float = 0.0  # Of a known kernel that was timed in turns with this one.
    is_partly_checked: bool = False  # It was too slow to win, and was spared some test cases.
    resources: dict[str, int] = field(default_factory=dict)  # Such as a CUDA kernel's registers.


class Failure(Exception):
    """Raised inside a worker to report a program's fault."""

    def __init__(self, error: MeasureErrorNo, message: str) -> None:
        super().__init__(message)
        self.error = error
