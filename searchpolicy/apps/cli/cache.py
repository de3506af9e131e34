"""The `cache` commands, and `inspect`. They read files, and need no TVM."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from searchpolicy.records.cache.entries import Entry
from searchpolicy.records.cache.timing_cache import Selection, TimingCache, merge_files
from searchpolicy.records.user_cache.settings import cache_folder, cache_limit
from searchpolicy.records.user_cache.store import KINDS, Store, Stored
from searchpolicy.runtime.manifest import read_manifest
from searchpolicy.support.errors import CacheError
from searchpolicy.support.files import file_errors
from searchpolicy.support.formatting import counted, duration, printable

from .report import Report, columns, table


def time_of(tactic: Mapping[str, Any]) -> str:
    if tactic.get("seconds") is not None:
        return duration(tactic["seconds"])
    estimate = tactic.get("estimate_s")
    return "not timed" if estimate is None else f"{duration(estimate)} (estimate)"


def layers_table(layers: Sequence[Mapping[str, Any]], *more: str) -> str:
    rows = (
        [
            *(layer[name] or "" for name in ("layer", "kernel", "hash")),
            time_of(layer),
            layer.get("check") or "none",
            *(layer[name] for name in more),
        ]
        for layer in layers
    )
    return columns([["layer", "kernel", "hash", "time", "check", *more], *rows])


def inspect(args: argparse.Namespace) -> Report:
    manifest = read_manifest(args.library)
    threads = counted(manifest.threads, "thread") if manifest.threads else ""
    reach = "" if manifest.portable else "for its own host only"
    about = ", ".join(filter(None, (manifest.target, threads, reach)))
    if sizes := [f"{name} from {low} to {high}" for name, (low, high) in manifest.sizes.items()]:
        about += f"; {', '.join([*sizes, *(cap.requirement for cap in manifest.caps)])}"
    return Report(list(manifest.layers), f"{printable(about)}\n{layers_table(manifest.layers)}")


def _profile(entry: Entry, in_full: bool) -> str:
    """An entry's profiling table. `in_full` adds the checks, and what the entry was made for."""
    rows = [["", "hash", "kernel", "time", "ratio", "scratch", "check", ""]]
    for tactic in entry.tactics:
        star = note = ""
        if tactic is entry.tactic:
            star, note = "*", "pinned" if entry.pinned else "selected"
        ratio = f"{share:.2f}" if (share := entry.ratio(tactic)) else ""
        costs = [time_of(tactic.facts()), ratio, f"{tactic.scratch_bytes} B"]
        status = [str(tactic.check) or "none", "banned" if tactic.banned else tactic.error or note]
        rows.append([star, tactic.hash, tactic.kernel, *costs, *status])
    heading = printable(f"{', '.join(entry.layers)}  {entry.key.text}")
    if not in_full:
        return f"{heading}\n{columns([[*row[:-2], row[-1]] for row in rows])}"
    fields, names = (
        entry.table(),
        ("shapes", "definition", "target", "threads", "device", "version"),
    )
    about = {name: printable(str(fields[name] or "")) for name in names}
    return f"{heading}\n{table(about)}{columns(rows)}"


def _side(selection: Selection | None) -> str:
    if selection is None:
        return "no entry"
    words = [selection["kernel"] or "nothing selected"]
    if selection["pinned"]:
        words.append("pinned")
    return ", ".join([*words, *(f"bans {digest}" for digest in selection["banned"])])


def _merge(args: argparse.Namespace) -> Report:
    output = args.output or args.files[0]
    merged, conflicts = merge_files(args.files, output, args.ignore_mismatch)
    text = f"{output} now has {counted(len(merged.entries), 'key')}."
    for row in conflicts:
        sides = printable(f"{row['layer']} ({_side(row['left'])}; {_side(row['right'])})")
        text += f"\nThe caches differed on {sides}. It now uses {row['selected']}."
    return Report({"output": output, "entries": len(merged.entries), "conflicts": conflicts}, text)


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"


def _totals(entries: Sequence[Stored]) -> dict[str, int]:
    return {"entries": len(entries), "bytes": sum(entry.size for entry in entries)}


def _user_cache(args: argparse.Namespace) -> Report:
    store = Store(cache_folder(), cache_limit())
    folder = str(store.folder.parent)
    with file_errors(CacheError, "use the cache in", folder):
        entries = store.entries()
        if args.action == "clear":
            entries = [e for e in entries if not (args.keep_tuning and e.kind == "tuning")]
            store.remove(entries)
    total = _totals(entries)
    if args.action == "clear":
        text = f"Removed {counted(len(entries), 'file')}, {_size(total['bytes'])}, from {folder}."
        return Report({"folder": folder, **total}, text)
    kinds = {kind: _totals([entry for entry in entries if entry.kind == kind]) for kind in KINDS}
    bound = f"of at most {_size(store.limit)}" if store.limit else "and it is turned off"
    rows = [[kind, held["entries"], _size(held["bytes"])] for kind, held in kinds.items()]
    text = f"{folder} holds {_size(total['bytes'])}, {bound}.\n"
    fields = {"folder": folder, "limit_bytes": store.limit, **total, "kinds": kinds}
    return Report(fields, text + columns([["kind", "entries", "size"], *rows]))


def cache(args: argparse.Namespace) -> Report:
    if args.action in ("info", "clear"):
        return _user_cache(args)
    if args.action == "merge":
        return _merge(args)
    held = TimingCache.existing(args.file)
    if args.action == "diff":
        found = held.diff(args.other)
        rows = [[r["layer"], r["key"], _side(r["left"]), _side(r["right"])] for r in found]
        text = columns([["layer", "key", args.file, args.other], *rows])
        return Report(found, text if found else "They build every layer alike.")
    if args.action == "list" or args.key is None:
        text = "\n".join(_profile(entry, args.action == "show") for entry in held.entries)
        return Report(held.list(), text or "The cache is empty.")
    if args.action != "show":
        getattr(held, args.action)(args.key, args.hash)
    return Report(held.show(args.key), _profile(held.entry(args.key), args.action == "show"))
