"""Which records belong to a task, and which of them is best."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from measure.outcome import MeasureErrorNo

from ..errors import LogError
from ..files import PathLike, path_text
from ..target_text import parse_target, target_kind
from ..tasks.workload_key import calc_workload_dis_factor, decode_workload_key
from .log_file import RecordReader, replace_log
from .record import MeasureInput, MeasureResult, Record, schedule_key

if TYPE_CHECKING:
    from ..tasks.task import Task


def standing(records: Iterable[Record]) -> list[Record]:
    """The best good record of each schedule, unless it failed later or was ever wrong."""
    kept: dict[tuple[Any, ...], Record] = {}
    wrong = set()
    for measured, result in records:
        key = schedule_key(measured)
        if not result.is_good:
            if not result.estimate or (key in kept and kept[key][1].estimate):
                kept.pop(key, None)
            if result.error_no == MeasureErrorNo.WRONG_ANSWER:
                kept.pop(key, None)
                wrong.add(key)
        elif key not in wrong and (key not in kept or result.merit < kept[key][1].merit):
            kept[key] = (measured, result)
    return list(kept.values())


def _distance(workload_key: str, measured: MeasureInput, include_compatible: bool) -> float:
    logged = measured.task.workload_key
    if logged == workload_key:
        return 1.0
    factor = calc_workload_dis_factor(
        decode_workload_key(workload_key), decode_workload_key(logged)
    )
    return factor if include_compatible or factor == 1 else math.inf


def load_best_record(
    filename: PathLike,
    workload_key: str | None = None,
    target: Any = None,
    include_compatible: bool = False,
) -> tuple[MeasureInput | None, MeasureResult | None]:
    """The good record with the lowest cost, or `(None, None)`. Only the target's kind counts."""
    kind = parse_target(target).get("kind") if isinstance(target, str) else None
    if target is not None and kind is None:
        from ..target import Target

        kind = Target(target).kind.name

    def distance(measured: MeasureInput) -> float:
        if kind is not None and target_kind(measured.task.target_text) != kind:
            return math.inf
        return (
            1.0 if workload_key is None else _distance(workload_key, measured, include_compatible)
        )

    found = standing(record for record in RecordReader(filename) if distance(record[0]) < math.inf)
    if not found:
        return None, None
    return min(
        found, key=lambda record: (record[1].standing, record[1].mean_cost * distance(record[0]))
    )


def _is_of_definition(task: Task, measured: MeasureInput) -> bool:
    if measured.task.definition_hash is not None:
        return bool(measured.task.definition_hash == task.definition_hash)
    return _distance(task.workload_key, measured, False) == 1


def belongs_to(task: Task, measured: MeasureInput) -> bool:
    return _is_of_definition(task, measured) and task.target.matches(measured.task.target_text)


def records_for_kind(task: Task, log: PathLike) -> Iterator[Record]:
    """Those of any definition for the task's kind of target. A missing log has none."""
    for measured, result in RecordReader(log) if os.path.exists(log) else ():
        if target_kind(measured.task.target_text) == task.target.kind.name:
            yield measured, result


def records_of(task: Task, log: PathLike) -> list[Record]:
    """Those of the task's definition that it could have made itself, failures too."""
    return [
        (measured, result)
        for measured, result in records_for_kind(task, log)
        if _is_of_definition(task, measured) and task.allows(measured.state.transform_steps)
    ]


def best_for(task: Task, log: PathLike, include_compatible: bool = False) -> Record:
    """The record to apply. If there is none, the error says why."""
    if not os.path.exists(path_text(log)):
        raise LogError(f"The log {os.fspath(log)} does not exist. Tune first, or check the path.")

    def distance(measured: MeasureInput) -> float:
        if _is_of_definition(task, measured):
            return 1.0
        factor = _distance(task.workload_key, measured, include_compatible)
        return math.inf if factor == 1 else factor

    reader, records = RecordReader(log), []
    others: Counter[str] = Counter()
    for measured, result in reader:
        if distance(measured) == math.inf:
            changed = _distance(task.workload_key, measured, False) == 1
            others[
                "for another definition under the same name" if changed else "for other workloads"
            ] += 1
        elif not task.target.matches(measured.task.target_text):
            others[f"for the target {measured.task.target_text!r}"] += 1
        elif not task.allows(measured.state.transform_steps):
            others["tuned with other constants, or with vector maths"] += 1
        else:
            records.append((measured, result))
    if good := standing(records):
        # Times with different numbers of threads cannot be compared, so this task's come first.
        return min(
            good,
            key=lambda r: (
                r[1].standing,
                r[0].task.threads != task.threads,
                r[1].mean_cost * distance(r[0]),
            ),
        )
    others.update(
        f"that failed with {result.error_name}" for _, result in records if not result.is_good
    )
    others.update("that cannot be read" for _ in reader.bad_lines)
    held = ", ".join(f"{count} {what}" for what, count in others.most_common(6)) or "no records"
    raise LogError(
        f"The log {os.fspath(log)} has no good record for {task.workload_key} on "
        f"{task.target_text!r}. It has {held}. Tune this task first."
    )


def distill_record_file(in_file: PathLike, out_file: PathLike) -> None:
    """Rewrite `out_file` with the best record for each workload and target, from both files."""
    if not os.path.exists(in_file):
        raise LogError(f"The log {os.fspath(in_file)} does not exist.")
    records: list[Record] = []
    if os.path.exists(out_file):
        existing = RecordReader(out_file)
        records += existing
        if existing.bad_lines:
            raise LogError(f"{existing.describe_bad_lines()} Rewriting the file would lose that.")
    best: dict[tuple[Any, ...], Record] = {}
    for record in sorted(standing([*records, *RecordReader(in_file)]), key=lambda r: r[1].merit):
        best.setdefault((record[0].task.workload_key, *schedule_key(record[0])[:-1]), record)
    replace_log(out_file, best.values())
