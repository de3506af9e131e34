"""Carry the results of searches from one process to the next, through the user cache."""

from __future__ import annotations

from collections.abc import Iterable

from searchpolicy.records.user_cache.tuned import recalled, remember
from searchpolicy.search.policy import SearchPolicy
from searchpolicy.trials.runners.local import LocalRunner

from .run import TuningRun


def start_from_best(policy: SearchPolicy) -> None:
    """Have a search first try what did best earlier. It is checked and timed as any trial is."""
    task = policy.search_task
    caches = dict.fromkeys([task.cache, "hot", "cold"])
    policy.warm_start([state for cache in caches for state, _ in recalled(task, cache)])


def remember_winners(runs: Iterable[TuningRun]) -> None:
    """Keep the winners that were timed on this CPU. With given data, a time may be its own."""
    for run in runs:
        task, best = run.task, run.best
        is_here = type(run.runner) is LocalRunner and not task.gpu
        is_plain = not (task.problem.inputs or task.problem.input_names)
        if is_here and is_plain and best and best.result.is_good and best.result.checked:
            remember(task, [leader.record for leader in run.leaders])
