"""The flags of the commands on programs: `build`, `run`, `cache` and `debug`."""

from __future__ import annotations

import argparse

from .flag_types import (
    add_export,
    add_json,
    add_model,
    add_runner,
    add_sizes,
    add_target,
    at_least,
    seconds,
    size_value,
)

_PROGRAM = "an ONNX file, a name from `workloads`, or file.py:name or module:name"


def _add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workload", metavar="PROGRAM", help=_PROGRAM)
    add_target(parser)
    add_model(parser)
    add_sizes(parser)
    parser.add_argument("--cache", metavar="FILE", help="the timing cache")
    parser.add_argument("--log", metavar="FILE", help="a tuning log, whose best schedules compete")
    parser.add_argument(
        "--backend",
        action="append",
        default=[],
        metavar="SPEC",
        help="add a backend: blas, file.py:name or module:name",
    )
    parser.add_argument(
        "--ignore-mismatch", action="store_true", help="use a cache of another device or version"
    )
    parser.add_argument("--seed", type=at_least(0), metavar="N", help="default: drawn at random")
    add_runner(parser)


def add_build(parser: argparse.ArgumentParser) -> None:
    _add_program(parser)
    add_export(parser)
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="OUT.so")
    add("--editable", action="store_true", help="give identical layers an entry each")
    add(
        "--on-miss",
        choices=["tune", "default", "error"],
        default="tune",
        help="for a layer that the cache lacks (default: tune)",
    )
    add("--retune", action="store_true", help="also tune the layers that hit; pins stay")
    add("--time", type=seconds, metavar="SECONDS", help="for all layers together (default: 30)")
    add("--trials", type=at_least(1), metavar="N", help="of the search, for each layer")
    add("--replay", metavar="FILE", help="build exactly what this replay file says")
    add("--save-replay", metavar="FILE", help="write this build's replay file")
    add("--host-only", action="store_true", help="keep tactics that work only on this host")
    add("--dump-dir", metavar="DIR", help="write each layer's TIR and assembly there")
    add("--dot-checks", metavar="A:B", help="the checkpoints to draw, such as FINAL or ALL")
    add("--dot-dir", metavar="DIR", help="where to draw them (default: here)")


def add_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("library", metavar="OUT.so")
    add("--inputs", metavar="FILE.npz", help="data by the inputs' names (default: random)")
    add(
        "--size",
        type=size_value,
        action="append",
        default=[],
        metavar="NAME=N",
        help="of the random inputs, for a size that varies (default: the largest)",
    )
    add("--outputs", metavar="FILE.npz", help="write the outputs there")
    add("--time", type=seconds, default=1.0, metavar="SECONDS", help="of timing (default: 1)")
    add("--profile", action="store_true", help="also time each layer, in place")


def add_cache(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    def action(name: str, text: str, *words: str) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        for word in words:
            name = word.strip("[]")
            added.add_argument(
                name.lower(),
                metavar=name,
                nargs="?" if name != word else None,
                help="an entry's key, or its layer's name" if name == "KEY" else None,
            )
        add_json(added)
        return added

    action("info", "tell where the user cache is, and what it holds")
    action("clear", "empty the user cache").add_argument(
        "--keep-tuning", action="store_true", help="keep the schedules that searches found"
    )
    action("list", "print every layer's tactics", "FILE")
    action("show", "print all that is known of one entry, or of each", "FILE", "[KEY]")
    action("set", "pin a tactic", "FILE", "KEY", "HASH")
    action("unset", "undo the pin, or one tactic's pin or ban", "FILE", "KEY", "[HASH]")
    action("ban", "never use a tactic", "FILE", "KEY", "HASH")
    action("diff", "list the entries in which two caches differ", "FILE", "OTHER")
    merge = action("merge", "join caches, or the sides of one with git's conflict markers")
    merge.add_argument("files", nargs="+", metavar="FILE")
    merge.add_argument("-o", "--output", metavar="OUT", help="default: the first FILE")
    merge.add_argument(
        "--ignore-mismatch", action="store_true", help="join those of other devices or versions"
    )


def _until(text: str) -> str | int:
    if text.strip().lower() in ("good", "bad"):
        return text.strip().lower()
    try:
        return int(at_least(1)(text))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not good, bad or a count") from None


def _add_verdict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="OUT.so", help="where each build lies while it is checked")
    add("--save-replay", metavar="FILE", help="where its replay file lies then")
    add(
        "--artifacts",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="more files to sort with each build, such as the check's own",
    )
    add("--ask", action="store_true", help="ask for each verdict")
    add("--timeout", type=seconds, default=60, metavar="SECONDS", help="of a check (default: 60)")
    for flag, kind, metavar, text in (
        ("--fail-code", int, "N", "only these exit statuses are bad"),
        ("--ignore-fail-code", int, "N", "these exit statuses are good"),
        ("--fail-regex", str, "REGEX", "a build is bad only if the check prints a match"),
    ):
        add(flag, type=kind, nargs="+", action="extend", default=[], metavar=metavar, help=text)
    add(
        "--check",
        nargs=argparse.REMAINDER,
        help="the rest of the line is the command that gives the verdict; by default we compare "
        "with the naive build",
    )


def add_debug(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    build = actions.add_parser("build", help="build with differing tactics, and sort the builds")
    diff = actions.add_parser("diff-tactics", help="rank the tactics of the bad builds")
    reduce = actions.add_parser("reduce", help="bisect to the guilty layer and tactic")
    for action in (build, reduce):
        _add_program(action)
    build.add_argument("--until", type=_until, required=True, metavar="good|bad|N")
    build.add_argument(
        "--max-builds", type=at_least(1), default=100, metavar="N", help="default: 100"
    )
    for verdict in ("good", "bad"):
        text = f"a replay file or a folder of them (default: {verdict}/ in --art-dir)"
        diff.add_argument(f"--{verdict}", metavar="PATH", help=text)
        text = f"a replay file (default: the first in {verdict}/ in --art-dir)"
        reduce.add_argument(f"--{verdict}", metavar="REPLAY", help=text)
    reduce.add_argument("--ban", action="store_true", help="ban the culprit in the --cache")
    for action in (build, diff, reduce):
        action.add_argument(
            "--art-dir",
            "--dir",
            default="artifacts",
            metavar="DIR",
            help="it holds good/ and bad/ (default: artifacts)",
        )
        add_json(action)
    for action in (build, reduce):
        _add_verdict(action)
