"""Where the user cache is, and how large it may grow."""

from __future__ import annotations

import functools
import os
import re
import warnings
from pathlib import Path

import platformdirs

from searchpolicy.support.errors import UsageError

from .store import FORMAT, Store, is_private

FOLDER_VARIABLE, SIZE_VARIABLE = "SEARCHPOLICY_CACHE_DIR", "SEARCHPOLICY_CACHE_SIZE"
_USUAL_SIZE = "5G"
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def cache_folder() -> Path:
    """The folder of this format's entries. Nothing outside it is ever touched."""
    given = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("searchpolicy")
    return Path(os.path.abspath(os.path.expanduser(given)), f"format-{FORMAT}")


def cache_limit() -> int:
    """The bound in bytes. 0 means that the cache is off."""
    text = os.environ.get(SIZE_VARIABLE) or _USUAL_SIZE
    if not (size := re.fullmatch(r"(?i)\s*([0-9]{1,18}(?:\.[0-9]+)?) ?([kmgt]?)(?:i?b)?\s*", text)):
        raise UsageError(
            f"{SIZE_VARIABLE} is a size such as 500M or 20G, or 0 for no cache, not {text!r:.80}."
        )
    return int(float(size[1]) * _UNITS[size[2].lower()])


def user_cache() -> Store | None:
    """The user's store, or None if it is off. One that cannot be used gives a warning."""
    limit = cache_limit()
    return _opened(cache_folder(), limit) if limit else None


def _opened(folder: Path, limit: int) -> Store | None:
    try:
        if not folder.is_dir():  # It may be removed at any time.
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
        if is_private(folder.stat()):
            return _store(folder, limit)
        fault = "other users can write to it, and it would hold code that is run"
    except OSError as error:
        fault = str(error.strerror)
    _warn_once(f"The cache in {folder} is not used: {fault}. {FOLDER_VARIABLE} moves it.")
    return None


_store = functools.lru_cache(maxsize=4)(Store)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
