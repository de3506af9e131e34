"""Have Linux note which pages of this process are written, whoever writes them.

It takes userfaultfd's asynchronous write protection, of Linux 6.7. A write to a protected page goes
ahead with no signal and no handler, and only clears the page's mark.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import platform
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

PAGE = mmap.PAGESIZE
PAGEMAP_SCAN = 0xC0606610
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
_API, _USER_MODE_ONLY, _WP_UNPOPULATED, _WP_ASYNC = 0xAA, 1, 1 << 13, 1 << 15
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1
_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 2, 2
_FOUND = np.zeros(3, np.uint64)  # Where a scan puts the first written page. Nothing reads it.


def scans_of(runs: Sequence[range]) -> np.ndarray:
    """For each run of pages, a request that finds nothing only while all are still protected."""
    head, written = (96, _CHECK_WPASYNC), _PAGE_IS_WRITTEN
    tail = (0, _FOUND.ctypes.data, 1, 0, 0, written, 0, written)
    return np.array([(*head, run.start, run.stop, *tail) for run in runs], np.uint64)


def shared_memory() -> list[range]:
    """The addresses that another process, or another mapping, may write to."""
    with open("/proc/self/maps", "rb") as maps:
        ends = [line.split()[0].split(b"-") for line in maps if line.split()[1].endswith(b"s")]
    return [range(int(start, 16), int(stop, 16)) for start, stop in ends]


class Tracker:
    """The two files by which pages are protected and scanned. Raises OSError if it cannot work."""

    def __init__(self) -> None:
        self._faults = self.pagemap = -1
        if sys.platform != "linux" or platform.machine() not in _USERFAULTFD:
            raise OSError("This system has no userfaultfd.")
        number, flags = _USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY
        try:
            if (faults := ctypes.CDLL(None).syscall(number, flags)) < 0:
                raise OSError("userfaultfd was refused.")
            self._faults = faults
            fcntl.ioctl(
                faults, _UFFDIO_API, struct.pack("3Q", _API, _WP_UNPOPULATED | _WP_ASYNC, 0)
            )
            self.pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
            self._require_working()
        except OSError:
            self.close()
            raise

    def _require_working(self) -> None:
        """An emulator may accept every request, and follow none."""
        with mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE) as page:
            page[0], start = 1, ctypes.addressof(ctypes.c_char.from_buffer(page))
            run = range(start, start + PAGE)
            is_clean = self.protect(run) and not self._is_written(run)
            page[0] = 2
            if not (is_clean and self._is_written(run)):
                raise OSError("Writes to protected pages do not show.")

    def _is_written(self, run: range) -> bool:
        return bool(fcntl.ioctl(self.pagemap, PAGEMAP_SCAN, bytearray(scans_of([run]).tobytes())))

    def protect(self, run: range) -> bool:
        """Mark whole pages as not written. Returns whether it could."""
        where = struct.pack("2Q", run.start, len(run))
        with suppress(OSError):
            fcntl.ioctl(
                self._faults, _UFFDIO_REGISTER, where + struct.pack("2Q", _REGISTER_MODE_WP, 0)
            )
            fcntl.ioctl(
                self._faults, _UFFDIO_WRITEPROTECT, where + struct.pack("Q", _WRITEPROTECT_MODE_WP)
            )
            return True
        return False

    def close(self) -> None:
        for file in {self._faults, self.pagemap} - {-1}:
            os.close(file)
        self._faults = self.pagemap = -1
