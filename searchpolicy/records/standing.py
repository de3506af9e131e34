"""Which of the results for one schedule holds."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

from measure.outcome import MeasureErrorNo

from .record import MeasureResult, Record, schedule_key

Item = TypeVar("Item")


def surviving(entries: Iterable[tuple[Hashable, MeasureResult, float, Item]]) -> list[Item]:
    """Of each schedule's items, the best good one, unless it failed later or was ever wrong.

    An entry is a schedule, a result, its cost and the item, in the order measured.
    """
    kept: dict[Hashable, tuple[tuple[int, float], Item]] = {}
    wrong = set()
    for key, result, cost, item in entries:
        if result.error_no == MeasureErrorNo.WRONG_ANSWER:
            wrong.add(key)
        if not result.is_good:
            is_measured = key in kept and not kept[key][0][0]
            if key in wrong or not (result.estimate and is_measured):
                kept.pop(key, None)
        elif key not in wrong and (key not in kept or (result.standing, cost) < kept[key][0]):
            kept[key] = ((result.standing, cost), item)
    return [item for _, item in kept.values()]


def standing(records: Iterable[Record]) -> list[Record]:
    return surviving((schedule_key(r[0]), r[1], r[1].mean_cost, r) for r in records)
