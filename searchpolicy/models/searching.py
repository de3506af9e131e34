"""Search all of a model's layers on one budget."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence

from ..files import PathLike
from ..programs.graph import Layer
from ..programs.workshop import Workshop
from ..scheduling.callbacks import PrintTableInfo, TaskSchedulerCallback
from ..scheduling.task_scheduler import TaskScheduler
from ..scoring.xgb_model import XGBModel
from ..search.sketch_policy import SketchPolicy
from ..tasks.task import Task
from ..trials.callbacks import RecordToFile
from ..trials.cluster import builder_for
from ..tuning.options import TuningOptions


def counted_tasks(shop: Workshop, layers: Sequence[Layer]) -> tuple[list[Task], list[int]]:
    counts = Counter(shop.extract(layer).task for layer in layers)
    for task, count in counts.items():
        task.count_in_model = count
    return [*counts], [*counts.values()]


class JointSearch:
    """Its results go into the build's log. `trials` counts the new ones, after Ctrl-C too."""

    def __init__(
        self,
        strategy: str = "gradient",
        callbacks: Sequence[TaskSchedulerCallback] = (),
        trials: int | None = None,
    ) -> None:
        self._strategy, self._callbacks, self._most_trials = strategy, callbacks, trials
        self._scheduler: TaskScheduler | None = None

    def recorder(self, log: PathLike) -> RecordToFile:
        return RecordToFile(log)

    @property
    def trials(self) -> int:
        return self._scheduler.ct if self._scheduler else 0

    def run(self, shop: Workshop, layers: Sequence[Layer], deadline: float | None) -> None:
        """Unless a total was given, the build's `trials` are each layer's on average."""
        options, (tasks, counts) = shop.options, counted_tasks(shop, layers)
        assert shop.runner and options.log is not None
        tuning = TuningOptions(
            max(self._most_trials, len(tasks))
            if self._most_trials
            else (options.trials or 0) * len(tasks),
            verbose=options.verbose,
            builder=builder_for(tasks[0], shop.cluster, options.workers),
            cluster=shop.cluster,
            runner=shop.runner,
            measure_callbacks=[self.recorder(options.log)],
            time_budget=deadline and max(deadline - time.monotonic(), 0.01),
        )
        callbacks = [PrintTableInfo(), *self._callbacks]
        self._scheduler = TaskScheduler(tasks, counts, None, self._strategy, callbacks=callbacks)
        model = XGBModel()
        policies = [SketchPolicy(task, model, seed=options.seed, verbose=0) for task in tasks]
        self._scheduler.tune(tuning, policies)
