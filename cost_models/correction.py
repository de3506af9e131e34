"""The shipped correction of the CPU's estimate, which `benchmarks/cost_model.py` trains.

It is a sum of bumps around recorded stages, so it fades for stages that are unlike them all.
"""

from __future__ import annotations

import functools
from pathlib import Path

import msgspec
import numpy as np

from .analytic import CPU_FEATURES
from .coordinates import axes_of, over_stages, squared_distances
from .features import Features
from .gpu import Gpu
from .machine import Machine

SHIPPED = Path(__file__).with_name("correction.json")
FORMAT_VERSION = 1
LIMIT = 0.25  # Of the logarithm of a stage's factor.
_WIDTH = 4.0
_ELSEWHERE = 0.5  # Its weight on a CPU with more or fewer registers than the one that was timed.


class Correction(msgspec.Struct, dict=True):
    """Gives the logarithm of a factor on the estimate. Features that it does not list are free."""

    format: int
    vector_registers: int
    axes: list[str]
    centres: list[list[float]]
    heights: list[float]

    @functools.cached_property
    def _arrays(self) -> tuple[list[int], np.ndarray, np.ndarray]:
        columns = [*map(axes_of(CPU_FEATURES).index, self.axes)]
        return columns, np.array(self.centres, np.float32), np.array(self.heights, np.float32)

    def bumps(self, points: np.ndarray) -> np.ndarray:
        """From `stage_points`, how near each is to each centre."""
        columns, centres, _ = self._arrays
        return np.exp(squared_distances(points[..., columns], centres) / (-2 * _WIDTH**2))

    def __call__(
        self, features: Features, points: np.ndarray, machine: Machine | Gpu
    ) -> np.ndarray:
        if features.kind is not CPU_FEATURES or not isinstance(machine, Machine):
            return np.zeros(len(features))
        sums = np.einsum("scb,b->sc", self.bumps(points), self._arrays[2])
        weight = 1 if machine.vector_registers == self.vector_registers else _ELSEWHERE
        return weight * over_stages(features, LIMIT * np.tanh(sums / LIMIT))


@functools.cache
def shipped() -> Correction:
    return msgspec.json.decode(SHIPPED.read_bytes(), type=Correction)
