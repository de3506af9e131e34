"""Replace a file in one step."""

from __future__ import annotations

import codecs
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import UsageError

PathLike = str | os.PathLike[str]


def path_text(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected the path of a file, not {path!r:.80}.")
    return os.fspath(path)


def encoding_of(start: bytes) -> str:
    if start[:2] == codecs.BOM_UTF16_LE or start[:2] in (b"{\0", b"#\0"):
        return "utf-16-le"
    return "utf-16-be" if start[:2] in (codecs.BOM_UTF16_BE, b"\0{", b"\0#") else "utf-8"


def make_folder_for(path: PathLike) -> None:
    with suppress(FileExistsError):  # Opening the file then says what is wrong.
        Path(path).parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def drafting(path: PathLike) -> Iterator[Path]:
    """Gives a place to write. Readers of `path` see the old file or the new one, never a part."""
    make_folder_for(path)
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)


def require_library_name(path: PathLike) -> None:
    if Path(path_text(path)).suffix != ".so":
        raise UsageError(f"A shared library's name must end in .so, unlike {os.fspath(path)}.")


def require_writable(path: PathLike) -> None:
    """For a file that is only written after a long time."""
    try:
        make_folder_for(path)
        tempfile.TemporaryFile(dir=Path(path).resolve().parent).close()
    except OSError as error:
        raise UsageError(f"Cannot write {os.fspath(path)}: {error.strerror}.") from None
    if os.path.isdir(path):
        raise UsageError(f"Cannot write {os.fspath(path)}: it is a folder.")


@contextmanager
def drafting_library(path: PathLike) -> Iterator[Path]:
    try:
        with drafting(path) as draft:
            yield draft
    except (OSError, RuntimeError) as error:
        why = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot write the library {os.fspath(path)}: {why}.") from None


def replace_file(path: PathLike, data: bytes) -> None:
    with drafting(path) as draft:
        draft.write_bytes(data)
