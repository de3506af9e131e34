"""The tables of segments and sections in a shared library's file."""

from __future__ import annotations

import os
import struct
from dataclasses import astuple, dataclass
from typing import BinaryIO

_MAGIC, _WIDE, _LITTLE_ENDIAN, _LOAD = b"\x7fELF", 2, 1, 1
_HEADER_BYTES = 64
# Where a 32-bit file has each field of a 64-bit file's segment.
_NARROW_ORDER = (0, 6, 1, 2, 3, 4, 5, 7)


@dataclass
class Segment:
    """A program header. Its first `stored` bytes are in the file, and the rest are zeros."""

    kind: int
    flags: int
    offset: int
    address: int
    physical: int
    stored: int
    size: int
    alignment: int


@dataclass
class Section:
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class ElfFile:
    """Reads and changes an open file's tables. Raises ValueError if they are not all there."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, os.fstat(file.fileno()).st_size
        header = self._read(0, _HEADER_BYTES)
        if not header.startswith(_MAGIC):
            raise ValueError("it is not a shared library")
        self.is_wide, order = header[4] == _WIDE, "<" if header[5] == _LITTLE_ENDIAN else ">"
        word = "Q" if self.is_wide else "I"
        fields = struct.unpack_from(f"{order}24x3{word}I5H", header)
        _, self._segments_at, self._sections_at, _, _, _, segments, _, self._sections = fields
        self._segment = struct.Struct(f"{order}2I6{word}")
        self._section = struct.Struct(f"{order}2I4{word}2I2{word}")
        self._order = range(8) if self.is_wide else _NARROW_ORDER
        table = self._read(self._segments_at, segments * self._segment.size)
        rows = self._segment.iter_unpack(table)
        self._segments = [Segment(*(row[n] for n in self._order)) for row in rows]

    def _read(self, offset: int, size: int) -> bytes:
        if offset + size > self.size:
            raise ValueError("it is cut short")
        return os.pread(self._file.fileno(), size, offset)

    @property
    def loaded(self) -> list[Segment]:
        """The segments that the dynamic linker maps, in the order of their addresses."""
        return [segment for segment in self._segments if segment.kind == _LOAD]

    def save_segments(self) -> None:
        for number, segment in enumerate(self._segments):
            row = [value for _, value in sorted(zip(self._order, astuple(segment), strict=True))]
            at = self._segments_at + number * self._segment.size
            os.pwrite(self._file.fileno(), self._segment.pack(*row), at)

    def sections(self) -> list[Section]:
        table = self._read(self._sections_at, self._sections * self._section.size)
        return [Section(*row) for row in self._section.iter_unpack(table)]

    def save_sections(self, sections: list[Section]) -> None:
        table = b"".join(self._section.pack(*astuple(section)) for section in sections)
        os.pwrite(self._file.fileno(), table, self._sections_at)
