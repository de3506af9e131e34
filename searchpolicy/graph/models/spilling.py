"""Keep a check's large arrays on the disk while the model is tuned and built."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import overload

import numpy as np

from measure.errors import machine_errors
from measure.workers import scratch_path_for

_MOST_HELD = 16 << 20  # Bytes.


class _OnDisk(Sequence[np.ndarray]):
    """Arrays in a file. Each is read anew when it is asked for."""

    @machine_errors()
    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._path = scratch_path_for(self, ".bin")
        self._kinds = [(data.shape, data.dtype) for data in arrays]
        self._offsets = [*accumulate((data.nbytes for data in arrays), initial=0)][:-1]
        with open(self._path, "wb") as file:
            for data in arrays:
                file.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)

    def __len__(self) -> int:
        return len(self._kinds)

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...

    @overload
    def __getitem__(self, index: slice) -> list[np.ndarray]: ...

    def __getitem__(self, index: int | slice) -> np.ndarray | list[np.ndarray]:
        if isinstance(index, slice):
            return [self[n] for n in range(len(self))[index]]
        (shape, dtype), offset = self._kinds[index], self._offsets[index]
        data = np.fromfile(self._path, np.uint8, prod(shape) * dtype.itemsize, offset=offset)
        return data.view(dtype).reshape(shape)


def spilled(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The same arrays, which take no memory if they are large."""
    return _OnDisk(arrays) if sum(data.nbytes for data in arrays) > _MOST_HELD else arrays
