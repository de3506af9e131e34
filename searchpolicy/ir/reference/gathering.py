"""Index an array as NumPy does, but by strides where the indices are evenly spaced."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .arithmetic import Array

_FEWEST_FOR_STRIDES = 1 << 14


def gathered(data: Array, indices: tuple[Array, ...]) -> Array:
    """`data[indices]`, for indices that are all in range. It may be a view."""
    grid = np.broadcast(0, *indices)
    if grid.size < max(_FEWEST_FOR_STRIDES, 4 * sum(index.size for index in indices)):
        return np.asarray(data[indices])
    strides = np.zeros(grid.ndim, np.int64)
    for index, stride in zip(indices, data.strides, strict=True):
        if (steps := _steps(index)) is None:
            return np.asarray(data[indices])
        strides[grid.ndim - index.ndim :] += steps * stride
    corner = data[tuple(slice(index.flat[0], None) for index in indices)]
    return np.ascontiguousarray(as_strided(corner, grid.shape, strides.tolist(), writeable=False))


def _steps(index: Array) -> Array | None:
    """What a step along each axis adds, or None if that is not the same everywhere."""
    steps = np.zeros(index.ndim, np.int64)
    for axis, extent in enumerate(index.shape):
        if extent > 1:
            differences = np.diff(index, axis=axis)
            steps[axis] = differences.flat[0]
            if (differences != steps[axis]).any():
                return None
    return steps
