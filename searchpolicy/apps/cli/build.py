"""The `build` command."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from searchpolicy.graph.backends.registry import load_backend
from searchpolicy.graph.models.built import BuiltModel
from searchpolicy.graph.options import BuildOptions
from searchpolicy.graph.points import at_words
from searchpolicy.graph.programs.built import BuiltProgram
from searchpolicy.ir.target import Target
from searchpolicy.records.cache.file_format import REPLAY
from searchpolicy.runtime.c_library import find_compiler
from searchpolicy.runtime.executable import exported_name
from searchpolicy.support.dot import dot_checks, dot_folder
from searchpolicy.support.errors import UsageError
from searchpolicy.support.files import require_library_name, require_writable
from searchpolicy.support.formatting import duration, printable

from .cache import layers_table
from .flag_choices import chosen_target
from .report import Report, table
from .runner_choice import chosen_placement
from .task_choice import choose_program

_EXIT_SECONDS = 0.4


@contextmanager
def shared_options(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The BuildOptions that `build` and `debug` both have flags for."""
    names = ("threads", "cache", "log", "seed", "ignore_mismatch")
    options = {name: getattr(args, name) for name in names} | {"backends": args.backend}
    with chosen_placement(args) as placement:
        target = chosen_target(args) if args.target or args.arch else None
        runner = placement.runner_for_layers(None, target or "llvm")
        yield options | {"runner": runner, "cluster": placement.cluster, "target": target}


def require_apart(args: argparse.Namespace, *names: str) -> None:
    """Raise UsageError if two of these flags name the same file."""
    seen: dict[str, str] = {}
    for name in (name for name in names if getattr(args, name)):
        if (other := seen.setdefault(os.path.realpath(getattr(args, name)), name)) != name:
            flags = " and ".join(f"--{word.replace('_', '-')}" for word in (other, name))
            raise UsageError(f"{flags} name the same file, {getattr(args, name)}.")


def require_exportable(args: argparse.Namespace) -> None:
    """Refuse now an --output, --name or --standalone that would fail after a long build."""
    require_library_name(args.output)
    require_writable(args.output)
    exported_name(args.output, args.name, args.standalone)
    if args.standalone:
        find_compiler([Target(chosen_target(args))])


def export_built(args: argparse.Namespace, built: BuiltProgram) -> tuple[dict[str, object], str]:
    """Write the library as those flags say. Returns fields for --json, and how to use it."""
    header = built.export(args.output, args.name, args.standalone, host_only=True)
    fields = built.manifest.fields("target", "threads", "arguments") | {"output": args.output}
    if header:
        text = f"Wrote {args.output}. {header} declares {header.stem}, and says how to call it."
        return fields | {"name": header.stem, "header": str(header)}, text
    arguments = printable(", ".join(argument.name for argument in built.manifest.arguments))
    load = f"tvm.runtime.load_module({os.path.abspath(args.output)!r})"
    return fields, f"Wrote {args.output}. To use it:\n{load}[{args.name!r}]({arguments})"


def build(args: argparse.Namespace) -> Report:
    """Choose a program's tactics, and write its library."""
    require_apart(args, "output", "cache", "log", "save_replay")
    require_exportable(args)
    if args.save_replay:
        require_writable(args.save_replay, REPLAY)
    checks = nullcontext() if args.dot_checks is None else dot_checks(args.dot_checks)
    with dot_folder(args.dot_dir), checks, shared_options(args) as options:
        names = ("editable", "on_miss", "retune", "trials", "replay", "dump_dir")
        # These are checked before a long import.
        chosen = BuildOptions(**{name: getattr(args, name) for name in names}, **options)
        chosen = replace(chosen.like_replay(), backends=[*map(load_backend, args.backend)])
        program = choose_program(args)
        spent = time.monotonic() - args.started + _EXIT_SECONDS
        built = program.build(
            chosen, time_budget=max(args.time - spent, 0.01) if args.time else None
        )
        if not (args.host_only or (args.replay and not args.standalone)):
            built = built.portable(args.standalone)
    whole = built.facts() if isinstance(built, BuiltModel) else {}
    fields, usage = export_built(args, built)
    if args.save_replay:
        built.save_replay(args.save_replay)
    fields |= {"portable": built.manifest.portable, "cache": args.cache, "layers": built.layers}
    fields |= {"measured": all(layer["measured"] for layer in built.layers)}
    text = layers_table(built.layers, "origin") + (whole_text(whole) if whole else "")
    fields |= whole | {"elapsed_s": round(time.monotonic() - args.started, 2)}
    return Report(fields, text + usage)


def whole_text(fields: dict[str, Any]) -> str:
    """A table of what `BuiltModel.facts` gave."""
    seconds, layers = fields["best_s"], fields["layers_s"]
    check, error = fields["check"], fields["max_error"]
    passed = f"passed ({printable(check)}), largest relative error {error:.2g}" if check else ""
    rows = {
        "time": duration(seconds) + printable(at_words(fields.get("timed_sizes") or {}))
        if seconds
        else "not measured",
        "sum of the layers": duration(layers) if layers else "",
        "check": passed,
        "not verified": printable(fields.get("why_unverified") or ""),
        "layout": fields["layout"],
    }
    return table(rows)
