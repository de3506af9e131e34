"""Request: all that a user can ask of the tuner. The API, the CLI and the service each make one."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol

from searchpolicy.ir.target import Target
from searchpolicy.runtime.executable import Executable
from searchpolicy.search.policy import SearchPolicy
from searchpolicy.search.sketch_policy import SketchPolicy
from searchpolicy.support.files import PathLike
from searchpolicy.tasks.task import Task
from searchpolicy.trials.callbacks import MeasureCallback, RecordToFile
from searchpolicy.trials.runners.base import ProgramRunner, as_runner
from searchpolicy.trials.runners.cluster import builder_for

from .budget import default_seconds
from .options import TuningOptions
from .placement import Placement
from .recalling import start_from_best
from .run import TuningRun

_SHORTLIST = 12  # With nothing to time, only so many candidates are compiled.


class Workload(Protocol):
    """What can be tuned: an `Operator`, or the `Build` of a program or a model."""

    def tune(self, request: Request, runs: list[TuningRun]) -> Executable | None:
        """Search, and make the executable if any trial was good. Each run joins `runs`."""


@dataclass(frozen=True)
class Request:
    """A workload, with the device, the budget and the log for it.

    It ends when `time_budget` seconds since `started`, or the `trials`, are spent. 0 trials make
    the result from the log alone. `exit_seconds` of the budget are kept for the caller.
    """

    workload: Workload
    target: object = "llvm"
    threads: int | None = None
    cache: str | None = None  # "hot" or "cold". None leaves it to the runner, or to the weights.
    placement: Placement = Placement()
    workers: int | None = None

    time_budget: float | None = None
    trials: int | None = None
    trials_are_per_layer: bool = False
    keep_going: bool = False  # Use all the time, even with nothing left to gain.
    started: float = field(default_factory=time.monotonic)
    exit_seconds: float = 0.0

    seed: int | None = None
    policy: Callable[[Task], SearchPolicy] | None = None  # For an operator.
    strategy: str = "gradient"  # For the layers of a graph.

    log: PathLike | None = None
    recorder: RecordToFile | None = None  # Writes the log, in place of a plain one.
    verbose: int = 1
    watch: Callable[[TuningRun], AbstractContextManager[object]] = nullcontext

    def seconds(self, default: float | None = None) -> float | None:
        """The time from `started` that the tuner may take, or None if only trials bound it."""
        budget = self.time_budget
        if budget is None and self.trials is None:
            budget = default or default_seconds(Target(self.target).kind.name)
        return None if budget is None else max(budget - self.exit_seconds, budget / 2)

    def seconds_left(self) -> float | None:
        seconds = self.seconds()
        return None if seconds is None else max(self.started + seconds - time.monotonic(), 0.01)

    def policy_for(self, task: Task) -> SearchPolicy:
        return self.policy(task) if self.policy else self.primed(SketchPolicy(task, seed=self.seed))

    def primed(self, policy: SearchPolicy) -> SearchPolicy:
        """It starts from this user's earlier best, unless a seed asks for a search that repeats."""
        if self.seed is None:
            start_from_best(policy)
        return policy

    def options(self, task: Task, runner: ProgramRunner, seconds: float | None) -> TuningOptions:
        """The options of a search for `seconds`, on a task or on tasks of its device."""
        trials, round_size = self.trials or 0, None
        if as_runner(runner).estimates:
            trials, round_size = trials or _SHORTLIST, _SHORTLIST
        callbacks: list[MeasureCallback] = []
        if self.log is not None:
            callbacks.append(self.recorder or RecordToFile(self.log))
        return TuningOptions(
            trials,
            num_measures_per_round=round_size,
            verbose=self.verbose,
            builder=builder_for(task, self.placement.cluster, self.workers),
            runner=runner,
            measure_callbacks=callbacks,
            time_budget=seconds,
            stop_when_done=not (self.trials or self.keep_going),
            cluster=self.placement.cluster,
        )
