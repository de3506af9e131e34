"""A Gaussian process over the errors of an estimate. It suits few and noisy trials.

Unlike trees, it knows where it knows nothing, so a search can try what is unlike all its trials.
"""

from __future__ import annotations

import numpy as np

from .coordinates import product, squared_distances

# All are of the logarithm of a time, and were chosen for the likelihood of recorded timings.
_SPREAD, _REACH = 0.17, 3.0  # How far errors differ, and over what distance.
_NOISE, _ROUGHNESS, _MOST_NOISE = 0.02, 0.25, 0.25
_SHARED = 0.5  # The part of the errors' variance that all tasks have in common.


def covariance(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """That of the errors of one task's candidates."""
    return np.asarray(_SPREAD**2 * np.exp(np.sqrt(squared_distances(points, others)) / -_REACH))


def noise_variance(over_best: np.ndarray) -> np.ndarray:
    """Slow programs are slow for reasons of their own, which say little of the fast ones."""
    return np.asarray(_NOISE**2 + np.minimum(_ROUGHNESS * np.log(over_best), _MOST_NOISE) ** 2)


class Process:
    """What some trials say about the errors of one task's candidates.

    `errors` are logarithms of measured over estimated time, and `over_best` is each time over its
    task's best. `tasks` numbers the tasks, with 0 for the one to predict.
    """

    def __init__(
        self, points: np.ndarray, errors: np.ndarray, over_best: np.ndarray, tasks: np.ndarray
    ) -> None:
        is_same, self._points = tasks[:, None] == tasks, points
        self._is_own = tasks == 0
        self._likeness = np.where(self._is_own, 1, _SHARED).astype(np.float32)
        known = covariance(points, points) * np.where(is_same, 1, _SHARED)
        # Each task has an offset of its own, of which nothing is known ahead.
        inverse = np.linalg.inv(known + is_same + np.diag(noise_variance(over_best)))
        self._mean = float(errors[self._is_own].mean() if self._is_own.any() else errors.mean())
        self._weights = inverse @ (errors - self._mean)
        self._inverse = inverse

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The expected errors, and their standard deviations: 0 before the task's first trial."""
        near = covariance(points, self._points) * self._likeness + self._is_own.astype(np.float64)
        errors = self._mean + np.einsum("cn,n->c", near, self._weights)
        if not self._is_own.any():
            return errors, np.zeros(len(points))
        explained = np.einsum("cn,cn->c", product(near, self._inverse), near)
        return errors, np.sqrt(np.maximum(1 + _SPREAD**2 - explained, 0))
