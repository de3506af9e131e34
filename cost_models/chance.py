"""The baseline that knows nothing."""

from __future__ import annotations

import numpy as np


class RandomScores:
    def __init__(self, seed: int | None = None) -> None:
        self._rng = np.random.default_rng(seed)

    def scores(self, count: int) -> np.ndarray:
        return self._rng.random(count)
