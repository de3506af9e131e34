"""Search the layers of a program or a model together, on one budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from searchpolicy.cost.xgb_model import XGBModel
from searchpolicy.graph.graph import Layer
from searchpolicy.search.sketch_policy import SketchPolicy
from searchpolicy.tuning.request import Request
from searchpolicy.tuning.run import TuningRun
from searchpolicy.tuning.scheduler.callbacks import PrintTableInfo
from searchpolicy.tuning.scheduler.task_scheduler import TaskScheduler

from .compiler import TacticCompiler


@dataclass(frozen=True)
class LayerSearch:
    """A request's search for layers. Trials go into its log, and each task's run joins `runs`."""

    request: Request
    runs: list[TuningRun]

    def run(
        self,
        compiler: TacticCompiler,
        layers: Sequence[Layer],
        closing_seconds: float,
        confirms_winners: bool = True,
        calls: Sequence[Sequence[Layer]] = (),
    ) -> None:
        """Search, and leave `closing_seconds` of the budget for what follows.

        Where sizes vary, `calls` have the layers that run together. Each call then counts alike,
        however short it is: the search lowers the geometric mean of their times.
        """
        assert compiler.runner
        request, counts = self.request, compiler.count_tasks(layers)
        tasks, model = [*counts], XGBModel()
        scheduler = TaskScheduler(
            tasks, [*counts.values()], strategy=request.strategy, callbacks=[PrintTableInfo()]
        )
        if calls:
            uses = np.array([[n[task] for task in tasks] for n in map(compiler.count_tasks, calls)])
            uses = uses[uses.any(axis=1)]
            scheduler.objective_func = lambda costs: float(np.exp(np.log(uses @ costs).mean()))
        scheduler.confirms_winners, scheduler.as_operators = confirms_winners, not compiler.is_model
        if seconds := request.seconds_left():
            seconds = max(seconds - closing_seconds, 0.01)
        if trials := request.trials:
            if request.trials_are_per_layer and not compiler.is_model:  # A model's are an average.
                scheduler.most_trials_each = trials
            trials = (
                trials * len(tasks) if request.trials_are_per_layer else max(trials, len(tasks))
            )
        options = replace(request, trials=trials).options(tasks[0], compiler.runner, seconds)
        policies = [
            request.primed(SketchPolicy(task, model, seed=request.seed, verbose=0))
            for task in tasks
        ]
        try:
            scheduler.tune(options, policies)
        finally:
            self.runs.extend(scheduler.runs)
