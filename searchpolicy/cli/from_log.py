"""The commands that work on a log's best record: `show`, `verify` and `export`."""

from __future__ import annotations

import argparse
import json
import os
from contextlib import suppress
from typing import Any

from ..errors import LogError, TuningError, UsageError
from ..records.log_file import RecordReader, save_records
from ..records.record import Record
from ..specs import is_spec
from ..trials.verification import verify_state
from ..tuning.kernel import Kernel
from ..tuning.run import wrong_answer
from ..tuning.search_task import best_record
from ..tuning.wording import duration
from ..workloads import BUILT_IN
from .parser import DEFAULT_LOG
from .report import FAILED, Report, table
from .task_choice import Choice, choose_task


def _logged_workloads(log: str) -> dict[str, list[Any]]:
    found = {}
    for measured, _ in RecordReader(log):
        with suppress(ValueError, TypeError):
            name, *arguments = json.loads(measured.task.workload_key)
            found[measured.task.workload_key] = [str(name), *arguments]
    return found


def _choose(args: argparse.Namespace) -> tuple[Choice, str]:
    """What the flags leave open is taken from the log, if that has only one answer."""
    name, log = args.workload, args.log or DEFAULT_LOG
    is_log = name and name not in BUILT_IN and not is_spec(name)
    if is_log and args.log is None and (os.path.exists(name) or "." in name):
        name, log = None, name
    if not os.path.exists(log):
        raise LogError(f"The log {log} does not exist. Tune first, or check the path.")
    if name and (args.shape or args.dtype):
        return choose_task(args, name), log
    logged = _logged_workloads(log)
    matches = [
        key for key, parts in logged.items() if name is None or parts[0] == name.rpartition(":")[2]
    ]
    if len(matches) == 1:
        logged_name, *arguments = logged[matches[0]]
        if (
            name is None
            and logged_name not in BUILT_IN
            and "_auto_scheduler_test" not in logged_name
        ):
            raise UsageError(
                f"The log is for {matches[0]}. Say where that is defined, "
                "as file.py:name, and give --log."
            )
        return choose_task(
            args, name or logged_name, None if args.shape or args.dtype else arguments
        ), log
    if name is None and not matches:
        raise LogError(f"The log {log} has no records. Tune first, or check the path.")
    if len(matches) > 1:
        listed = ", ".join(matches[:5]) + " and more" * (len(matches) > 5)
        raise UsageError(
            f"The log {log} has several workloads: {listed}. Name one, with its --shape."
        )
    return choose_task(args, name), log


def _best(args: argparse.Namespace) -> tuple[Choice, Record, dict[str, Any]]:
    choice, log = _choose(args)
    record, task = best_record(choice.task, log), choice.task
    fields = {
        "workload": json.loads(task.workload_key)[0],
        "workload_key": task.workload_key,
        "target": task.target_text,
        "measured": True,
        "best_s": record[1].mean_cost,
        "check": record[1].check or None,
        "log": log,
    }
    return choice, record, fields


def show(args: argparse.Namespace) -> Report:
    choice, record, fields = _best(args)
    text = Kernel(choice.task, record).source(args.format)
    return Report(fields | {"format": args.format, "text": text}, text)


def verify(args: argparse.Namespace) -> Report:
    choice, (measured, result), fields = _best(args)
    try:
        verdict = verify_state(choice.task, measured.state)
    except TuningError as error:
        problem = str(error)
        with suppress(LogError):
            save_records(fields["log"], [measured], [wrong_answer(error)])
            problem += " The log now marks this schedule as wrong."
        return Report(fields | {"verified": False, "error": str(error)}, "", FAILED, problem)
    rows = {
        "workload": choice.label,
        "check": f"passed ({verdict.check}), largest relative error {verdict.error:.2g}",
        "logged time": duration(result.mean_cost),
        "naive build": duration(verdict.naive_seconds or 0),
    }
    found = {
        "verified": True,
        "check": verdict.check,
        "max_error": verdict.error,
        "naive_s": verdict.naive_seconds,
    }
    return Report(fields | found, table(rows))


def export(args: argparse.Namespace) -> Report:
    choice, record, fields = _best(args)
    Kernel(choice.task, record).export(args.output, args.name)
    text = (
        f"Wrote {choice.label} to {args.output}. "
        f"To use it, with TVM_NUM_THREADS={choice.task.threads}:\n"
        f"function = tvm.runtime.load_module({os.path.abspath(args.output)!r})[{args.name!r}]"
    )
    return Report(
        fields | {"output": args.output, "name": args.name, "threads": choice.task.threads}, text
    )
