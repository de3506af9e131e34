"""The `report` command."""

from __future__ import annotations

import argparse
import os

from searchpolicy.apps.reporting.writing import write_report
from searchpolicy.support.formatting import counted

from .flag_choices import refuse_flags
from .report import Report
from .task_choice import chosen_model, define


def report(args: argparse.Namespace) -> Report:
    definition, output = None, args.output or f"{os.path.splitext(args.log)[0]}.html"
    if args.workload:
        found = define(args, args.workload).value
        definition = chosen_model(args, found) or found
    else:
        refuse_flags(args, "a --workload", shape=None, dtype=None, input=[], inputs=None, size=None)
    counts = write_report(args.log, output, definition)
    shown = f"{counted(counts['trials'], 'trial')} of {counted(counts['tasks'], 'task')}"
    fields = {"log": args.log, "output": output, "bytes": os.path.getsize(output)}
    return Report(fields | counts, f"Wrote {output}, with {shown}.")
