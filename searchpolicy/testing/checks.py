"""Assertions for users' test suites."""

from __future__ import annotations

from ..errors import TuningError
from ..files import PathLike
from ..tasks.task import Task
from ..trials.verification import verify_state
from ..tuning.search_task import best_record


def assert_matches_naive(task: Task, log: PathLike) -> None:
    """Rebuild the task's best schedule in `log`, and compare every output with the naive build's.

    Raises AssertionError if they differ, and LogError if the log has no good record for the task.
    """
    state = best_record(task, log)[0].state
    try:
        verify_state(task, state)
    except TuningError as error:
        raise AssertionError(f"{error}\nThe schedule:\n{state}") from None
