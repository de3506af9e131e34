"""TVM takes paths only as UTF-8, which under some locales is not how a file is named."""

from __future__ import annotations

import os
import tempfile


def suits_tvm(path: str | os.PathLike[str]) -> bool:
    return os.fsencode(path) == os.fspath(path).encode(errors="replace")


def temporary_root() -> str:
    return tempfile.gettempdir() if suits_tvm(tempfile.gettempdir()) else "/tmp"
