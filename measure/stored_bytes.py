"""Large arrays of bytes that stay in their .npz file, so that a check takes less memory."""

from __future__ import annotations

import os
import struct
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_LEAST_LEFT = 8 << 20  # Smaller arrays are read, as comparing with them is then quicker.
_PART = 1 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields that follow.


class StoredBytes:
    """`size` bytes at `offset` in a file, which may be deleted meanwhile."""

    def __init__(self, path: str | Path, offset: int, size: int) -> None:
        self._file, self._offset, self.size = os.open(path, os.O_RDONLY), offset, size
        weakref.finalize(self, os.close, self._file)

    def _parts(self) -> Iterator[tuple[slice, np.ndarray]]:
        buffer = np.empty(_PART, np.uint8)
        for start in range(0, self.size, _PART):
            part = buffer[: self.size - start]
            if os.preadv(self._file, [part.data], self._offset + start) != part.size:
                raise OSError("a file of test cases was cut short")
            yield slice(start, start + part.size), part

    def copy_into(self, target: np.ndarray) -> None:
        for place, part in self._parts():
            target[place] = part

    def are_in(self, data: np.ndarray) -> bool:
        return all(np.array_equal(data[place], part) for place, part in self._parts())

    def mapped(self) -> np.ndarray:
        """A read-only array, which takes memory only once it is read."""
        with open(self._file, "rb", closefd=False) as file:
            return np.asarray(np.memmap(file, np.uint8, "r", self._offset, (self.size,)))


def large_arrays(path: str | Path) -> dict[str, StoredBytes]:
    """By key, the large arrays of uint8 in a file that `np.savez` wrote."""
    found = {}
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        for entry in (each for each in archive.infolist() if each.file_size >= _LEAST_LEFT):
            file.seek(entry.header_offset)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            if dtype == np.uint8 and len(shape) == 1:
                found[entry.filename.removesuffix(".npy")] = StoredBytes(path, file.tell(), *shape)
    return found
