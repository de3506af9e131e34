"""Choose a few blocks of a large grid to emulate, with the blocks that feed them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np

from searchpolicy.codegen.features.strides import StrideAnalysis, Strides
from searchpolicy.codegen.gpu.lowering.program import GpuProgram
from searchpolicy.codegen.lowering.statements import For, If, Intrinsic, Scope, Statement, stores
from searchpolicy.ir.definition.affine import Affine, span
from searchpolicy.ir.definition.expr import Apply, Const, Expr, Load, Var, free_vars, loads, rewrite
from searchpolicy.ir.schedule.loops import BLOCK_X, BLOCKS, THREADS
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.support.errors import ScheduleError

# Statements that the emulator runs in about two seconds.
USUAL_WORK = 1 << 25
MOST_WORK = 32 * USUAL_WORK
_FRAGMENT_WORK = 64
_BLOCKS_AT_ONCE = 1 << 14  # A grid may have tens of millions.

Boxes = tuple[np.ndarray, np.ndarray]  # The lowest and highest indices, as [blocks, dimensions].


def _loops(statement: Statement) -> Iterator[For]:
    if isinstance(statement, For):
        yield statement
        yield from _loops(statement.body)
    elif isinstance(statement, If):
        yield from _loops(statement.then)
    elif isinstance(statement, Scope):
        for part in statement.body:
            yield from _loops(part)


def _extent(loop: For) -> int:
    return prod(piece.extent for piece in loop.pieces)


def _thread_work(statement: Statement) -> float:
    """Roughly how many statements one thread runs."""
    if isinstance(statement, For):
        is_bound = statement.annotation in (*BLOCKS, *THREADS)
        return (1 if is_bound else _extent(statement)) * _thread_work(statement.body)
    if isinstance(statement, Scope):
        return sum(map(_thread_work, statement.body))
    if isinstance(statement, If):
        return _thread_work(statement.then)
    return _FRAGMENT_WORK if isinstance(statement, Intrinsic) else 2


def _unclamped(node: Expr) -> Expr:
    if isinstance(node, Apply) and node.op in ("min", "max") and isinstance(node.args[1], Const):
        return node.args[0]
    return node


@dataclass
class _Kernel:
    """One launch: its size, and what it reads and writes in global memory."""

    blocks: int
    work: float  # Of one block.
    grid: list[For]  # The loops over blockIdx.x.
    reads: list[Load]
    writes: list[Load]

    @staticmethod
    def of(body: Statement) -> _Kernel:
        loops = list(_loops(body))
        extents = {loop.annotation: _extent(loop) for loop in loops}
        threads = prod(extents.get(code, 1) for code in THREADS)
        reads = loads(*(value for store in stores(body) for value in store.values))
        writes = (target for store in stores(body) for target in store.targets)
        return _Kernel(
            blocks=prod(extents.get(code, 1) for code in BLOCKS),
            work=threads * (_thread_work(body) + 20),
            grid=[loop for loop in loops if loop.annotation == BLOCK_X],
            reads=[read for read in reads if read.tensor.scope == "global"],
            writes=[write for write in writes if write.tensor.scope == "global"],
        )

    def boxes(self, load: Load, blocks: np.ndarray) -> Boxes:
        """For each of the blocks, a box round the elements that it accesses by `load`."""
        digits: dict[Var, Strides] = {}
        for loop in self.grid:
            extents = [piece.extent for piece in loop.pieces]
            values = np.unravel_index(blocks % prod(extents), extents)
            digits |= {p: Strides({}, value) for p, value in zip(loop.pieces, values, strict=True)}
        numbers, last = StrideAnalysis(digits, {}), np.array(load.tensor.shape, np.int64) - 1
        low, high = np.zeros((len(blocks), len(last))), np.tile(last, (len(blocks), 1))
        for dim, index in enumerate(load.indices):
            within_block = free_vars(index) - digits.keys()
            if part := span(Affine.of(rewrite(index, _unclamped)), within_block):
                low[:, dim] = numbers.number(part.base.expr())
                high[:, dim] = low[:, dim] + part.extent - 1
        return np.clip(low, 0, last), np.clip(high, 0, last)

    def mark_writers(self, mask: np.ndarray, write: Load, needed: np.ndarray) -> None:
        """Set `mask` for the blocks that write into any of the `needed` boxes."""
        for first in range(0, self.blocks, _BLOCKS_AT_ONCE):
            blocks = np.arange(first, min(first + _BLOCKS_AT_ONCE, self.blocks))
            start, end = self.boxes(write, blocks)
            near = (start.min(axis=0) <= needed[:, 1]) & (end.max(axis=0) >= needed[:, 0])
            for low, high in needed[near.all(axis=1)]:
                mask[first : first + len(blocks)] |= ((start <= high) & (end >= low)).all(axis=1)


def _with_feeders(kernels: list[_Kernel], wanted: list[np.ndarray]) -> list[np.ndarray]:
    """Masks of the wanted blocks, and of the blocks of earlier kernels that they read from."""
    chosen = [mask.copy() for mask in wanted]
    for n, reader in reversed(list(enumerate(kernels))):
        for read, (writer, mask) in product(reader.reads, zip(kernels[:n], chosen, strict=False)):
            for write in (write for write in writer.writes if write.tensor is read.tensor):
                boxes = reader.boxes(read, np.flatnonzero(chosen[n]))
                writer.mark_writers(mask, write, np.unique(np.stack(boxes, axis=1), axis=0))
    return chosen


def sample_blocks(state: StateObject, work: float = USUAL_WORK) -> list[list[int] | None]:
    """For each kernel, the blocks to run, or None for all. The first and last always run."""
    assert state.definition
    kernels = [_Kernel.of(body) for body in GpuProgram(state).body().body]
    total = sum(kernel.blocks * kernel.work for kernel in kernels)
    # Nothing tells which elements opaque code reads.
    has_opaque = any(op.opaque for op in state.definition.ops)
    if total <= (MOST_WORK if has_opaque else work):
        return [None] * len(kernels)
    if has_opaque:
        raise ScheduleError("it is too large to emulate whole, as its scan or extern stage needs")
    rng, arguments = np.random.default_rng(0), state.definition.arguments
    orders = [[0, k.blocks - 1, *rng.choice(k.blocks, min(k.blocks, 256), False)] for k in kernels]

    def sample(count: int) -> tuple[list[np.ndarray], float]:
        wanted = [
            np.isin(np.arange(kernel.blocks), order[:count])
            & any(write.tensor in arguments for write in kernel.writes)
            for kernel, order in zip(kernels, orders, strict=True)
        ]
        masks = _with_feeders(kernels, wanted)
        return masks, sum(mask.sum() * k.work for mask, k in zip(masks, kernels, strict=True))

    chosen, needed = sample(2)
    if needed > MOST_WORK:
        raise ScheduleError("even the smallest sample of its blocks is too large to emulate")
    for count in (4, 16, 64, 256):
        larger, needed = sample(count)
        if needed > work:
            break
        chosen = larger
    return [None if mask.all() else np.flatnonzero(mask).tolist() for mask in chosen]
