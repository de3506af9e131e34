"""TuningOptions: Ansor's options of a search."""

from __future__ import annotations

import math
from collections.abc import Sequence

from searchpolicy.support.errors import UsageError, require_count, require_flag
from searchpolicy.trials.builder import LocalBuilder, ProgramBuilder
from searchpolicy.trials.callbacks import MeasureCallback
from searchpolicy.trials.runners.base import ProgramRunner

from .budget import require_seconds
from .placement import Placement

_FIRST_ROUND, _LARGEST_ROUND = 8, 24


class TuningOptions:
    """The budget of a search, its builder and runner, and the callbacks that get its results.

    It ends when its trials or its `time_budget`, in seconds, are spent.
    With a budget, 0 trials means as many as fit. `verbose`: 0 is silent, 1 prints progress, and
    2 also prints each program and result. `stop_when_done` ends it early, once the best is near the
    machine's limit or no longer improves. That is the default if no number of trials is given.
    With a `cluster`, which is a `distributed.Client` or an address, "local" means its workers.
    By default a round has 8 trials, or 2 for each builder, and later ones have more.
    """

    def __init__(
        self,
        num_measure_trials: int = 0,
        early_stopping: int | None = None,
        num_measures_per_round: int | None = None,
        verbose: int = 1,
        builder: ProgramBuilder | str = "local",
        runner: ProgramRunner | str = "local",
        measure_callbacks: Sequence[MeasureCallback] | None = None,
        time_budget: float | str | None = None,
        stop_when_done: bool | None = None,
        cluster: object = None,
    ) -> None:
        placement = Placement.of(runner, cluster)
        if builder == "local":
            builder = placement.cluster.builder() if placement.cluster else LocalBuilder()
        if isinstance(builder, type | str) or not hasattr(builder, "build"):
            raise UsageError(
                f"The builder is 'local' or an object such as LocalBuilder(), not {builder!r}."
            )
        self.builder, self.runner = builder, placement.make_runner()
        self.num_measure_trials = require_count("num_measure_trials", num_measure_trials, 0)
        self.early_stopping = require_count("early_stopping", early_stopping or -1, -1)
        self._rounds_grow = num_measures_per_round is None
        if num_measures_per_round is None:
            num_measures_per_round = max(_FIRST_ROUND, 2 * getattr(builder, "n_parallel", 1))
        self.num_measures_per_round = require_count(
            "num_measures_per_round", num_measures_per_round, 1
        )
        self.verbose = require_count("verbose", verbose, 0)
        if not isinstance(measure_callbacks, list | tuple | None) or not all(
            isinstance(callback, MeasureCallback) for callback in measure_callbacks or ()
        ):
            raise UsageError(
                "measure_callbacks is a list of callbacks, such as [RecordToFile(path)]."
            )
        self.measure_callbacks = list(measure_callbacks or ())
        self.time_budget = require_seconds(time_budget)
        stops = not num_measure_trials if stop_when_done is None else stop_when_done
        self.stop_when_done = require_flag("stop_when_done", stops)

    @property
    def most_trials(self) -> float:
        return self.num_measure_trials or (math.inf if self.time_budget else 0)

    def round_after(self, trials: int) -> int:
        """The size of the next round. Late ones learn little, and all cost as much to propose."""
        grown = min(trials // 32 * _FIRST_ROUND, _LARGEST_ROUND) if self._rounds_grow else 0
        return int(min(max(self.num_measures_per_round, grown), self.most_trials - trials))
