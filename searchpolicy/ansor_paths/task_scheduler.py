"""Ansor's `task_scheduler` module."""

from searchpolicy.scheduling.callbacks import (
    LogEstimatedLatency,
    PrintTableInfo,
    TaskSchedulerCallback,
)
from searchpolicy.scheduling.task_scheduler import TaskScheduler

__all__ = ["LogEstimatedLatency", "PrintTableInfo", "TaskScheduler", "TaskSchedulerCallback"]
