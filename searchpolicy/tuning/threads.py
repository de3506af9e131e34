"""Run a kernel on as many threads as it was tuned for."""

from __future__ import annotations

import threading

import tvm_ffi

from measure import host

_pool = threading.local()  # TVM keeps one thread pool for each calling thread.


def pool_size(threads: int) -> int:
    """0 is the default. With one thread a kernel has no parallel loop, and needs no pool."""
    return threads if 1 < threads < host.default_threads() else 0


def use_threads(size: int) -> None:
    if size != getattr(_pool, "size", 0):
        tvm_ffi.get_global_func("runtime.config_threadpool")(1, size)
        _pool.size = size
