"""Tell when more searching is unlikely to pay."""

from __future__ import annotations

import math
from collections.abc import Sequence

from searchpolicy.trials.candidate import Candidate
from searchpolicy.trials.roofline import Roofline

_NEAR_LIMIT = {"arithmetic": 0.95, "memory": 0.97}
_LEAST_TRIALS = 16
_GAIN = 0.985  # A smaller one may be noise.
_PATIENCE = 128


class Stopping:
    """Ends a search whose best has long stood still, or is near a limit of the `roofline`."""

    def __init__(self, roofline: Roofline | None) -> None:
        self._roofline = roofline
        self._cost, self._gained_at = math.inf, 0
        self._near: set[str] = set()  # It takes two rounds in a row.

    def reason(self, leaders: Sequence[Candidate], trials: int) -> str:
        """Why to stop after so many trials, or ""."""
        if not leaders:
            return ""
        best = min(leaders, key=lambda candidate: candidate.result.steady_cost)
        if best.result.steady_cost < _GAIN * self._cost:
            self._cost, self._gained_at = best.result.steady_cost, trials
        if trials - self._gained_at >= max(_PATIENCE, self._gained_at):
            return f"The last {trials - self._gained_at} trials brought no real gain."
        if self._roofline and best.library and trials >= _LEAST_TRIALS:
            shares, before = self._roofline.shares(best.library.path), self._near
            self._near = {name for name in shares if shares[name] >= _NEAR_LIMIT[name]}
            if any(leader.is_rewritten for leader in leaders):
                self._near.discard("arithmetic")
            if limits := self._near & before:
                return f"The best kernel is near the limit of this machine's {min(limits)}."
        return ""
