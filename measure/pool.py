"""Run kernels on the threads of `pool.ll`, in the tuner's workers and in users' calls alike."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_int32, c_int64, c_uint8, c_void_p
from pathlib import Path
from string import Template

import tvm
import tvm_ffi

from . import host, openmp
from .parts import PARAMETERS, assembled, symbol

MOST_THREADS = 256
_CPU_SET_BYTES = 128
_SOURCES = ("cpu_limits.ll", "pool.ll")
_LAUNCHER = "__TVMBackendParallelLaunch"
# glibc 2.34 gave these new versions. A library that asked for those would load on no older system.
_MOVED_INTO_LIBC = (
    "dlsym", "sem_init", "sem_post", "sem_wait", "pthread_create", "pthread_join",
    "pthread_sigmask", "pthread_getaffinity_np", "pthread_setaffinity_np",
)  # fmt: skip
# A worker yields about every microsecond, and sleeps after some 50 ms with no task. A sleeper takes
# tens of microseconds to wake, which a kernel that is timed with cold caches would have to pay.
_LOOKS_A_YIELD = 512
_YIELDS_AWAKE = 50_000
# A loop whose last launch took this many nanoseconds has this many slices for each thread.
# The more threads look for slices to take, the longer that lasts.
_LONG_LAUNCH, _LONGER_A_THREAD, _SLICES = 130_000, 10_000, 32


class _Job(ctypes.Structure):
    """One parallel loop. `barrier` and `tasks` together are TVM's description of the group."""

    _fields_ = (
        ("loop", c_void_p),
        ("closure", c_void_p),
        ("barrier", c_void_p),
        ("tasks", c_int32),
        ("callers_cpu", c_int32),
        ("error", c_void_p),
        ("status", c_int32),
        ("threads", c_int32),
        ("ranges", c_void_p),
    )


class _Worker(ctypes.Structure):
    """One thread of the pool. It fills three cache lines, of which a launch touches the first."""

    _fields_ = (
        ("order", c_int32),
        ("sleeps", c_int32),
        ("callers_cpu", c_int32),
        ("index", c_int32),
        ("job", c_void_p),
        ("thread", c_int64),
        ("alarm", c_int64 * 4),  # A semaphore.
        ("cpus", c_uint8 * _CPU_SET_BYTES),
    )


class _Pool(ctypes.Structure):
    """What all copies of the code in a process share.

    A field that ends in `_in` has the id of the process for which the fields after it hold.
    """

    _fields_ = (
        ("workers", _Worker * MOST_THREADS),  # The first stands for the caller.
        ("pid_page", c_void_p),
        ("lasting_work", c_void_p),  # The workers' function, in a copy that is never unloaded.
        ("yields_awake", c_int32),
        ("asked_threads", c_int32),  # If not 0, it overrides what kernels were tuned for.
        ("configured_in", c_int32),
        ("most_threads", c_int32),
        ("cpus", c_uint8 * _CPU_SET_BYTES),
        ("openmp_in", c_int32),
        ("team_offset", c_int64),
        *((name, c_void_p) for name in openmp.FUNCTIONS),
        ("held_in", c_int32),
        ("holder", c_int64),
        ("started_in", c_int32),
        ("size", c_int32),
    )


def _source(threads: int, more: str) -> str:
    """The pool's IR. `more` must define `@obeys_openmp`."""
    values: dict[str, object] = {"IDLE": 0, "POSTED": 1, "TAKEN": 2, "STOP": 3}
    values |= {"LOOKS_A_YIELD": _LOOKS_A_YIELD, "YIELDS_AWAKE": _YIELDS_AWAKE}
    values |= {"LONG_LAUNCH": _LONG_LAUNCH, "LONGER_A_THREAD": _LONGER_A_THREAD, "SLICES": _SLICES}
    values |= {"MOST_THREADS": MOST_THREADS, "TUNED_THREADS": threads}
    for name, kind in (("job", _Job), ("worker", _Worker), ("pool", _Pool)):
        values[f"{name.upper()}_BYTES"] = ctypes.sizeof(kind)
        # `$job` gives each field of `%job` a pointer, such as `%job.status`.
        values[name] = "\n".join(
            f"%{name}.{field} = getelementptr i8, ptr %{name}, i64 {getattr(kind, field).offset}"
            for field, *_ in kind._fields_
        )
    text = "".join(Path(__file__).with_name(name).read_text() for name in _SOURCES)
    return Template(text + more).substitute(values)


def library_source(threads: int) -> str:
    """LLVM's IR that gives a library the pool. TVM's loader cannot replace a hidden launcher.

    An entry point sets `@obeys_openmp`, which means what it does for `serving`.
    """
    any_version = "".join(f'module asm ".symver {name}, {name}@"\n' for name in _MOVED_INTO_LIBC)
    hooks = f"""
@obeys_openmp = internal thread_local global i1 false
@{_LAUNCHER} = hidden global ptr @launch
@on_load = hidden global ptr @find_pool, section ".init_array"
@on_unload = hidden global ptr @stop_workers, section ".fini_array"
"""
    return any_version + _source(threads, hooks)


_ADDRESSES = f"""
define i32 @{symbol("addresses")}({PARAMETERS}) {{
  call void @find_pool()
  %pool = load ptr, ptr @the_pool
  $pool
  store ptr @work, ptr %pool.lasting_work
  %argument = getelementptr i8, ptr %args, i64 8
  %answers = load ptr, ptr %argument
  %both = insertvalue [2 x ptr] [ptr @launch, ptr null], ptr %pool, 1
  store [2 x ptr] %both, ptr %answers
  ret i32 0
}}"""
_loading = threading.RLock()


def _data_layout() -> str:
    """The line of IR with this machine's data layout. TVM runs only a module that states it."""
    empty = tvm_ffi.get_global_func("target.build.llvm")(tvm.IRModule(), tvm.target.Target("llvm"))
    lines = str(empty.inspect_source("ll")).splitlines(keepends=True)
    return next(line for line in lines if line.startswith("target datalayout"))


def resident(text: str) -> tvm.runtime.Module:
    """Compile LLVM's IR for this process. The module is never freed."""
    triple = str(tvm.target.codegen.llvm_get_system_triple())
    module = assembled(_data_layout() + text, triple)
    # Python would free it at exit, while other threads still run its code.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))
    return module


@functools.cache
def _compiled(threads: int, obeys_openmp: bool) -> tuple[int, _Pool]:
    """Compile a copy that lasts as long as this process. Returns its launcher, and the pool."""
    answers = (ctypes.c_size_t * 2)()
    more = f"@obeys_openmp = internal constant i1 {str(obeys_openmp).lower()}{_ADDRESSES}"
    with _loading:
        resident(_source(threads, more))["addresses"](c_void_p(ctypes.addressof(answers)))
    return answers[0], _Pool.from_address(answers[1])


def _pool() -> _Pool:
    return _compiled(0, False)[1]


def configure(most_threads: int = MOST_THREADS) -> None:
    """Tell the pool, and so every library of ours, what this process may use."""
    pool, bits = _pool(), sum(1 << cpu for cpu in host.allowed_cpus() if cpu < 8 * _CPU_SET_BYTES)
    pool.cpus[:] = bits.to_bytes(_CPU_SET_BYTES, "little")
    pool.most_threads, pool.asked_threads = min(most_threads, host.default_threads()), 0
    pool.configured_in = os.getpid()
    if pool.openmp_in != os.getpid() and (runtime := openmp.usable_runtime()):
        pool.team_offset = runtime.team_offset
        for name, address in runtime.functions.items():
            setattr(pool, name, address)
        pool.openmp_in = os.getpid()


def _after_fork() -> None:
    global _loading
    _loading = threading.RLock()
    if _compiled.cache_info().currsize and _pool().openmp_in and openmp.usable_runtime():
        _pool().openmp_in = os.getpid()


os.register_at_fork(after_in_child=_after_fork)


def _give_to_new_modules(launcher: int) -> None:
    tvm_ffi.LIB.TVMFFIEnvModRegisterContextSymbol(_LAUNCHER.encode(), c_void_p(launcher))


def prepare_to_fork() -> None:
    """Compile now what each child would compile for itself. This starts no thread."""
    _pool()


def take_over(most_threads: int) -> None:
    """Run all modules that are loaded from now on with the pool. For processes that are ours."""
    configure(most_threads)
    _give_to_new_modules(_compiled(0, False)[0])


@contextmanager
def serving(threads: int = 0, obeys_openmp: bool = False) -> Iterator[None]:
    """Put the modules that are loaded meanwhile on the pool, with up to `threads` (0 is all).

    One that `obeys_openmp` runs on torch's threads wherever it can, however many they are.
    The user's other modules keep TVM's threads.
    """
    configure()
    launcher, _ = _compiled(threads if threads < host.default_threads() else 0, obeys_openmp)
    usual = ctypes.cast(ctypes.CDLL(None).TVMBackendParallelLaunch, c_void_p).value
    with _loading:
        _give_to_new_modules(launcher)
        try:
            yield
        finally:
            _give_to_new_modules(int(usual or 0))


def attach(
    module: tvm.runtime.Module, function: str, threads: int = 0, obeys_openmp: bool = False
) -> tvm.runtime.Module:
    """As `serving`, for a module that was just compiled."""
    # LLVM links a module at the first request for a function. One that calls a function which this
    # process lacks fails again when it is used, but can still be exported.
    with serving(threads, obeys_openmp), suppress(RuntimeError):
        module.get_function(function)
    return module
