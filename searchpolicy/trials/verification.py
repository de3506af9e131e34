"""Build a schedule afresh, and check it as a winner is checked."""

from __future__ import annotations

import math

from ..errors import TuningError
from ..records.record import MeasureInput
from ..schedule.state_object import StateObject
from ..tasks.task import Task
from .builder import LocalBuilder, ProgramBuilder
from .checker import Verdict, checker_for
from .runner import remove_files

_BUILD_TIMEOUT = 120


def verify_state(
    task: Task,
    state: StateObject,
    against_naive: bool = True,
    deadline: float = math.inf,
    builder: ProgramBuilder | None = None,
) -> Verdict:
    """Raises TuningError unless the kernel is right. `deadline` only bounds the naive build."""
    checker = checker_for(task)
    (built,) = (builder or LocalBuilder(_BUILD_TIMEOUT, 1)).build([MeasureInput(task, state)], 0)
    if built.error_no:
        raise TuningError(f"The schedule does not build: {built.error_msg}")
    try:
        return checker.verify(built.filename, against_naive, deadline)
    finally:
        remove_files([built])
