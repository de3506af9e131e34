"""What a TaskScheduler tells as it goes."""

from __future__ import annotations

import os
import time
from typing import Any

from ..errors import UsageError
from ..files import PathLike, make_folder_for, path_text
from ..records.record import FAILURE_COST
from ..tuning.wording import counted, duration


class TaskSchedulerCallback:
    """Both are called for each round."""

    def pre_tune(self, task_scheduler: Any, task_id: int) -> None:
        pass

    def post_tune(self, task_scheduler: Any, task_id: int) -> None:
        pass


class PrintTableInfo(TaskSchedulerCallback):
    """After each round: every task's time, speed, share of the weighted sum, and trials."""

    def post_tune(self, task_scheduler: Any, task_id: int) -> None:
        scheduler = task_scheduler
        if not scheduler.tune_option.verbose:
            return
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        known = scheduler.best_costs < FAILURE_COST
        weighted = scheduler.best_costs * scheduler.task_weights * known
        table = Table("", "task", "time", "GFLOP/s", "share", "trials", box=None)
        for n, (task, cost) in enumerate(zip(scheduler.tasks, scheduler.best_costs, strict=True)):
            flops, cells = task.compute_dag.flop_ct, ["-", "-", "-"]
            if known[n]:
                rate = f"{flops / cost / 1e9:.4g}" if flops > 0 and not scheduler.estimates else "-"
                cells = [duration(cost), rate, f"{weighted[n] / (weighted.sum() or 1):.0%}"]
            name = Text(ascii(task.desc or task.workload_key)[1:-1][:40])
            table.add_row(str(n), name, *cells, str(scheduler.task_trials[n]))
        total = duration(weighted.sum()) if known.all() else "not known yet"
        source = " (every time is an estimate)" * scheduler.estimates
        Console().print(table)
        print(
            f"Estimated total: {total}{source}, after {counted(scheduler.ct, 'trial')}", flush=True
        )


class LogEstimatedLatency(TaskSchedulerCallback):
    """Starts a file anew, and adds a tab-separated line to it after each round."""

    def __init__(self, log_file: PathLike) -> None:
        self.log_file, self._mode = path_text(log_file), "w"

    def post_tune(self, task_scheduler: Any, task_id: int) -> None:
        scheduler = task_scheduler
        is_known = (scheduler.best_costs < FAILURE_COST).all()
        fields = {
            "ElapsedTime(s)": f"{time.monotonic() - scheduler.started:.0f}",
            "EstimatedLatency(ms)": f"{scheduler.cur_score * 1e3:.3f}" if is_known else "N/A",
            "Trials": scheduler.ct,
        }
        try:
            make_folder_for(self.log_file)
            with open(self.log_file, self._mode, encoding="utf-8") as file:
                print(*(word for pair in fields.items() for word in pair), sep="\t", file=file)
        except OSError as error:
            raise UsageError(
                f"Cannot write {os.fspath(self.log_file)}: {error.strerror}."
            ) from None
        self._mode = "a"
