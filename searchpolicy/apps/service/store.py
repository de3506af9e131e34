"""The data folder: a SQLite database of jobs and schedules, and a folder of files for each job."""

from __future__ import annotations

import hashlib
import json
import sqlite3
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from searchpolicy.ir.schedule.steps import PackAhead, steps_text
from searchpolicy.ir.target_text import identity_text
from searchpolicy.records.check import Check
from searchpolicy.records.index import Kind, LogIndex, indexed
from searchpolicy.records.ranking import Rank
from searchpolicy.support.errors import ServiceError, UsageError

from .files import LOG
from .stored import Facts, Settings, StoredJob

VERSION = 2  # A database is of version 1 until it has a job with sizes that vary.
_OLDEST_SQLITE = (3, 35)  # For RETURNING, and for ON CONFLICT with no target.
_APPLICATION = int.from_bytes(b"spol")
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
  number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, identity TEXT NOT NULL, state TEXT NOT NULL,
  created REAL NOT NULL, request TEXT NOT NULL, facts TEXT NOT NULL, progress TEXT NOT NULL,
  result TEXT, error TEXT
);
CREATE INDEX jobs_by_identity ON jobs (identity);
CREATE INDEX jobs_by_state ON jobs (state);
CREATE TABLE settings (
  id INTEGER PRIMARY KEY, definition TEXT NOT NULL, target TEXT NOT NULL, threads INTEGER NOT NULL,
  device TEXT NOT NULL, cache TEXT NOT NULL, estimate INTEGER NOT NULL, packs INTEGER NOT NULL,
  updated REAL NOT NULL, UNIQUE (definition, target, threads, device, cache, estimate, packs)
);
CREATE TABLE records (
  setting INTEGER NOT NULL REFERENCES settings, schedule BLOB NOT NULL, seconds REAL NOT NULL,
  passed TEXT NOT NULL, job TEXT NOT NULL, line TEXT NOT NULL, UNIQUE (setting, schedule)
);
CREATE INDEX records_by_time ON records (setting, seconds);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = 1;
COMMIT;
"""
_ENTER = """
INSERT INTO records VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
SET (seconds, passed, job, line) = (excluded.seconds, excluded.passed, excluded.job, excluded.line)
WHERE line != excluded.line
"""
_DROP = """
DELETE FROM records WHERE schedule = ?2 AND setting IN (
  SELECT b.id FROM settings a JOIN settings b USING (definition, target) WHERE a.id = ?1
)
"""
# `seconds` is a record's rank, and its line has the time to show. As in a log, a tie goes
# to the fuller check.
_BEST_OF_EACH_SETTING = """
SELECT definition, target, threads, device, cache, estimate, seconds, passed, job, line
FROM settings s JOIN records r ON r.rowid = (
  SELECT rowid FROM records WHERE setting = s.id ORDER BY seconds, length(passed) DESC LIMIT 1
)
WHERE definition = ? AND target = ? AND packs <= ? ORDER BY estimate, cache DESC, updated DESC
"""
_JSON_COLUMNS = ("request", "facts", "progress", "result")


class BestRow(NamedTuple):
    """The best schedule of a setting. `passed` names its check, and `line` is from its log."""

    definition: str
    target: str
    threads: int
    device: str
    cache: str
    estimate: bool
    seconds: float
    passed: str
    job: str
    line: str

    @property
    def rank(self) -> Rank:
        return Rank.of(self.seconds, Check.parse(self.passed), self.estimate)


class Store:
    """The database, for use from one thread. A change is on the disk when its method returns."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "service.db"
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise ServiceError(
                f"The service needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, and this "
                f"Python has {sqlite3.sqlite_version}. Upgrade SQLite, or use another Python."
            )
        try:
            self._db = self._connect()
            application, version = (
                self._db.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version")
            )
            if not self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
                self._db.execute("PRAGMA journal_mode = WAL")
                self._db.executescript(_SCHEMA)
            elif application != _APPLICATION:
                raise sqlite3.DatabaseError("it is another program's")
            elif version > VERSION:
                raise UsageError(f"{self._path} is from a newer searchpolicy. Upgrade this one.")
        except sqlite3.Error as error:
            raise UsageError(f"Cannot use the database {self._path}: {error}.") from None

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, timeout=60, check_same_thread=False)
        db.row_factory = sqlite3.Row
        db.execute("PRAGMA synchronous = FULL")
        return db

    def close(self) -> None:
        self._db.close()

    def folder_of(self, job_id: str) -> Path:
        return self.folder / "jobs" / job_id

    def add_job(self, job_id: str, request: Settings, facts: Facts) -> None:
        texts = [json.dumps(msgspec.to_builtins(part)) for part in (request, facts)]
        with self._db:
            self._db.execute(
                "INSERT INTO jobs (id, identity, state, created, request, facts, progress) "
                "VALUES (?, ?, 'queued', ?, ?, ?, '{}')",
                (job_id, facts.identity, time.time(), *texts),
            )
            if request.sizes:
                self._db.execute(f"PRAGMA user_version = {VERSION}")

    def change_job(self, job_id: str, **changes: object) -> None:
        values = [json.dumps(v) if name in _JSON_COLUMNS else v for name, v in changes.items()]
        columns = ", ".join(f"{name} = ?" for name in changes)
        with self._db:
            self._db.execute(f"UPDATE jobs SET {columns} WHERE id = ?", (*values, job_id))

    def delete_job(self, job_id: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM jobs WHERE id = ?", (job_id,))

    def jobs(self, limit: int = -1, offset: int = 0, **wanted: str | None) -> list[StoredJob]:
        """The jobs, newest first. The keywords are values that columns must have."""
        given = {name: value for name, value in wanted.items() if value is not None}
        where = " AND ".join(f"{name} = ?" for name in given) or "1"
        query = f"SELECT * FROM jobs WHERE {where} ORDER BY number DESC LIMIT ? OFFSET ?"
        return [*map(_decoded, self._db.execute(query, (*given.values(), limit, offset)))]

    def job(self, job_id: str) -> StoredJob | None:
        return next(iter(self.jobs(id=job_id)), None)

    def take_records(self, job_id: str) -> None:
        """Enter the good schedules of a job's log, and drop those that failed. For any thread."""
        with (
            warnings.catch_warnings(action="ignore"),
            indexed(self.folder_of(job_id) / LOG) as index,
            closing(self._connect()) as db,
        ):
            entries = [*_entries(index)]
            with db:
                settings = {kind: _setting_id(db, kind) for kind in index.kinds}
                for kind, schedule, seconds, line in entries:
                    key = (settings[kind], schedule)
                    if line:
                        db.execute(_ENTER, (*key, seconds, kind.result.check, job_id, line))
                    else:
                        db.execute(_DROP, key)

    def best(
        self, definition: str, target: str, wanted: Mapping[str, object], packs: bool
    ) -> BestRow | None:
        """The best schedule whose columns have the `wanted` values, where those are not None.

        If several devices or thread counts match, the one that was tuned last is taken.
        """
        rows = self._db.execute(_BEST_OF_EACH_SETTING, (definition, identity_text(target), packs))
        found = [row for row in rows if all(v in (None, row[k]) for k, v in wanted.items())]
        alike = ("threads", "device", "cache", "estimate")
        rivals = (BestRow(*row) for row in found if all(row[k] == found[0][k] for k in alike))
        return min(rivals, key=lambda row: row.rank, default=None)


def _decoded(row: sqlite3.Row) -> StoredJob:
    parts = {name: json.loads(row[name] or "null") for name in _JSON_COLUMNS}
    return msgspec.convert(dict(row) | parts, StoredJob)


def _entries(index: LogIndex) -> Iterator[tuple[Kind, bytes, float, str]]:
    """The failures, which have no line, and then the checked schedules that still stand."""
    failed = index.where(
        lambda kind: not (kind.result.is_good or kind.result.timed_out or kind.result.is_void)
    )
    good = index.where(lambda kind: kind.result.check, index.valid_rows(index.where()))
    for row in np.concatenate([failed, good]).tolist():
        if record := index.record(row):
            steps = steps_text(record.input.state.transform_steps)
            line = index.line(row).decode(errors="replace").strip() if record.result.is_good else ""
            yield (
                index.kind(row),
                hashlib.sha256(steps).digest()[:16],
                record.result.rank_cost,
                line,
            )


def _setting_id(db: sqlite3.Connection, kind: Kind) -> int:
    task, result = kind.task, kind.result
    packs = any(isinstance(step, PackAhead) for step in kind.needs)
    where = (task.definition_hash or "", identity_text(task.target_text), task.threads)
    (number,) = db.execute(
        "INSERT INTO settings VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?) "
        "ON CONFLICT DO UPDATE SET updated = excluded.updated RETURNING id",
        (*where, result.device, result.cache, result.estimate, packs, time.time()),
    ).fetchone()
    return int(number)
