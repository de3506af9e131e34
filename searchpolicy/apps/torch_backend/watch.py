"""Watch: tell on each call whether some memory has changed, without reading most of it.

Checksums decide. Where Linux can show that no page was written, only the partial pages at the ends
are summed, which they share with other data.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from ctypes import CFUNCTYPE, c_int32, c_int64, c_uint, c_void_p
from pathlib import Path
from string import Template

import numpy as np

from measure import openmp, pool
from measure.parts import PARAMETERS, symbol

from . import pages
from .pages import PAGE

_PIECE = 1 << 18  # What one thread sums at a time.
_FEWEST_PAGES = 3  # Fewer are summed sooner than they are scanned.
_GOLDEN = 0x9E3779B97F4A7C15
_Sum = CFUNCTYPE(None, c_void_p)
_IsUntouched = CFUNCTYPE(c_int32, c_int32, c_void_p, c_int64, c_void_p, c_int64)
_Parallel = CFUNCTYPE(None, c_void_p, c_void_p, c_uint, c_uint)

_lock = threading.RLock()
_watches: weakref.WeakSet[Watch] = weakref.WeakSet()


def _keys(*multiples: int) -> str:
    return f"<{', '.join(f'i64 {n * _GOLDEN % 2**64 - 2**63}' for n in multiples)}>"


@functools.cache
def _code() -> tuple[int, Callable[..., int]]:
    """The address of `sum_pieces`, and the function `is_untouched`."""
    text = Template(Path(__file__).with_suffix(".ll").read_text()).substitute(
        FIRST_KEYS=_keys(1, 2, 3, 4),
        KEY_STEP=_keys(5, 5, 5, 5),
        PAGEMAP_SCAN=pages.PAGEMAP_SCAN,
        ADDRESSES=symbol("addresses"),
        PARAMETERS=PARAMETERS,
    )
    answers = (ctypes.c_size_t * 2)()
    pool.resident(text)["addresses"](c_void_p(ctypes.addressof(answers)))
    return answers[0], _IsUntouched(answers[1])


@functools.cache
def tracker() -> pages.Tracker | None:
    """None where every byte must be summed, as on an old Linux or under a filter of its calls."""
    try:
        return pages.Tracker()
    except OSError:
        return None


def _pieces(spans: Sequence[range]) -> np.ndarray:
    """Rows of an address, a length, and room for a checksum."""
    rows = [(at, min(_PIECE, span.stop - at), 0, 0) for span in spans for at in span[::_PIECE]]
    return np.array(rows, np.uint64).reshape(-1, 4)


def _summed(pieces: np.ndarray) -> np.ndarray:
    """A copy with their checksums, found on torch's threads."""
    pieces, (work, _) = pieces.copy(), _code()
    job = (c_int64 * 3)(pieces.ctypes.data, len(pieces), 0)
    if pieces[:, 1].sum() > _PIECE and (runtime := openmp.usable_runtime()):
        _Parallel(runtime.functions["GOMP_parallel"])(work, job, 0, 0)
    else:
        _Sum(work)(job)
    return pieces


def checksums(spans: Sequence[range]) -> list[bytes]:
    """For each span of addresses, a value that changes with its place or its contents."""
    ends = np.cumsum([len(span[::_PIECE]) for span in spans])
    return [part.tobytes() for part in np.split(_summed(_pieces(spans)), ends)[:-1]]


def _whole_pages(span: range) -> range:
    return range(-(-span.start // PAGE) * PAGE, span.stop // PAGE * PAGE)


def _meet(first: Iterable[range], second: Iterable[range]) -> bool:
    a, b = (np.array([(r.start, r.stop) for r in runs]).reshape(-1, 2) for runs in (first, second))
    return bool(((a[:, :1] < b[:, 1]) & (b[:, 0] < a[:, 1:])).any())


class Watch:
    """Spans of addresses, as they are now. They must be mapped whenever `changed` is asked.

    Those `written_by_devices` are always summed, as such a write passes no page table.
    """

    def __init__(self, spans: Sequence[range], written_by_devices: Collection[int] = ()) -> None:
        self._spans, self._pieces = spans, _pieces(spans)
        self._owners = np.repeat(range(len(spans)), [len(span[::_PIECE]) for span in spans])
        self._is_untouched: Callable[[], int] | None = None
        with _lock:
            # The whole pages of each span that only this process's own writes can change.
            self._runs: dict[int, range] = {}
            if tracker():
                shared = pages.shared_memory()
                for number, run in enumerate(map(_whole_pages, spans)):
                    if number not in written_by_devices and len(run) >= _FEWEST_PAGES * PAGE:
                        if not _meet([run], shared):
                            self._runs[number] = run
            _watches.add(self)
            test = self._protect()
            self._pieces, self._is_untouched = _summed(self._pieces), test

    def _protect(self) -> Callable[[], int] | None:
        """Start afresh. Returns the quick test, or None if it would have much to sum."""
        if not self._is_mostly_pages():
            return None
        # Protecting a page again would hide a write from the others that watch it.
        for other in _watches:
            if _meet(self._runs.values(), other._runs.values()):
                other._is_untouched = None
        files = tracker()
        self._runs = {n: run for n, run in self._runs.items() if files and files.protect(run)}
        rest = [span for n, span in enumerate(self._spans) if n not in self._runs]
        for n, run in self._runs.items():
            rest += [range(self._spans[n].start, run.start), range(run.stop, self._spans[n].stop)]
        tables = pages.scans_of([*self._runs.values()]), _summed(_pieces(rest))
        # Each pointer keeps its array alive.
        arguments = [x for table in tables for x in (table.ctypes.data_as(c_void_p), len(table))]
        return functools.partial(_code()[1], files.pagemap if files else -1, *arguments)

    def _is_mostly_pages(self) -> bool:
        """Whether one thread sums the rest sooner than several sum it all."""
        total = sum(map(len, self._spans))
        return total - sum(map(len, self._runs.values())) <= max(total // 4, 4 * _PIECE)

    def changed(self) -> Collection[int]:
        """The numbers of the spans that differ from what they were at first."""
        # Another thread withdraws the test before it protects pages again, so look twice.
        if (test := self._is_untouched) and test() and test is self._is_untouched:
            return ()
        with _lock:
            self._is_untouched = None
            test = self._protect()
            differs = (_summed(self._pieces) != self._pieces).any(axis=1)
            if not differs.any():
                self._is_untouched = test
            return {*self._owners[differs].tolist()}


def _after_fork() -> None:
    """A child's pages are not protected, and the files that it inherits are about its parent."""
    global _lock
    _lock = threading.RLock()
    if tracker.cache_info().currsize and (files := tracker()):
        files.close()
    tracker.cache_clear()
    for watch in _watches:
        watch._is_untouched = None


os.register_at_fork(after_in_child=_after_fork)
