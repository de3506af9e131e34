"""Kernel: a tuned schedule, compiled into this process."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from measure import host
from measure.arrays import aligned_empty, as_tensor
from measure.compiler import compile_function, link_objects, named_module
from measure.constants import packer_name
from measure.cuda.library import cuda_source, save_library

from ..errors import UsageError, suggestion
from ..files import PathLike, drafting
from ..lowering.build import build, constant_packers, lower, lower_state
from ..records.record import Record
from ..target import is_cuda, require_runnable
from ..tasks.task import Task
from .arguments import Signature
from .wording import duration

VIEWS = ("loops", "python", "tir", "asm", "cuda")
_pool = threading.local()  # TVM keeps one thread pool for each calling thread.


def _use_threads(threads: int) -> None:
    if threads != getattr(_pool, "threads", 0):
        tvm_ffi.get_global_func("runtime.config_threadpool")(1, threads)
        _pool.threads = threads


class Kernel:
    """Call it with every argument, outputs too: NumPy, torch or other DLPack arrays.

    `seconds` is the time that was measured for it, or None if it was only estimated.
    `check` names the check that it passed. `packed_shapes` has, by position, the shape of each
    argument that it takes as `pack` returns it.
    """

    def __init__(self, task: Task, record: Record) -> None:
        self.task, self.state = task, record[0].state
        self.seconds, self.check = (
            None if record[1].estimate else record[1].mean_cost,
            record[1].check,
        )
        self.resources = record[1].resources
        self._func = lower_state(self.state, is_cuda(task.target), takes_packs=True)
        self._packers = {} if task.gpu else constant_packers(self.state)
        self.packed_shapes = {
            n: tuple(map(int, f.params[1].shape)) for n, f in self._packers.items()
        }
        self._signature = Signature(
            task.compute_dag.definition, "cuda" if task.gpu else "cpu", self.packed_shapes
        )

    def __repr__(self) -> str:
        timing = "not measured" if self.seconds is None else f"measured at {duration(self.seconds)}"
        return f"Kernel({self._signature}; {timing})"

    @cached_property
    def module(self) -> tvm.runtime.Module:
        """TVM's module. Its function is called `main`, and does not look for overlaps."""
        return build(self._func, None, self.task.target)

    @cached_property
    def _call(self) -> tuple[Any, int]:
        require_runnable(self.task.target)
        threads = self.task.threads
        # With one thread a kernel has no parallel loop, and so no need of the pool.
        return self.module["main"], threads if 1 < threads < host.default_threads() else 0

    def __call__(self, *arrays: Any) -> None:
        function, threads = self._call
        _use_threads(threads)
        function(*self._signature.bind(arrays))

    def bind(self, *arrays: Any) -> Callable[[], None]:
        """Check the arguments once. The result runs the kernel on them, with less overhead."""
        (function, threads), tensors = self._call, self._signature.bind(arrays)

        def run() -> None:
            _use_threads(threads)
            function(*tensors)

        return run

    def pack(self, array: Any, name: str | None = None) -> Any:
        """A constant input as the kernel takes it. With several constants, give its `name`."""
        arguments = self.task.compute_dag.definition.arguments
        known = {arguments[n].name: n for n in sorted(self.task.constants)}
        name = next(iter(known)) if name is None and len(known) == 1 else name
        if name not in known:
            fault = "pack needs a name" if name is None else f"{name!r} is not a constant"
            listed = ", ".join(known) or "none. Name some with constants="
            raise UsageError(f"{fault}. The kernel's constants are: {listed}.")
        position = known[name]
        tensor = self._signature.accept_unpacked(position, array)
        if position not in self._packers:
            return array
        require_runnable(self.task.target)
        packer = self._packers[position]
        packed = aligned_empty(self.packed_shapes[position], arguments[position].dtype)
        compile_function(packer, self.task.target.config)["main"](tensor, as_tensor(packed))
        return packed

    def source(self, view: str = "loops") -> str:
        """The schedule as "loops", "python", "tir", and "asm" for a CPU or "cuda" for a GPU."""
        if view == "loops":
            return str(self.state)
        if view == "python":
            return self.task.compute_dag.print_python_code_from_state(self.state)
        if view == "tir":
            return str(lower(self._func).script())
        if view == "asm" and not self.task.gpu:
            return str(self.module.inspect_source("asm"))
        if view == "cuda" and self.task.gpu:
            return cuda_source(compile_function(self._func, self.task.target.config))
        if view in VIEWS:
            raise UsageError(f"A kernel for {self.task.target.kind.name} has no view {view!r}.")
        raise UsageError(f"The view {view!r} is unknown. {suggestion(view, VIEWS)}")

    def export(self, path: PathLike, name: str = "main") -> None:
        """Write a shared library that `tvm.runtime.load_module` opens, with the function `name`.

        For each constant that it takes packed, `name_pack_N(array, pack)` packs the argument N.
        """
        if Path(path).suffix != ".so":
            raise UsageError(f"A shared library's name must end in .so, unlike {os.fspath(path)}.")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name):
            raise UsageError(f"A function's name is letters, digits and underscores, not {name!r}.")
        target = self.task.target.config
        packers = {f"{name}_{packer_name(n)}": packer for n, packer in self._packers.items()}
        module = compile_function(named_module({name: self._func, **packers}), target)
        try:
            with drafting(path) as draft:
                if self.task.gpu:
                    save_library(module, target, draft, portable=True)
                else:
                    link_objects([module], draft, True, target.get("mtriple"))
        except (OSError, RuntimeError) as error:
            why = getattr(error, "strerror", None) or error
            raise UsageError(f"Cannot write the library {os.fspath(path)}: {why}.") from None
