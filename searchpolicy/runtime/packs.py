"""Tell a pack from the array that it was made of, and from the packs of other layouts."""

from __future__ import annotations

import weakref
import zlib
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from searchpolicy.ir.schedule.layouts import Layout, is_winograd

_SAMPLES = 4096


def reorders(layout: Layout | None) -> bool:
    """Whether the elements of a pack may lie in another order than the array's."""
    dimensions = [dimension for dimension, extent in layout or () if extent > 1]
    return layout is None or is_winograd(layout) or dimensions != sorted(dimensions)


def with_leading_one(func: tirx.PrimFunc, position: int) -> tirx.PrimFunc:
    """The same function, whose parameter at `position` has a first dimension of 1."""
    params = list(func.params)
    old = params[position]
    shape = [tirx.IntImm(old.shape[0].ty, 1), *old.shape]
    new = params[position] = tirx.decl_buffer(
        shape, old.dtype, old.name, data_alignment=old.data_alignment
    )
    body = tirx.SeqStmt([tirx.DeclBuffer(old, data=new.data), func.body])
    return tirx.PrimFunc(params, body, attrs=func.attrs)


def _fingerprint(memory: np.ndarray) -> int:
    return zlib.crc32(memory[:: memory.size // _SAMPLES | 1].tobytes())


@dataclass(frozen=True)
class LivePack:
    """What `pack` made in a block of memory. `form` is equal for packs that are interchangeable."""

    name: str
    form: str
    memory: weakref.ref[np.ndarray]
    fingerprint: int

    def conflicts_with(self, form: str) -> bool:
        """Whether it has another form, and its memory has not been filled anew since."""
        memory = self.memory() if form != self.form else None
        return memory is not None and _fingerprint(memory) == self.fingerprint


# Each live pack is here twice: under its address, which all views of it share in any framework,
# and under the id of the array that owns its memory, which NumPy's views give more quickly.
live_packs: dict[int, LivePack] = {}


def note_pack(pack: np.ndarray, name: str, form: str) -> None:
    """Remember a pack while its memory lives. It must be an array that `aligned_empty` gave."""
    memory = pack.base
    assert isinstance(memory, np.ndarray)
    noted = LivePack(name, form, weakref.ref(memory), _fingerprint(memory))
    for key in (pack.ctypes.data, id(memory)):
        live_packs[key] = noted
        weakref.finalize(memory, live_packs.pop, key, None)
