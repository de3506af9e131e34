"""The final: who races, and which times go on record."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from statistics import fmean

from ..records.record import MeasureInput, Record, Seconds

FINALISTS = 6
_LARGEST_FIELD = 40
_CONTENDER_RATIO = 1.25

# Times programs in turns. It leaves out any that cannot run, and all if time is up.
Race = Callable[[list[MeasureInput]], dict[MeasureInput, list[float]]]


def run_final(leaders: list[Record], race: Race, slowdown: float, seconds: float) -> list[Record]:
    """Confirmed records for those that raced. `leaders` are fastest first.

    A log's best is its lowest time, so whatever has a lower one than the winner gets must race.
    """
    first = dict(leaders)
    steadiest = sorted(first, key=lambda measured: first[measured].steady_cost)[:FINALISTS]
    best = first[steadiest[0]].steady_cost
    field = [m for m in steadiest if first[m].steady_cost < _CONTENDER_RATIO * best]
    to_beat = best * slowdown
    room = min(max(int(seconds / (3 * to_beat + 2e-3)), FINALISTS), _LARGEST_FIELD)
    times: dict[MeasureInput, list[list[float]]] = {}
    for attempt in range(2):
        lucky = [m for m in first if first[m].mean_cost < to_beat and m not in (*field, *times)]
        if attempt and not 0 < len(lucky) <= room:
            break
        raced = race([*field, *lucky[:room]])
        if not raced:
            break
        for measured, costs in raced.items():
            times.setdefault(measured, []).append(costs)
        field = sorted(raced, key=lambda measured: fmean(raced[measured]))[:2]
        to_beat = fmean(raced[field[0]])
    if not times:
        return []

    winner, final = field[0], {measured: costs[-1] for measured, costs in times.items()}
    if any(fmean(final.get(m, first[m].costs)) < to_beat for m in first):
        # The machine has slowed down. The winner keeps its best time, or it would lose on paper.
        final[winner] = min([*times[winner], list(first[winner].costs)], key=fmean)
    records = []
    for measured, costs in final.items():
        result = copy.copy(first[measured])
        result.costs, result.confirmed = list(map(Seconds, costs)), True
        result.timestamp, result.slowdown, result.in_model = time.time(), slowdown, False
        records.append((measured, result))
    return records
