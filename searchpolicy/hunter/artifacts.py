"""The folder in which a hunt keeps its builds, sorted into `good/` and `bad/`."""

from __future__ import annotations

import os
import re
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path

from ..errors import UsageError
from ..files import PathLike, path_text

DEFAULT_FOLDER = "artifacts"
VERDICTS = {True: "good", False: "bad"}


class Artifacts:
    """A build's files all get one number, which is new to the folder. None is overwritten."""

    def __init__(self, folder: PathLike, extra: Sequence[PathLike]) -> None:
        if not isinstance(extra, list | tuple):
            raise UsageError(f"artifacts is a list of paths, not {extra!r:.80}.")
        self.folder, self._extra = Path(path_text(folder)), [Path(path_text(p)) for p in extra]
        for path in filter(Path.is_dir, self._extra):
            raise UsageError(
                f"{path} is a folder. --artifacts names files to sort, and --art-dir says where."
            )
        try:
            for name in VERDICTS.values():
                (self.folder / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make the folder {folder}: {error.strerror}.") from None

    def sort(self, is_good: bool, own: Sequence[Path], output: bytes) -> list[Path]:
        """Move a build's files. Returns the new paths, those of `own` first."""
        names = (name for kind in VERDICTS.values() for name in os.listdir(self.folder / kind))
        taken = (re.search(r"_([0-9]{4,18})$", Path(name).stem) for name in names)
        number = 1 + max((int(found[1]) for found in taken if found), default=0)
        folder, moved = self.folder / VERDICTS[is_good], []

        def place(path: Path) -> Path:
            new = folder / f"{path.stem}_{number:04}{path.suffix}"
            return place(path.with_stem(f"{path.stem}_")) if new.exists() else new

        try:
            for path in dict.fromkeys(Path(os.path.abspath(p)) for p in (*own, *self._extra)):
                if path.is_file():
                    moved.append(Path(shutil.move(path, place(path))))
                else:
                    warnings.warn(f"There was no {path} to sort.", stacklevel=2)
            if output:
                place(Path("check.txt")).write_bytes(output)
        except OSError as error:
            raise UsageError(f"Cannot move files into {folder}: {error.strerror}.") from None
        return moved
