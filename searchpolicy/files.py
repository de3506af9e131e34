"""Replace a file in one step."""

from __future__ import annotations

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


def replace_file(path: PathLike, data: bytes) -> None:
    with drafting(path) as draft:
        draft.write_bytes(data)
