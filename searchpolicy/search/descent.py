"""Measured descent: try one change at a time to a good schedule, and move only on a real gain."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..schedule.state_object import StateObject

# Samples of two schedules, taken in turns, or None if they cannot be had.
Duel = Callable[[StateObject, StateObject], Sequence[Sequence[float]] | None]

_SIGNIFICANCE = 0.05
_STARTS = 4  # Only so many of the fastest schedules are worth descending from.
_ROUNDS_A_CENTRE = 2
_CLEAR_GAIN = 0.85  # Noise does not explain this much.


def is_faster(challenger: Sequence[float], holder: Sequence[float]) -> bool:
    """A one-sided t-test of samples that were taken in pairs."""
    from scipy.special import stdtr  # scipy.stats would take most of a second to import.

    gains = np.log(holder) - np.log(challenger)
    if len(gains) < 3 or not gains.std():
        return bool(gains.mean() > 0)
    statistic = gains.mean() / gains.std(ddof=1) * np.sqrt(len(gains))
    return bool(stdtr(len(gains) - 1, -statistic) < _SIGNIFICANCE)


class Descent:
    def __init__(self) -> None:
        self._centre: StateObject | None = None
        self._exhausted: set[StateObject] = set()
        self._stale = 0

    def centre(self, fastest: Sequence[StateObject]) -> StateObject | None:
        """The schedule whose neighbours come next. `fastest` are those measured, best first."""
        if self._centre not in fastest[: 2 * _STARTS]:
            self._move(next((s for s in fastest[:_STARTS] if s not in self._exhausted), None))
        return self._centre

    def _move(self, centre: StateObject | None) -> None:
        self._centre, self._stale = centre, 0

    def review(
        self, times: dict[StateObject, float], new: Sequence[StateObject], duel: Duel
    ) -> None:
        """`times` are those of the fastest schedules, and `new` were measured in this round."""
        centre = self._centre
        if centre is None or centre not in times:
            return
        best = min((state for state in new if state in times), key=times.__getitem__, default=None)
        if best is not None and times[best] < times[centre]:
            clear = times[best] < _CLEAR_GAIN * times[centre]
            if clear or not (samples := duel(best, centre)) or is_faster(*samples):
                self._move(best)
                return
            self._exhausted.add(best)
        self._stale += 1
        if self._stale >= _ROUNDS_A_CENTRE:
            self._exhausted.add(centre)
            self._move(None)
