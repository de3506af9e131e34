"""Carry the results of searches from one process to the next, through the user cache."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable
from contextlib import suppress

from searchpolicy.records.selection import candidates
from searchpolicy.records.user_cache.tuned import recalled, remember
from searchpolicy.search.policy import SearchPolicy
from searchpolicy.support.errors import LogError
from searchpolicy.support.files import PathLike
from searchpolicy.trials.runners.local import LocalRunner

from .run import TuningRun


def start_from_best(policy: SearchPolicy) -> None:
    """Have a search first try what did best earlier. It is checked and timed as any trial is."""
    task = policy.search_task
    caches = dict.fromkeys([task.cache, "hot", "cold"])
    policy.warm_start([state for cache in caches for state, _ in recalled(task, cache)])


def remember_winners(runs: Iterable[TuningRun], log: PathLike | None = None) -> None:
    """Keep the winners that these runs timed on this CPU. A `log` has those that won in a model."""
    for run in runs:
        task, ranked = run.task, [leader.record for leader in run.leaders]
        has_own_data = task.problem.inputs or task.problem.input_names  # Its time may hang on them.
        if type(run.runner) is not LocalRunner or task.gpu or has_own_data or not ranked:
            continue
        with suppress(LogError):
            ranked[:0] = itertools.islice(candidates(task, log), 1) if log else ()
        result = ranked[0].result
        is_of_this_run = result.timestamp >= time.time() - run.elapsed - 1
        if result.checked and is_of_this_run and result.device == task.device.name:
            remember(task, ranked)
