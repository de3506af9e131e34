"""Find the schedules that did best on similar shapes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from ..records.record import Record
from ..records.selection import standing
from ..schedule.state_object import StateObject
from ..tasks.task import Task

_SHAPES, _A_SHAPE = 8, 2


def _sizes(workload_key: str) -> list[int]:
    """The whole numbers among a key's arguments."""
    try:
        arguments = json.dumps(json.loads(workload_key)[1:])
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    return [int(size) for size in re.findall(r"(?<![\w.])[0-9]{1,18}(?![\w.])", arguments)]


def similar_schedules(task: Task, records: Iterable[Record]) -> list[StateObject]:
    """The best few of each other workload with as many sizes as the task, the nearest first.

    They have only their steps, which may turn out not to fit the task.
    """
    own = _sizes(task.workload_key)
    by_workload: dict[Any, list[Record]] = {}
    for record in sorted(standing(records), key=lambda record: record[1].merit):
        logged = record[0].task
        if logged.definition_hash != task.definition_hash and not record[1].estimate:
            by_workload.setdefault((logged.workload_key, logged.definition_hash), []).append(record)
    distances = {
        key: sum(abs(math.log((a + 1) / (b + 1))) for a, b in zip(own, sizes, strict=True))
        for key in by_workload
        if len(sizes := _sizes(key[0])) == len(own)
    }
    nearest = sorted(distances, key=distances.__getitem__)[:_SHAPES]
    return [measured.state for key in nearest for measured, _ in by_workload[key][:_A_SHAPE]]
