"""From a record's description of a task back to the task."""

from __future__ import annotations

from typing import TypeVar

from ..errors import LogError
from ..tasks.task import Task
from .record import LoggedTask

SomeTask = TypeVar("SomeTask", bound=Task)


def recover_task(logged: LoggedTask, kind: type[SomeTask]) -> SomeTask:
    """Raises RegistryError if the workload is not registered, and LogError if it has changed."""
    task = kind(
        workload_key=logged.workload_key,
        target=logged.target,
        hardware_params=logged.hardware_params,
        layout_rewrite_option=logged.layout_rewrite_option,
        task_inputs=list(logged.task_input_names),
    )
    if logged.definition_hash not in (None, task.definition_hash):
        raise LogError(f"The record is for another definition of {logged.workload_key}.")
    return task
