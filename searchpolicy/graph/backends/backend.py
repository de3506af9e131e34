"""The interface of backends, and what they are told about a layer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import tvm

from measure.compiler import compile_function
from searchpolicy.graph.graph import Case
from searchpolicy.ir.definition.graph import Definition
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.ir.target import Target
from searchpolicy.tasks.task import Task

if TYPE_CHECKING:
    from searchpolicy.graph.options import BuildOptions

Config = object  # Any JSON value.


@dataclass(frozen=True)
class LayerTask:
    """One layer, extracted from its program. It needs no device.

    `options` are the build's, less dumps, instruments, workers and the budget. If the layer's
    shapes vary, the task is at one point of its `case`, and only a State can serve the others.
    """

    name: str
    task: Task
    options: BuildOptions
    case: Case | None = None

    @property
    def definition(self) -> Definition:
        return self.task.compute_dag.definition

    @property
    def target(self) -> Target:
        return self.task.target

    @cached_property
    def func(self) -> tvm.tirx.PrimFunc:
        """The unscheduled function."""
        return self.task.compute_dag.naive_function()


class Backend:
    """The base of backends. Give one a `name` and `apply`; the rest is optional.

    A config is any JSON value. It goes into the timing cache, and must say all that `apply`
    needs beyond the layer's definition and target.
    """

    name = ""
    can_be_wrong = True  # If not, its tactics are used with no check.
    is_portable = True  # If not, its code works on this host only.
    libraries: Sequence[str] = ()  # The paths of shared libraries that its code calls.

    def supports(self, layer: LayerTask) -> bool:
        return True

    def configs(self, layer: LayerTask) -> Iterable[Config]:
        return [{}]

    def default(self, layer: LayerTask) -> Config:
        """The config to take with nothing measured, or None if it has none."""
        return next(iter(self.configs(layer)), None)

    def apply(
        self, layer: LayerTask, config: Config
    ) -> State | StateObject | tvm.s_tir.Schedule | tvm.tirx.PrimFunc:
        """A State, an `s_tir.Schedule`, or a PrimFunc that takes the layer's arguments."""
        raise NotImplementedError("a backend must define apply(layer, config)")

    def compile(self, layer: LayerTask, func: tvm.tirx.PrimFunc, name: str) -> tvm.runtime.Module:
        """An LLVM module that has what `apply` gave as the function `name`.

        Unless a backend defines its own, this runs in worker processes.
        """
        return compile_function(func, layer.target.config, name, checks_arguments=False)

    def describe(self, layer: LayerTask, config: Config) -> str:
        """A few words for the kernel's name. By default they come from the State or the config."""
        return ""
