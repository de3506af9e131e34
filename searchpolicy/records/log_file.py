"""Read and append to log files."""

from __future__ import annotations

import codecs
import fcntl
import io
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import LogError
from ..files import PathLike, make_folder_for, path_text, replace_file
from .line_format import (
    CONFIRMED_MARK,
    LONGEST_LINE,
    dump_record_to_string,
    load_record_from_string,
)
from .record import MeasureInput, MeasureResult, Record, schedule_key

_RECORD_START = re.compile(r'\{\s*("?i?$|"[irvx]"\s*(:|$))')


class LogWarning(UserWarning):
    """Part of a log could not be used."""


def _encoding(start: bytes) -> str:
    marks = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
    return marks.get(start[:2], "utf-8")


def _lines(path: PathLike) -> Iterator[tuple[int, str]]:
    """The numbered lines that are not blank or comments."""
    if Path(path).is_char_device():  # It may never end.
        return
    try:
        with open(path, "rb") as raw:
            text = io.TextIOWrapper(raw, _encoding(raw.peek(2)), errors="replace")
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
                rest = line
                while len(rest) > LONGEST_LINE and not rest.endswith("\n"):
                    rest = text.readline(LONGEST_LINE + 1)
                line = line.lstrip("\ufeff")
                if line.strip() and not line.startswith(("#", " ")):
                    yield number, line
    except OSError as error:
        raise LogError(f"Cannot read the log {os.fspath(path)}: {error.strerror}.") from None


class RecordReader:
    """Iterates over one `(input, result)` pair for each trial. A missing file reads as empty.

    Where a finalist was timed again, its pair has that later result.
    """

    def __init__(self, filename: PathLike) -> None:
        self.filename = path_text(filename)
        self.bad_lines: list[tuple[int, str]] = []
        if not os.path.exists(filename):
            warnings.warn(f"The log {self.filename} does not exist.", LogWarning, stacklevel=2)

    def __iter__(self) -> Iterator[Record]:
        if not os.path.exists(self.filename):
            return
        confirmed = {}
        for _, line in _lines(self.filename):
            with suppress(LogError):
                if (
                    CONFIRMED_MARK in line
                    and (record := load_record_from_string(line))[1].confirmed
                ):
                    confirmed[schedule_key(record[0]), record[1].estimate] = record[1]
        folded = set()
        for measured, result in self._every_line():
            key = (schedule_key(measured), result.estimate) if confirmed else ()
            if key in confirmed and key not in folded and (result.is_good or result.confirmed):
                folded.add(key)
                yield measured, confirmed[key]
            elif not result.confirmed:
                yield measured, result

    def _every_line(self) -> Iterator[Record]:
        self.bad_lines = []
        for number, line in _lines(self.filename):
            try:
                yield load_record_from_string(line)
            except LogError as error:
                self.bad_lines.append((number, str(error)))
        if self.bad_lines:
            warnings.warn(self.describe_bad_lines(), LogWarning, stacklevel=3)

    def describe_bad_lines(self) -> str:
        (first, why), *others = self.bad_lines
        numbers = ", ".join(str(number) for number, _ in others[:10])
        more = f" Also skipped: {numbers}{' and more' * (len(others) > 10)}." if others else ""
        return f"Skipped line {first} of {self.filename}: {why}.{more}"

    def read_lines(
        self, max_lines: int | None = None, skip_lines: int = 0
    ) -> tuple[list[MeasureInput], list[MeasureResult]]:
        stop = skip_lines + max_lines if max_lines and max_lines > 0 else None
        records = list(itertools.islice(self, skip_lines, stop))
        return [record[0] for record in records], [record[1] for record in records]


def load_records(filename: PathLike) -> Iterator[Record]:
    return iter(RecordReader(filename))


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        make_folder_for(path)
        yield
    except OSError as error:
        raise LogError(f"Cannot write the log {os.fspath(path)}: {error.strerror}.") from None


def _append(log: BinaryIO, text: str) -> None:
    size = log.seek(0, os.SEEK_END)
    encoding = _encoding(os.pread(log.fileno(), 2, 0))
    newline = "\n".encode(encoding)
    data = text.encode(encoding)
    if size and os.pread(log.fileno(), len(newline), max(size - len(newline), 0)) != newline:
        data = b"\0" * (size % len(newline)) + newline + data  # The last line was cut off.
    try:
        while data:
            data = data[log.write(data) :]
    except OSError:
        with suppress(OSError):
            log.truncate(size)
        raise


def save_records(
    filename: PathLike, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]
) -> None:
    """Append whole lines, even while another process does."""
    if len(inputs) != len(results):
        raise LogError(f"There are {len(inputs)} inputs but {len(results)} results.")
    text = "".join(itertools.starmap(dump_record_to_string, zip(inputs, results, strict=True)))
    with _writing(filename), open(filename, "a+b", buffering=0) as log:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(log, fcntl.LOCK_EX)
        if text:
            _append(log, text)


def require_appendable(filename: PathLike) -> None:
    """Refuse a log that cannot be written, and a file that is no log, before any work is done."""
    save_records(filename, [], [])
    start = [line for _, line in itertools.islice(_lines(filename), 20)]
    if start and not any(_RECORD_START.search(line) for line in start):
        raise LogError(
            f"{os.fspath(filename)} is not a tuning log, so it is left alone. Name another file."
        )


def replace_log(path: PathLike, records: Iterable[Record]) -> None:
    with _writing(path):
        replace_file(path, "".join(itertools.starmap(dump_record_to_string, records)).encode())
