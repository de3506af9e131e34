"""Load a kernel so that its parallel loops run on an OpenMP team, not on TVM's own threads."""

from __future__ import annotations

import ctypes
import tempfile
from pathlib import Path
from typing import Any

import tvm

from measure.compiler import host_triple, link_objects
from measure.parts import assembled
from measure.paths import temporary_root

_NEEDED = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
# A job is a loop, its closure and its status. A team of the default size keeps the same threads.
_LAUNCHER = """
@own_GOMP_parallel = global ptr null
@own_omp_get_thread_num = global ptr null
@own_omp_get_num_threads = global ptr null

define internal void @member(ptr %job) {
  %which = load ptr, ptr @own_omp_get_thread_num
  %many = load ptr, ptr @own_omp_get_num_threads
  %index = call i32 %which()
  %count = call i32 %many()
  %group = alloca { ptr, i32 }
  %described = insertvalue { ptr, i32 } zeroinitializer, i32 %count, 1
  store { ptr, i32 } %described, ptr %group
  %loop = load ptr, ptr %job
  %closure.at = getelementptr { ptr, ptr, i32 }, ptr %job, i32 0, i32 1
  %closure = load ptr, ptr %closure.at
  %status = call i32 %loop(i32 %index, ptr %group, ptr %closure)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %report, label %done
report:
  %status.at = getelementptr { ptr, ptr, i32 }, ptr %job, i32 0, i32 2
  store atomic i32 %status, ptr %status.at monotonic, align 4
  br label %done
done:
  ret void
}

define i32 @launch_on_openmp(ptr %loop, ptr %closure, i32 %unused) {
  %job = alloca { ptr, ptr, i32 }
  %begun = insertvalue { ptr, ptr, i32 } zeroinitializer, ptr %loop, 0
  %filled = insertvalue { ptr, ptr, i32 } %begun, ptr %closure, 1
  store { ptr, ptr, i32 } %filled, ptr %job
  %parallel = load ptr, ptr @own_GOMP_parallel
  call void %parallel(ptr @member, ptr %job, i32 0, i32 0)
  %status.at = getelementptr { ptr, ptr, i32 }, ptr %job, i32 0, i32 2
  %status = load i32, ptr %status.at
  ret i32 %status
}
"""


def has_openmp(library: ctypes.CDLL) -> bool:
    return all(hasattr(library, name) for name in _NEEDED)


def on_openmp(module: Any, target: dict[str, Any], user: ctypes.CDLL) -> Any:
    """`module`, on the OpenMP runtime that the library `user` is linked with."""
    with tempfile.TemporaryDirectory(dir=temporary_root()) as folder:
        path, launcher = Path(folder, "kernel.so"), assembled(_LAUNCHER, host_triple(target))
        link_objects([module, launcher], path, flags=["-Bsymbolic"])
        loaded, own = tvm.runtime.load_module(str(path)), ctypes.CDLL(str(path))
    functions = {f"own_{name}": getattr(user, name) for name in _NEEDED}
    for name, function in (
        functions | {"__TVMBackendParallelLaunch": own.launch_on_openmp}
    ).items():
        if hasattr(own, name):  # A kernel with no parallel loop has no launcher to replace.
            ctypes.c_void_p.in_dll(own, name).value = ctypes.cast(function, ctypes.c_void_p).value
    return loaded
