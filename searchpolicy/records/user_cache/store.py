"""Store: a folder of entries with checksums, which is private to its user and bounded in size.

An entry is one file: a line with the format and a checksum of the rest, a line of JSON, and the
bytes of its files. It appears by a rename, so processes need no lock.
"""

from __future__ import annotations

import errno
import hashlib
import itertools
import json
import os
import re
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar, cast, get_args

import msgspec

FORMAT = 1
Kind = Literal["schedule", "code", "check", "tuning", "model"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Facts = TypeVar("Facts")

_START = b"searchpolicy-cache %d " % FORMAT
_FIRST_LINE = len(_START) + 65
_ENTRY, _DRAFT = re.compile(r"([a-z]+)-[0-9a-f]{64}"), re.compile(r"(draft)-\w+")
_CHUNK = 2 << 20  # A file that is written in huge pages can be mapped in them.
_BLOCK, _LONGEST_HEADER = 4096, 1 << 26
_ABANDONED_SECONDS = 3600  # A draft that is older was left by a process that died.
# Listing the folder takes time, so it is done only after this share of the bound is added.
_RECOUNT_SHARE, _TRIMMED_SHARE = 1 / 64, 0.9


class _Header(msgspec.Struct):
    name: str
    sizes: list[int]
    facts: object


@dataclass(frozen=True)
class Stored:
    """An entry's file. `size` is in whole blocks, and `used` is when it was last read."""

    path: Path
    kind: str
    size: int
    used: float


def as_json(value: object, order: Literal["deterministic"] | None = None) -> str:
    """It takes NumPy's scalars and TVM's strings too. With an `order`, sets are sorted."""
    plain = msgspec.to_builtins(value, order=order, str_keys=True, enc_hook=_scalar)
    return json.dumps(plain)


def _scalar(value: object) -> object:
    return value.item() if hasattr(value, "item") else str.__str__(cast(str, value))


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can have written a file, or what is in a folder."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


class Store:
    """Entries by kind and key, in at most `limit` bytes. No fault of the disk is an error."""

    def __init__(self, folder: Path, limit: int, warns: bool = True) -> None:
        self.folder, self.limit = folder, limit
        self._room = 0  # What may be added before the folder is listed again.
        self._warns = warns  # Once, of a fault of the disk.

    def _path(self, kind: Kind, key: str) -> Path:
        return self.folder / f"{kind}-{key}"

    @property
    def is_writable(self) -> bool:
        return os.access(self.folder, os.W_OK)

    def has(self, kind: Kind, key: str) -> bool:
        """Whether there is such an entry, which may yet prove to be damaged."""
        return os.path.exists(self._path(kind, key))

    def fetch(
        self, kind: Kind, key: str, form: type[Facts], into: Sequence[Path] = ()
    ) -> Facts | None:
        """An entry's facts, or None if it is missing or damaged. Its files are copied `into`."""
        path = self._path(kind, key)
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                facts = msgspec.convert(_read(file, path.name, into), form)
        except (OSError, ValueError, RecursionError, msgspec.ValidationError):
            for copy in into:
                copy.unlink(missing_ok=True)
            return None
        with suppress(OSError):
            os.utime(path)
        return facts

    def keep(self, kind: Kind, key: str, facts: object, files: Sequence[Path] = ()) -> bool:
        """Add or replace an entry, unless it would take over half of the bound."""
        path = self._path(kind, key)
        try:
            sizes = [file.stat().st_size for file in files]
            header = as_json(_Header(path.name, sizes, facts)) + "\n"
            if (size := _in_blocks(_FIRST_LINE + len(header) + sum(sizes))) > self.limit / 2:
                return False
            self._make_room(size)
            if size > shutil.disk_usage(self.folder).free / 2:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            _write(path, header.encode(), files)
        except OSError as error:
            if self._warns:
                self._warns = False
                why = f"Cannot write to the cache in {self.folder.parent}: {error.strerror}"
                warnings.warn(f"{why}. Later builds will do this work again.", stacklevel=2)
            return False
        return True

    def _listed(self, pattern: re.Pattern[str]) -> Iterator[Stored]:
        with suppress(FileNotFoundError), os.scandir(self.folder) as files:
            for file in files:
                if match := pattern.fullmatch(file.name):
                    with suppress(FileNotFoundError):  # Another process has removed it.
                        status = file.stat(follow_symlinks=False)
                        size = _in_blocks(status.st_size)
                        yield Stored(Path(file.path), match[1], size, status.st_mtime)

    def entries(self) -> list[Stored]:
        return [*self._listed(_ENTRY)]

    def remove(self, entries: Sequence[Stored]) -> None:
        """Remove these, and any abandoned drafts."""
        old = time.time() - _ABANDONED_SECONDS
        for each in (*entries, *(draft for draft in self._listed(_DRAFT) if draft.used < old)):
            each.path.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """Evict what was least recently used. Tuning is small and dear, so it goes last."""
        self._room -= size
        if self._room >= 0:
            return
        entries = sorted(self.entries(), key=lambda entry: (entry.kind == "tuning", entry.used))
        total, evicted = size + sum(entry.size for entry in entries), []
        for entry in entries if total > self.limit else ():
            if total > _TRIMMED_SHARE * self.limit:
                total -= entry.size
                evicted.append(entry)
        self.remove(evicted)
        self._room = min(self.limit - total, int(_RECOUNT_SHARE * self.limit))


def _in_blocks(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _read(file: BinaryIO, name: str, into: Sequence[Path]) -> object:
    """Copy out an entry's files, and return its facts. Raises ValueError if it is damaged."""
    status = os.fstat(file.fileno())
    if not (stat.S_ISREG(status.st_mode) and is_private(status)):
        raise ValueError("another user may have written it")
    first, line = file.read(_FIRST_LINE), file.readline(_LONGEST_HEADER)
    header, digest = msgspec.convert(json.loads(line), _Header), hashlib.sha256(line)
    if header.name != name or file.tell() + sum(header.sizes) != status.st_size:
        raise ValueError("it is another entry, or only a part of one")
    for path, size in zip(into, header.sizes, strict=True):
        with open(path, "wb") as copy:
            for start in range(0, size, _CHUNK):
                digest.update(chunk := file.read(min(_CHUNK, size - start)))
                copy.write(chunk)
    if first != _START + digest.hexdigest().encode() + b"\n":
        raise ValueError("its checksum is wrong")
    return header.facts


def _chunks(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            yield chunk


def _write(path: Path, header: bytes, files: Sequence[Path]) -> None:
    descriptor, draft = tempfile.mkstemp(prefix="draft-", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            digest = hashlib.sha256()
            file.seek(_FIRST_LINE)
            for chunk in itertools.chain([header], *map(_chunks, files)):
                digest.update(chunk)
                file.write(chunk)
            file.seek(0)
            file.write(_START + digest.hexdigest().encode() + b"\n")
        os.replace(draft, path)  # With no fsync: what a crash leaves fails its checksum.
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise
