"""Follow the machine's speed, which on a shared host varies more than good kernels differ."""

from __future__ import annotations

import math
import shutil
import weakref
from pathlib import Path

from measure.workers import scratch_path

# A new best kernel becomes the anchor if it is this much faster than the old one.
_ANCHOR_GAIN = 0.9


class KeptFile:
    """A copy of a built kernel that lasts as long as this object."""

    def __init__(self, original: str) -> None:
        path = scratch_path(Path(original).suffix)
        shutil.copyfile(original, path)
        self.path = str(path)
        weakref.finalize(self, path.unlink, missing_ok=True)


class Pace:
    """One good kernel of a task, the anchor, is timed again beside each contender."""

    def __init__(self) -> None:
        self.slowdown = 1.0
        self._anchor: KeptFile | None = None
        self._anchor_cost = self._best_cost = math.inf  # Both with the slowdown taken out.

    @property
    def anchor(self) -> KeptFile | None:
        return self._anchor if self._anchor and Path(self._anchor.path).exists() else None

    @property
    def best(self) -> float:
        """The time that the best kernel would take now."""
        return self._best_cost * self.slowdown

    def note(self, path: str, seconds: float, anchor_seconds: float) -> None:
        if anchor_seconds:
            self.slowdown = anchor_seconds / self._anchor_cost
        cost = seconds / self.slowdown
        self._best_cost = min(self._best_cost, cost)
        if 0 < cost < _ANCHOR_GAIN * self._anchor_cost:
            self._anchor, self._anchor_cost = KeptFile(path), cost
