"""Build a schedule afresh, and check it as a winner is checked."""

from __future__ import annotations

import math
from dataclasses import replace

from measure.cuda.emulator import HOW_TO_GET_GXX, find_gxx

from ..errors import DeviceError, TuningError
from ..records.record import MeasureInput
from ..schedule.state_object import StateObject
from ..target import is_cuda, local_gpu
from ..tasks.task import Task
from .builder import LocalBuilder, ProgramBuilder
from .checker import Verdict, checker_for
from .emulating_runner import EmulatingRunner
from .runner import CheckingRunner, LocalRunner, remove_files

_BUILD_TIMEOUT = 120


def verify_state(
    task: Task,
    state: StateObject,
    against_naive: bool = True,
    deadline: float = math.inf,
    builder: ProgramBuilder | None = None,
    runner: CheckingRunner | None = None,
) -> Verdict:
    """Raises TuningError unless the kernel is right. `deadline` only bounds the naive build.

    By default it runs here: on the emulator, if it is for a GPU and there is none.
    """
    if runner is None:
        runner = EmulatingRunner() if is_cuda(task.target) and not local_gpu() else LocalRunner()
        runner.prepare(task)
    if runner.estimates and not find_gxx():
        raise DeviceError(f"There is no GPU, and no g++ to emulate one. {HOW_TO_GET_GXX}")
    checker, measured = checker_for(task), MeasureInput(task, state)
    (built,) = (builder or LocalBuilder(_BUILD_TIMEOUT, 1)).build([measured], 0)
    if built.error_no:
        raise TuningError(f"The schedule does not build: {built.error_msg}")
    try:
        verdict = checker.verify(runner.capture(measured, built), against_naive, deadline)
    finally:
        remove_files([built])
    return replace(verdict, check=runner.check_name(measured, verdict.check))
