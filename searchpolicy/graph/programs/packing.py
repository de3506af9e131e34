"""Put a constant into the form in which a kernel takes it, a small piece at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from measure.arrays import aligned_empty, as_tensor, numpy_type
from measure.constants import packer_name
from searchpolicy.codegen.generators import generator_class_of
from searchpolicy.graph.tactics.compiler import Choice, TacticCompiler
from searchpolicy.ir.definition.expr import itemsize
from searchpolicy.ir.definition.readers import nodes_of
from searchpolicy.ir.schedule.layouts import Layout, layout_text

_PIECE = 1 << 17  # Elements that are rearranged at once. They stay in a core's cache.


@dataclass(frozen=True)
class Form:
    """How a kernel takes a constant, in `size` bytes. `pieces` turns an array into those.

    Kernels whose forms have the same `name` can share a pack.
    """

    name: str
    size: int
    pieces: Callable[[np.ndarray], Iterator[np.ndarray]]


def rearranged(data: np.ndarray, layout: Layout) -> Iterator[np.ndarray]:
    """The pack in that layout, as pieces in a row. Its padding repeats the nearest element."""
    covered = [prod(n for d, n in layout if d == dimension) for dimension in range(data.ndim)]
    data = data[tuple(map(slice, covered))]
    if prod(covered) <= _PIECE:
        if data.size < prod(covered):
            padding = [(0, n - has) for n, has in zip(covered, data.shape, strict=True)]
            data = np.pad(data, padding, "edge")
        order = sorted(range(len(layout)), key=lambda n: layout[n][0])
        yield data.reshape([layout[n][1] for n in order]).transpose(np.argsort(order))
        return
    (dimension, extent), rest = layout[0], layout[1:]
    step, count = covered[dimension] // extent, max(_PIECE * extent // prod(covered), 1)
    for first in range(0, extent, count):
        start = min(first * step, data.shape[dimension] - 1)
        part, taken = data[(*[slice(None)] * dimension, slice(start, None))], extent - first
        yield from rearranged(part, rest if count == 1 else ((dimension, min(count, taken)), *rest))


def _only_moves(packer: tirx.PrimFunc) -> bool:
    """Whether it does no more than rearrange. Some pad with zeros, and some check indices."""
    stores = nodes_of(packer.body, tirx.BufferStore)
    has_checks = any(nodes_of(packer.body, kind) for kind in (tirx.AssertStmt, tirx.IfThenElse))
    return not has_checks and all(isinstance(store.value, TensorLoad) for store in stores)


def _is_in_order(layout: Layout, shape: tuple[int, ...]) -> bool:
    dimensions = [dimension for dimension, extent in layout if extent > 1]
    covered = tuple(prod(n for d, n in layout if d == dimension) for dimension in range(len(shape)))
    return covered == shape and dimensions == sorted(dimensions)


def _simplest(layout: Layout) -> Layout:
    """The same order of elements in the fewest digits, so that equal packs have equal names."""
    digits: list[tuple[int, int]] = []
    for dimension, extent in (digit for digit in layout if digit[1] > 1):
        if digits and digits[-1][0] == dimension:
            extent *= digits.pop()[1]
        digits.append((dimension, extent))
    return tuple(digits)


def _in_layout(shape: tuple[int, ...], dtype: str, layout: Layout) -> Form:
    size, layout = prod(n for _, n in layout) * itemsize(dtype), _simplest(layout)
    name = "plain" if _is_in_order(layout, shape) else f"{shape} as {layout_text(layout)}"

    def pieces(data: np.ndarray) -> Iterator[np.ndarray]:
        for piece in rearranged(data.reshape(shape or 1), layout):
            yield piece.astype(numpy_type(dtype), copy=False)

    return Form(f"{dtype} {name}", size, pieces)


def forms_of(compiler: TacticCompiler, choice: Choice) -> dict[int, Form]:
    """By position, how the chosen kernel takes each of its constants."""
    layer = compiler.extract(choice.layer)
    applied = compiler.applied(layer, choice.tactic)
    state = applied.lowered if applied.packers else None
    layouts = generator_class_of(state).packed_layouts(state) if state else {}

    def form(position: int) -> Form:
        seen, packer = layer.definition.arguments[position], applied.packers.get(position)
        if not packer:
            return _in_layout((seen.size,), seen.dtype, ((0, seen.size),))
        if (layout := layouts[position]) and _only_moves(packer):
            return _in_layout(seen.shape, seen.dtype, layout)
        count, dtype = prod(map(int, packer.params[1].shape)), str(packer.params[1].dtype)

        def pieces(data: np.ndarray) -> Iterator[np.ndarray]:
            raw = np.require(data.reshape(seen.shape), numpy_type(seen.dtype), ["C", "A"])
            packed = aligned_empty((count,), dtype)
            packed[:] = 0  # So that the same tactics give the same library.
            pack = compiler.packing(layer, choice.tactic, {"kind": "llvm"})[packer_name(position)]
            pack(as_tensor(raw), as_tensor(packed))
            yield packed

        digest = tvm_ffi.structural_hash(packer, True) % 2**64
        return Form(f"by the loops {digest:016x}", count * itemsize(dtype), pieces)

    return {position: form(position) for position in choice.layer.constants}
