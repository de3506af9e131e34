"""`tune`, the one way into the tuner, and the Result that it gives."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass

from measure.workers import warm_up
from searchpolicy.runtime.executable import Executable
from searchpolicy.support import progress
from searchpolicy.support.errors import DeviceError, TuningError

from .request import Request
from .run import TuningRun


@dataclass(frozen=True)
class Result:
    """What came of a request: its `executable`, if it got that far, and a run for each task.

    `stopped_by` is the Ctrl-C or the lost device that cut it short. Its trials are in the log.
    """

    request: Request
    runs: list[TuningRun]
    executable: Executable | None
    stopped_by: KeyboardInterrupt | DeviceError | None = None

    @property
    def trials(self) -> int:
        return sum(run.measurer.trials for run in self.runs)

    @property
    def interrupted(self) -> bool:
        return isinstance(self.stopped_by, KeyboardInterrupt)

    def require(self) -> Executable:
        """The executable. Raises whatever stopped the run, or TuningError if no trial was good."""
        if self.stopped_by:
            raise self.stopped_by
        if self.executable is None:
            raise TuningError(self.runs[-1].summary())
        return self.executable

    def facts(self) -> dict[str, object]:
        """What the search spent, under the keys of `tune --json`."""
        return {
            "trials": self.trials,
            "resumed_trials": sum(run.resumed for run in self.runs),
            "failures": dict(sum((run.measurer.failures for run in self.runs), Counter[str]())),
            "elapsed_s": round(time.monotonic() - self.request.started, 3),
            "interrupted": self.interrupted,
        }


def tune(request: Request) -> Result:
    """Search for the request's workload, check the winners, and make them an executable."""
    runs: list[TuningRun] = []
    warm_up()
    try:
        with progress.showing(request.verbose, request.started):
            return Result(request, runs, request.workload.tune(request, runs))
    except (KeyboardInterrupt, DeviceError) as error:
        if isinstance(error, DeviceError) and not runs:
            raise
        return Result(request, runs, None, error)
