"""Facts about this machine, found without importing TVM."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from . import libraries

_CPUS, _SELF = Path("/sys/devices/system/cpu"), Path("/proc/self")
_EFFICIENCY_CORES = Path("/sys/devices/cpu_atom/cpus")
# Intel's run vector code at about this share of a performance core's speed.
_EFFICIENCY_SPEED = 0.4
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_PR_SET_PDEATHSIG, _PF_FORKNOEXEC = 1, 0x40
TYPICAL_CACHES = (32 << 10, 512 << 10, 8 << 20)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _numbers(text: str) -> set[int]:
    """The CPUs in a list as Linux writes it, such as `0-3,8`."""
    spans = (span.split("-") for span in text.split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _openmp_places() -> list[set[int]]:
    """The sets of CPUs to which the OpenMP runtimes in this process bind their threads."""
    if not any(map(os.environ.get, _BINDING_VARIABLES)):
        return []
    places = []
    for runtime in libraries.loaded(("libgomp", "libiomp", "libomp")):
        for place in range(runtime.omp_get_num_places()):
            cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, cpus)
            places.append(set(cpus))
    return places


def allowed_cpus() -> list[int]:
    """This process's affinity, as it was before OpenMP bound the main thread to one place."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    cpus, places = os.sched_getaffinity(os.getpid()), _openmp_places()
    return sorted(cpus.union(*places) if cpus in places else cpus)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in either version."""
    groups = [line.split(":", 2) for line in _read(_SELF / "cgroup").splitlines()]
    for mount in _read(_SELF / "mountinfo").splitlines():
        place, _, kind = (part.split() for part in mount.partition(" - "))
        if kind[0] == "cgroup2":
            paths = [path for _, names, path in groups if not names]
        elif kind[0] == "cgroup" and controller in kind[-1].split(","):
            paths = [path for _, names, path in groups if controller in names.split(",")]
        else:
            continue
        root, folder = Path(place[3]), Path(place[4])
        yield folder
        for path in map(Path, paths):
            for name in path.relative_to(root).parts if path.is_relative_to(root) else ():
                yield (folder := folder / name)


def _cpu_quota() -> int | None:
    quotas = []
    for folder in _cgroups("cpu"):
        words = _read(folder / "cpu.max").split() or [
            _read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if len(words) == 2 and all(word.isdigit() for word in words):
            quotas.append(max(1, int(words[0]) // int(words[1])))
    return min(quotas, default=None)


def _core_speeds(cpus: Sequence[int]) -> dict[int, float]:
    """One CPU of each physical core, and the core's speed in any unit."""
    cores = {
        _read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu): cpu for cpu in cpus
    }.values()
    capacities = [_read(_CPUS / f"cpu{cpu}/cpu_capacity") for cpu in cores]
    if all(map(str.isdigit, capacities)) and len(set(capacities)) > 1:
        return dict(zip(cores, map(float, capacities), strict=True))
    efficient = _numbers(_read(_EFFICIENCY_CORES))
    return {cpu: _EFFICIENCY_SPEED if cpu in efficient else 1.0 for cpu in cores}


@functools.cache
def _cores_among(cpus: tuple[int, ...]) -> int:
    speeds = sorted(_core_speeds(cpus).values(), reverse=True)[: _cpu_quota()]
    # Threads get equal shares of a loop, so they all go at the speed of the slowest.
    return max(range(1, len(speeds) + 1), key=lambda count: count * speeds[count - 1])


def usable_cores() -> int:
    """Physical cores, within this process's affinity and the quotas of its control groups.

    Efficiency cores count only if there are enough of them to make a loop faster.
    """
    return _cores_among(tuple(allowed_cpus()))


def spare_cpus(threads: int) -> list[int]:
    """One CPU of each usable core that a kernel on so many `threads` leaves idle.

    The fastest cores are the kernel's. Among equals, each process starts from another.
    """
    if usable_cores() <= threads or not hasattr(os, "sched_setaffinity"):
        return []
    speeds = _core_speeds(allowed_cpus())
    cpus, start = [*speeds], os.getpid() % len(speeds)
    fastest = sorted(cpus[start:] + cpus[:start], key=lambda cpu: -speeds[cpu])
    return sorted(fastest[threads : usable_cores()])


def pin(task: int, cpus: Sequence[int]) -> None:
    """Keep a process or a thread to these CPUs, if it is still there and the system allows."""
    with suppress(OSError):
        os.sched_setaffinity(task, cpus)


def _count_in(variable: str) -> int:
    """The number in an environment variable, or 0. OpenMP's may list one for each level."""
    first = os.environ.get(variable, "").partition(",")[0].strip()
    return int(first) if first.isdecimal() else 0


def default_threads() -> int:
    """`TVM_NUM_THREADS`, or else the usable cores, up to `OMP_NUM_THREADS`."""
    if asked := _count_in("TVM_NUM_THREADS"):
        return asked
    return min(cores := usable_cores(), _count_in("OMP_NUM_THREADS") or cores)


def prepare_thread_pool() -> None:
    """Set up TVM's own pool, for code that the user compiles. It reads these when it starts.

    It would take half the CPUs, and in every process pin its threads to the same ones.
    """
    os.environ["TVM_NUM_THREADS"] = str(default_threads())
    os.environ.setdefault("TVM_BIND_THREADS", "0")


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
    """The CPU's instruction sets, as Linux names them. Empty if the system does not tell."""
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    line = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return frozenset(line.replace("_", "").split())


def is_forked() -> bool:
    """Whether this process is a copy of its parent, and has started no program since."""
    flags = _read(_SELF / "stat").rpartition(")")[2].split()[6:7]
    return not flags or bool(int(flags[0]) & _PF_FORKNOEXEC)


def die_with_parent() -> None:
    """Have the system kill this process when its parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def memory_bytes() -> int:
    """Physical memory, within the limits of this process's control groups."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    names = ("memory.max", "memory.limit_in_bytes")
    limits = (_read(folder / name) for folder in _cgroups("memory") for name in names)
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
