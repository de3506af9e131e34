"""The formats in which a matrix of weights can be stored, and rounding to them.

In `int8` and `int4`, each run of 32 weights along a row shares a bfloat16 scale. A weight is its
code times that scale, which float32 holds exactly. Rounding a second time changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

FORMATS = ("int4", "int8", "bfloat16")  # Narrowest first.
GROUP = 32
# The code that a group's largest weight gets, and the range of codes.
_CODES = {"int4": (-8, -8, 7), "int8": (127, -127, 127)}
_CHUNK = 1 << 18  # Elements at a time, so that the steps between stay in cache.


def _chunks(matrix: np.ndarray) -> Iterator[slice]:
    step = max(_CHUNK // matrix.shape[1], 1)
    return (slice(start, start + step) for start in range(0, len(matrix), step))


@dataclass(frozen=True)
class Stored:
    """A matrix in the format `name`. It has a code for each weight, and a scale for each group."""

    name: str
    codes: np.ndarray
    scales: np.ndarray | None = None

    def values(self, rows: slice = slice(None)) -> np.ndarray:
        values = self.codes[rows].astype(np.float32)
        if self.scales is not None:
            groups = values.reshape(len(values), -1, GROUP)
            groups *= self.scales[rows].astype(np.float32)[..., None]
        return values

    def holds(self, matrix: np.ndarray) -> bool:
        """Whether it has the very values of `matrix`."""
        return all(np.array_equal(self.values(rows), matrix[rows]) for rows in _chunks(matrix))


def encoded(matrix: np.ndarray, name: str) -> Stored:
    """A float32 matrix, rounded to a format. For integers, its rows must be whole groups."""
    if name == "bfloat16":
        return Stored(name, matrix.astype(ml_dtypes.bfloat16))
    extreme, low, high = _CODES[name]
    codes = np.empty(matrix.shape, np.int8)
    scales = np.empty((len(matrix), matrix.shape[1] // GROUP), ml_dtypes.bfloat16)
    for rows in _chunks(matrix):
        groups = np.ascontiguousarray(matrix[rows]).reshape(-1, GROUP)
        peaks = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1)
        scale = (peaks / extreme).astype(ml_dtypes.bfloat16)
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(groups / scale.astype(np.float32), copy=False)
        codes[rows] = np.rint(steps).clip(low, high).reshape(-1, matrix.shape[1])
        scales[rows] = scale.reshape(-1, scales.shape[1])
    return Stored(name, codes, scales)
