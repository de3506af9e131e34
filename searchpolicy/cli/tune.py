"""The `tune` command."""

from __future__ import annotations

import argparse
import math
import time
from typing import Any

from ..errors import UsageError
from ..records.log_file import require_appendable
from ..scoring.models import AnalyticModel, RandomModel
from ..scoring.xgb_model import XGBModel
from ..search.policy import EmptyPolicy, SearchPolicy
from ..search.sketch_policy import SketchPolicy
from ..sketches.custom import load_rules
from ..target import require_runnable
from ..tasks.task import Task
from ..trials.callbacks import RecordToFile
from ..trials.peak import measure_peak
from ..tuning.options import TuningOptions
from ..tuning.run import TuningRun
from ..tuning.short_api import DEFAULT_SECONDS
from ..tuning.wording import duration, failure_counts
from .parser import DEFAULT_LOG
from .progress import Progress
from .report import DONE, FAILED, INTERRUPTED, Report, table
from .task_choice import Choice, choose_task

_MODELS = {"xgb": XGBModel, "analytic": AnalyticModel, "random": RandomModel}
# Starting Python, measuring the machine's peak and exiting all count against --time.
_OVERHEAD_SECONDS = 0.8


def _policy(args: argparse.Namespace, task: Task) -> SearchPolicy:
    if args.policy == "empty":
        if args.rule:
            raise UsageError("The empty policy takes no --rule. Use --policy sketch.")
        return EmptyPolicy(task)
    policy = SketchPolicy(task, _MODELS[args.cost_model](), seed=args.seed)
    for spec in dict.fromkeys(args.rule):
        for rule in load_rules(spec):
            policy.add_rule(rule)
    return policy


def tune(args: argparse.Namespace) -> Report:
    choice, log = choose_task(args, args.workload), args.log or DEFAULT_LOG
    task = choice.task
    require_runnable(task.target)
    policy = _policy(args, task)
    require_appendable(log)
    seconds = args.time or (None if args.trials else DEFAULT_SECONDS)
    budget = seconds and max(seconds - _OVERHEAD_SECONDS, seconds / 2)
    options = TuningOptions(
        args.trials or 0, verbose=0, measure_callbacks=[RecordToFile(log)], time_budget=budget
    )
    run = TuningRun(task, options, policy, args.started)
    progress = Progress(run, choice.label)
    run.measurer.callbacks.append(progress)
    peak, status = None, DONE
    try:
        with progress.showing():
            run.run()
        if run.best:
            peak = measure_peak(task, args.started + seconds - 0.2 if seconds else math.inf)
    except KeyboardInterrupt:
        status = INTERRUPTED
    fields = _fields(args, run, log, peak) | {"interrupted": status == INTERRUPTED}
    if run.best is None:
        return Report(fields, "", status or FAILED, f"{run.ending} {run.outcome()}")
    usage = _usage(args, choice, log)
    return Report(fields | {"usage": usage}, _summary(fields, run, choice.label, usage), status)


def _fields(
    args: argparse.Namespace, run: TuningRun, log: str, peak: float | None
) -> dict[str, Any]:
    task, verdict = run.task, run.verdict
    result = run.best[1] if run.best else None
    best = result.mean_cost if result else None
    rate = task.compute_dag.flop_ct / best if best and task.compute_dag.flop_ct > 0 else None
    naive = verdict.naive_seconds if verdict else None
    return {
        "workload": args.workload,
        "workload_key": task.workload_key,
        "target": task.target_text,
        "threads": task.threads,
        "trials": run.measurer.trials,
        "resumed_trials": run.resumed,
        "failures": dict(run.measurer.failures),
        "elapsed_s": round(time.monotonic() - args.started, 3),
        "ending": run.ending,
        "measured": best is not None,
        "best_s": best,
        "gflops": rate and rate / 1e9,
        "peak_gflops": peak and peak / 1e9,
        "peak_share": rate / peak if rate and peak else None,
        "naive_s": naive,
        "speedup_over_naive": naive / best if naive and best else None,
        "verified": result is not None,
        "check": result.check if result else None,
        "max_error": verdict.error if verdict else None,
        "seed": getattr(run.policy, "seed", args.seed),
        "log": log,
    }


def _usage(args: argparse.Namespace, choice: Choice, log: str) -> str:
    options = "".join(
        f", {key}={value!r}" for key in ("target", "threads") if (value := getattr(args, key))
    )
    definition = choice.task.compute_dag.definition
    arrays = ", ".join(f"{t.name} {t.dtype}{list(t.shape)}" for t in definition.arguments)
    lines = [
        *choice.imports,
        "import searchpolicy as sp",
        f"kernel = sp.load({choice.expression}, {log!r}{options})",
    ]
    return "\n".join([*lines, f"# Call kernel(...) with these arrays: {' '.join(arrays.split())}"])


def _summary(fields: dict[str, Any], run: TuningRun, label: str, usage: str) -> str:
    rate, share, naive, error = (
        fields[key] for key in ("gflops", "peak_share", "naive_s", "max_error")
    )
    of_peak = (
        f", {share:.0%} of this machine's measured peak ({fields['peak_gflops']:.4g})"
        if share
        else ""
    )
    rows = {
        "workload": label,
        "time": duration(fields["best_s"]),
        "speed": rate and f"{rate:.4g} GFLOP/s{of_peak}",
        "naive build": naive
        and f"{duration(naive)}: a speed-up of {fields['speedup_over_naive']:.1f}x",
        "check": f"passed ({fields['check']})"
        + ("" if error is None else f", largest relative error {error:.2g}"),
        "trials": f"{fields['trials']} in {fields['elapsed_s']:.1f} s"
        + f", after {run.resumed} from the log" * bool(run.resumed),
        "failures": failure_counts(fields["failures"]),
        "seed": fields["seed"],
        "log": fields["log"],
    }
    return f"\n{run.ending} The best kernel:\n{table(rows)}\nTo use it:\n{usage}\n"
