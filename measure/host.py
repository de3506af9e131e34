"""Facts about this machine, found without importing TVM."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import signal
import sys
from contextlib import suppress
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")
_PR_SET_PDEATHSIG = 1
TYPICAL_CACHES = (32 << 10, 512 << 10, 8 << 20)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _cpu_quota() -> int | None:
    root = Path("/sys/fs/cgroup")
    words = _read(root / "cpu.max").split() or [
        _read(root / "cpu" / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    if len(words) == 2 and all(word.isdigit() for word in words):
        return max(1, int(words[0]) // int(words[1]))
    return None


@functools.cache
def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    siblings = {
        _read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in allowed_cpus()
    }
    return min(len(siblings), _cpu_quota() or len(siblings))


def default_threads() -> int:
    asked = os.environ.get("TVM_NUM_THREADS", "").strip()
    return int(asked) if asked.isdecimal() and int(asked) > 0 else usable_cores()


def prepare_thread_pool(threads: int | None = None) -> None:
    """Size TVM's pool, which would take half the CPUs. It reads these when it first starts."""
    os.environ["TVM_NUM_THREADS"] = str(threads or default_threads())
    if usable_cores() < (os.cpu_count() or 1):
        # TVM pins threads to the first CPUs of the machine, whether or not they are ours.
        os.environ.setdefault("TVM_BIND_THREADS", "0")


def avoid_pinned_threads() -> None:
    """Keep this thread off the CPUs of TVM's workers. Linux may leave it beside one for seconds."""
    with suppress(OSError, AttributeError):
        others = (os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task"))
        taken = {cpu for cpus in others if len(cpus) == 1 for cpu in cpus}
        os.sched_setaffinity(0, set(allowed_cpus()) - taken or allowed_cpus())


@functools.cache
def cache_sizes() -> tuple[int, ...]:
    """Bytes of L1 data, L2 and L3 cache. Typical sizes stand in where the system does not tell."""
    sizes = list(TYPICAL_CACHES)
    for cache in (_CPUS / f"cpu{allowed_cpus()[0]}/cache").glob("index*"):
        level, size = _read(cache / "level"), _read(cache / "size")
        if level in ("1", "2", "3") and size[:-1].isdigit() and _read(cache / "type")[:1] != "I":
            sizes[int(level) - 1] = int(size[:-1]) << (20 if size.endswith("M") else 10)
    return tuple(sizes)


@functools.cache
def cpu_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@functools.cache
def cpu_flags() -> frozenset[str]:
    """Empty if the system does not tell."""
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    line = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return frozenset(line.replace("_", "").split())


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def memory_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _read(Path("/sys/fs/cgroup/memory.max"))
    return min(physical, int(limit)) if limit.isdigit() else physical
