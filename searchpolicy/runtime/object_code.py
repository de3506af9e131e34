"""ObjectCode: an executable's object files, from which either kind of library is linked."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from searchpolicy.ir.target import Target

from .manifest import Manifest
from .weight_files import Weights


@dataclass(frozen=True)
class ObjectCode:
    """`entries` define the function that the manifest names, and those that go with it.

    A program's entries call the kernels in `parts`, each under the further names in `aliases`.
    `needed` are the paths of shared libraries that the kernels call.
    """

    manifest: Manifest
    target: Target
    entries: Sequence[Path]
    parts: Sequence[Path] = ()
    weights: Weights | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    needed: Sequence[str] = ()


def copy_renaming(source: Path, copy: Path, symbols: Mapping[str, str]) -> set[str]:
    """Copy an object file with new names for some symbols. Returns those that it had.

    Each new name must be as long as the old one, so that no offset in the file moves.
    """
    found = set()

    def swap(match: re.Match[bytes]) -> bytes:
        found.add(match[0].decode())
        return symbols[match[0].decode()].encode()

    copy.write_bytes(re.sub(f"(?:{'|'.join(symbols)})(?=\0)".encode(), swap, source.read_bytes()))
    return found
