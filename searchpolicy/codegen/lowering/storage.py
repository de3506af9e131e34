"""Where each tensor's elements live."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import Expr, Load, Tensor, is_sized, itemsize, rewrite_loads
from searchpolicy.ir.definition.flops import count_points
from searchpolicy.ir.schedule.bounds import StageBounds
from searchpolicy.ir.schedule.loops import Kind
from searchpolicy.ir.schedule.state_object import StateObject

LARGEST_STACK_BUFFER = 16 * 1024
REGISTER_FILE = 2048
_NARROW_LIMIT = 2**30
_LINE_BYTES, _LONG_ROW_BYTES = 64, 256


def needs_wide_indices(state: StateObject) -> bool:
    """Whether an index could outgrow 32 bits."""
    ops = [stage.compute for stage in state.stages]
    sizes = [tensor.size for op in ops for tensor in op.outputs]
    # Spatial loops are bounded by the tensors; only reductions can make a longer loop or pack.
    sizes += [op.reduction_size for op in ops]
    for stage in state.stages:
        if stage.packs or Kind.MIXED in stage.kinds.values():
            sizes += [count_points(stage.compute) // 4]
    return max(sizes) > _NARROW_LIMIT


def temporary(
    name: str, shape: tuple[int, ...], dtype: str, bounds: tuple[Expr | None, ...] = ()
) -> Tensor:
    """A buffer for intermediate values: local if it is small, or else on the heap.

    One on the heap is only as large as its `bounds` are in each call.
    """
    if prod(shape) * itemsize(dtype) <= LARGEST_STACK_BUFFER:
        return Tensor(name, shape, dtype, "local")
    return Tensor(name, shape, dtype, bounds=bounds if is_sized(*bounds) else ())


def _odd_lines(length: Expr, dtype: str) -> Expr:
    """A row's length, rounded up so that rows start on cache lines, and in different sets."""
    line = _LINE_BYTES // itemsize(dtype)
    return ((Affine.of(length) + (line - 1)).divide(2 * line)[0] * (2 * line) + line).expr()


def is_on_stack(tensor: Tensor) -> bool:
    """Whether LLVM can keep the buffer in registers. TVM aligns the stack to only 16 bytes."""
    return tensor.scope == "local" and tensor.size * itemsize(tensor.dtype) <= REGISTER_FILE


class Storage:
    """The buffers of a state's intermediates, each just large enough for the region computed.

    Those in `hosts` get none, and lie in these outputs.
    """

    def __init__(
        self,
        state: StateObject,
        bounds: dict[int, StageBounds],
        hosts: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        self._state, self._bounds, self._hosts = state, bounds, hosts or {}
        self._buffers: dict[Tensor, Tensor] = {}
        self._padded_strides: dict[Tensor, list[int]] = {}
        self._offsets: dict[Tensor, int] = {}
        arguments = state.definition.arguments if state.definition else ()
        for op in (stage.compute for stage in state.stages if stage.compute.opaque):
            self._buffers |= {t: replace(t) for t in op.outputs if t not in arguments}
        for stage_id in bounds:
            stage = state.stages[stage_id]
            for tensor in stage.compute.outputs:
                if tensor not in arguments and tensor not in self._hosts:
                    shape, lengths = self._shape(stage_id), self._lengths(stage_id, tensor.dtype)
                    if stage.alignments and shape and not state.is_argument(stage_id):
                        strides = self._padded_strides[tensor] = _strides(shape, stage.alignments)
                        shape, lengths = (strides[0] * shape[0],), ()
                    buffer = temporary(tensor.name, shape, tensor.dtype, lengths)
                    self._buffers[tensor] = replace(buffer, scope=self._scope(stage_id, buffer))

    def _shape(self, stage_id: int) -> tuple[int, ...]:
        return tuple(part.extent for part in self._bounds[stage_id].region)

    def _lengths(self, stage_id: int, dtype: str) -> tuple[Expr | None, ...]:
        """The bound of each dimension in which the buffer holds most of an axis that varies."""
        axes, shape = self._state.stages[stage_id].compute.axes, self._shape(stage_id)
        parts = zip(axes, self._bounds[stage_id].region, strict=True)
        held = [not part.base.terms and 2 * part.extent > axis.extent for axis, part in parts]
        lengths = [
            a.bound if h and is_sized(a.bound) else None for a, h in zip(axes, held, strict=True)
        ]
        if lengths and lengths[-1] and shape[-1] * itemsize(dtype) >= _LONG_ROW_BYTES:
            lengths[-1] = _odd_lines(lengths[-1], dtype)
        return tuple(lengths)

    def _scope(self, stage_id: int, buffer: Tensor) -> str:
        # A parallel loop must see one buffer, not a copy on each thread's stack.
        return buffer.scope if self._bounds[stage_id].outer else "global"

    def join(self, name: str, tensors: Sequence[Tensor]) -> Tensor:
        """Put these one after another, the largest first, in a buffer that the caller provides."""
        whole = Tensor(name, (sum(self._buffers[t].size for t in tensors),), tensors[0].dtype)
        offset = 0
        for tensor in sorted(tensors, key=lambda tensor: -tensor.size):
            alone, self._buffers[tensor] = self._buffers[tensor], whole
            self._padded_strides.setdefault(tensor, [*alone.strides])
            self._offsets[tensor], offset = offset, offset + alone.size
        return whole

    def buffers_of(self, stage_id: int) -> tuple[Tensor, ...]:
        outputs = (
            t for t in self._state.stages[stage_id].compute.outputs if t not in self._offsets
        )
        return tuple(self._buffers[tensor] for tensor in outputs if tensor in self._buffers)

    def buffer(self, tensor: Tensor) -> Tensor:
        return self._buffers.get(tensor) or self._hosts.get(tensor, tensor)

    def place(self, load: Load) -> Load:
        """The same element, in its buffer."""
        indices = [Affine.of(index) for index in load.indices]
        if load.tensor in self._buffers and self._state.producer_of[load.tensor] in self._bounds:
            region = self._bounds[self._state.producer_of[load.tensor]].region
            indices = [index - part.base for index, part in zip(indices, region, strict=True)]
            if (strides := self._padded_strides.get(load.tensor)) is not None:
                first = Affine((), self._offsets.get(load.tensor, 0))
                indices = [sum(map(Affine.__mul__, indices, strides), first)]
        return Load(self.buffer(load.tensor), tuple(index.expr() for index in indices))

    def place_all(self, expr: Expr) -> Expr:
        """`expr`, with each load reading from its buffer."""
        return rewrite_loads(expr, self.place)


def _strides(shape: tuple[int, ...], alignments: tuple[tuple[int, int, int], ...]) -> list[int]:
    wanted = {axis: (factor, offset) for axis, factor, offset in alignments}
    strides, stride = [], 1
    for axis in reversed(range(len(shape))):
        factor, offset = wanted.get(axis, (1, 0))
        stride += (offset - stride) % factor
        strides.append(stride)
        stride *= shape[axis]
    return strides[::-1]
