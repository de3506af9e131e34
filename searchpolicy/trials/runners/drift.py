"""Follow the machine's speed, which on a shared host varies more than good kernels differ."""

from __future__ import annotations

import math
import shutil
from pathlib import Path

from measure.workers import scratch_path_for

# A new best kernel becomes the probe if it is this much faster than the old one.
_PROBE_GAIN = 0.9


class KeptFile:
    """A copy of a built kernel that lasts as long as this object."""

    def __init__(self, original: str) -> None:
        self.path = str(scratch_path_for(self, Path(original).suffix))
        shutil.copyfile(original, self.path)


class Drift:
    """Tracks the device's `slowdown` by timing one good kernel, the probe, beside fast trials."""

    def __init__(self) -> None:
        self.slowdown = 1.0
        self.lowest = math.inf  # Of the times as they were taken, by which a log ranks.
        self._probe: KeptFile | None = None
        self._probe_cost = self._best_cost = math.inf  # Both with the slowdown taken out.

    @property
    def probe(self) -> KeptFile | None:
        return self._probe if self._probe and Path(self._probe.path).exists() else None

    @property
    def best(self) -> float:
        """The time that the best kernel would take now."""
        return self._best_cost * self.slowdown

    def note(self, path: str, seconds: float, probe_seconds: float) -> None:
        """Take in a kernel's time, and the probe's beside it, which is 0 if it was not run."""
        if probe_seconds:
            self.slowdown = probe_seconds / self._probe_cost
        cost, self.lowest = seconds / self.slowdown, min(self.lowest, seconds)
        self._best_cost = min(self._best_cost, cost)
        if 0 < cost < _PROBE_GAIN * self._probe_cost:
            self._probe, self._probe_cost = KeptFile(path), cost
