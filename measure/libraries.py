"""The shared libraries that this process has loaded, as the dynamic linker sees them."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_int64, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import BinaryIO

MAP_FIXED, MADV_HUGEPAGE = 16, 14
_PT_TLS, _RTLD_DI_TLS_DATA = 7, 10
# Where an ELF header says that its table of segments is, and how long.
_SEGMENTS_AT, _SEGMENT_COUNT_AT = 32, 56


class _Segment(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("kind", "flags")),
        *((name, c_uint64) for name in ("offset", "start", "physical", "stored", "size", "align")),
    )


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", c_char_p), *((name, c_void_p) for name in ("base", "name", "address")))


class _Name(ctypes.Structure):
    _fields_ = (("text", c_void_p), ("next", c_void_p))


class _LinkMap(ctypes.Structure):
    """The start of glibc's `struct link_map`. `aliases` lists the names that it was opened by."""

    _fields_ = tuple(
        (name, c_void_p)
        for name in ("base", "name", "dynamic", "next", "previous", "real", "space", "aliases")
    )


def address_of(function: ctypes._NamedFuncPointer) -> int:
    return int(ctypes.cast(function, c_void_p).value or 0)


def _library_of(function: int) -> _SymbolInfo:
    ctypes.CDLL(None).dladdr(c_void_p(function), ctypes.byref(library := _SymbolInfo()))
    return library


def file_of(function: int) -> str:
    """The path of the library that has the function at this address."""
    return os.fsdecode(_library_of(function).file)


def thread_storage(function: int) -> range:
    """The addresses of this thread's variables, in the library that has `function`."""
    libc, library, start = ctypes.CDLL(None), _library_of(function), c_uint64()
    with _opened(file_of(function)) as handle:
        if handle:
            libc.dlinfo(c_void_p(handle), _RTLD_DI_TLS_DATA, ctypes.byref(start))
    table = library.base + c_uint64.from_address(library.base + _SEGMENTS_AT).value
    count = c_uint16.from_address(library.base + _SEGMENT_COUNT_AT).value
    segments = (_Segment * count).from_address(table)
    size = sum(segment.size for segment in segments if segment.kind == _PT_TLS and start.value)
    return range(start.value, start.value + size)


def loaded(prefixes: tuple[str, ...]) -> list[ctypes.CDLL]:
    """The libraries whose files' names start with one of these."""
    found = []
    with suppress(OSError):
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        for path in {line.split(maxsplit=5)[-1] for line in lines}:
            if os.path.basename(path).startswith(prefixes):
                with suppress(OSError):
                    found.append(ctypes.CDLL(path, os.RTLD_NOLOAD))
    return found


@contextmanager
def _opened(name: str) -> Iterator[int]:
    """Give the handle of a library that is loaded under this name, or 0."""
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = c_void_p
    handle = libc.dlopen(os.fsencode(name), os.RTLD_NOLOAD | os.RTLD_LAZY) or 0
    try:
        yield handle
    finally:
        if handle:
            libc.dlclose(c_void_p(handle))


def map_into(library: str, address: int, size: int, file: BinaryIO, offset: int) -> None:
    """Map a part of a file, read-only, over a loaded library's memory at its own `address`."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = c_void_p
    with _opened(library) as handle:
        if not handle:
            raise FileNotFoundError(errno.ENOENT, "the library is not loaded")
        start = c_void_p(_LinkMap.from_address(handle).base + address)
    kind = mmap.PROT_READ, mmap.MAP_PRIVATE | MAP_FIXED
    if libc.mmap(start, c_size_t(size), *kind, file.fileno(), c_int64(offset)) != start.value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    libc.madvise(start, c_size_t(size), MADV_HUGEPAGE)


def _names(handle: int) -> Iterator[int]:
    library = _LinkMap.from_address(handle)
    yield library.name
    alias = library.aliases
    while alias:
        yield _Name.from_address(alias).text
        alias = _Name.from_address(alias).next


def forget(path: str | os.PathLike[str]) -> None:
    """Make the next load of `path` read the file, even if an older one is loaded from there.

    Call it before the file is replaced, while that still leads to all of the library's names.
    glibc looks for a name among the loaded libraries before it looks at the disk, and TVM never
    unloads one. So the old library's names get `~` for their last letter. It runs on for whoever
    holds it, and as long as the file is the same one, glibc still finds it by its inode.
    """
    if platform.libc_ver()[0] != "glibc":  # Others go by the inode alone.
        return
    paths = {os.path.realpath(path), os.path.abspath(path), os.path.join(".", path)}
    for candidate in paths | {name for name in [os.fspath(path)] if "/" in name}:
        with _opened(candidate) as handle:
            for name in _names(handle) if handle else ():
                # A name with no slash is the soname, which lies in memory that is read-only.
                if b"/" in (text := ctypes.string_at(name)):
                    ctypes.memset(name + len(text) - 1, ord("~"), 1)
