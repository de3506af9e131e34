"""Kernel: a tuned schedule, compiled into this process."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import tvm

from measure.arrays import aligned_empty, as_tensor
from measure.compiler import compile_function, link_objects, named_module
from measure.constants import packer_name
from measure.cuda.library import save_library

from ..errors import UsageError
from ..files import PathLike, drafting_library, require_library_name
from ..lowering.build import build, constant_packers, lower_state
from ..records.record import Record
from ..target import is_cuda, require_runnable
from ..tasks.task import Task
from .arguments import Signature
from .threads import pool_size, use_threads
from .views import view_of
from .wording import duration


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
        return self.module["main"], pool_size(self.task.threads)

    def __call__(self, *arrays: Any) -> None:
        function, threads = self._call
        use_threads(threads)
        function(*self._signature.bind(arrays))

    def bind(self, *arrays: Any) -> Callable[[], None]:
        """Check the arguments once. The result runs the kernel on them, with less overhead."""
        (function, threads), tensors = self._call, self._signature.bind(arrays)

        def run() -> None:
            use_threads(threads)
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
        """The schedule as "loops", "python", "dot", "tir", and "asm" or for a GPU "cuda"."""
        return view_of(self.task, self._func, self.state, view)

    def export(self, path: PathLike, name: str = "main") -> None:
        """Write a shared library that `tvm.runtime.load_module` opens, with the function `name`.

        For each constant that it takes packed, `name_pack_N(array, pack)` packs the argument N.
        """
        require_library_name(path)
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name):
            raise UsageError(f"A function's name is letters, digits and underscores, not {name!r}.")
        target = self.task.target.config
        packers = {f"{name}_{packer_name(n)}": packer for n, packer in self._packers.items()}
        module = compile_function(named_module({name: self._func, **packers}), target)
        with drafting_library(path) as draft:
            if self.task.gpu:
                save_library(module, target, draft, portable=True)
            else:
                link_objects([module], draft, True, target.get("mtriple"))
