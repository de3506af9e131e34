"""The instructions that a stage executes, as LLVM is likely to compile its loops."""

from __future__ import annotations

import numpy as np

from cost_models.machine import Machine

from ..schedule.loops import UNROLL, VECTORIZE
from .accesses import Access, Loops, inward_products
from .batch import Nest
from .traffic import pack_elements

# LLVM unrolls loops this short by itself.
_ALWAYS_UNROLLED = 12
_BITS_SET = np.array([n.bit_count() for n in range(257)])


class Body:
    """The innermost loops, which are vectorised or unrolled and so become straight code."""

    def __init__(self, nest: Nest, loops: Loops, accesses: list[Access], machine: Machine) -> None:
        self.loops = loops
        outline = nest.outline
        width = min(machine.lanes(max(access.item_bytes for access in accesses)), 256)
        self.vector = loops.marks == VECTORIZE
        explicit = self.vector.any(axis=0)

        # LLVM vectorises a plain innermost loop whose accesses are all adjacent or constant.
        last = loops.innermost(loops.real)
        is_last = loops.numbers == last
        simple = (is_last & loops.spatial & loops.own).any(axis=0) & (
            loops.at(loops.extents, last) >= 4
        )
        # It cannot once TVM has unrolled the loop, or fused it with others.
        simple &= loops.at(loops.extents, last) > nest.max_unroll
        simple &= ~loops.at(loops.parallel, last) | (loops.parallel.sum(axis=0) == 1)
        for access in accesses:
            simple &= np.isin(loops.at(access.strides, last), (0, 1)) | access.packed
        works = [outline.work, *(operand.work for operand in outline.operands)]
        self.automatic = simple & ~explicit & (not any(work.calls for work in works))
        self.vector |= is_last & self.automatic

        self.lanes = loops.product(self.vector)
        # What does not fill a register is done in pieces, each a power of two.
        self.vectors = self.lanes // width + _BITS_SET[(self.lanes % width).astype(int)]
        is_last_vector = loops.numbers == loops.innermost(self.vector)
        self.steps = np.where(self.vector, np.where(is_last_vector, self.vectors, 1), loops.extents)

        statements = inward_products(np.where(loops.marks == VECTORIZE, 1, loops.extents))[:-1]
        short = statements <= np.maximum(nest.max_unroll, _ALWAYS_UNROLLED)
        straight = np.isin(loops.marks, (UNROLL, VECTORIZE)) | (short & loops.own & ~loops.parallel)
        self.inner = loops.innermost(loops.real & ~straight)
        self.slots = loops.numbers > self.inner
        self.size = loops.product(self.slots, self.steps)
        self.count = loops.product(~self.slots, self.steps)

    def distinct(self, access: Access) -> np.ndarray:
        """How many registers' worth of the access one body touches."""
        return self.loops.product(self.slots & access.moves, self.steps) * access.operand.count

    def is_vector(self, access: Access) -> np.ndarray:
        moving: np.ndarray = (self.vector & access.moves).any(axis=0)
        return moving

    def is_scattered(self, access: Access) -> np.ndarray:
        reach = (self.vector * access.strides * (self.loops.extents - 1)).sum(axis=0)
        scattered: np.ndarray = self.is_vector(access) & (reach != self.lanes - 1)
        return scattered

    def settled_level(self, access: Access, within: np.ndarray) -> np.ndarray:
        """From this level inwards, every body touches the same elements."""
        changes = access.moves | self.loops.parallel | ~within
        return self.loops.innermost(changes & self.loops.real & ~self.slots) + 1

    def stay(self, access: Access, within: np.ndarray) -> np.ndarray:
        """For how many bodies in a row the access is to the same elements."""
        settled = self.loops.numbers >= self.settled_level(access, within)
        return self.loops.product(settled & ~self.slots, self.steps)


def _vector_overhangs(nest: Nest, loops: Loops, body: Body) -> np.ndarray:
    """Lanes past a tensor's edge have clamped indices, so each is loaded by itself."""
    overhangs = np.zeros(len(loops.rows), bool)
    if nest.outline.stage.tile_start is not None:
        for motion in nest.axes.values():
            moving = [(loops.row_of[s], v) for s, v in motion.slopes.items() if s in loops.row_of]
            reach = sum(slope * (loops.extents[n] - 1) for n, slope in moving)
            for n, _ in moving:
                overhangs |= body.vector[n] & (reach >= motion.width)
    return overhangs


def instructions(
    nest: Nest, body: Body, accesses: list[Access], machine: Machine
) -> dict[str, np.ndarray]:
    loops, work = body.loops, nest.outline.work
    output, *reads = accesses
    reduces = nest.outline.stage.compute.reducer is not None
    overhangs, lanes_each = _vector_overhangs(nest, loops, body), body.lanes / body.vectors
    zero, results = np.zeros(len(loops.rows)), body.distinct(output)
    arithmetic, calls, branches = zero + work.arithmetic, zero + work.calls, zero + work.branches
    loads = gathers = vector_loads = scalar_loads = zero
    for read in reads:
        extra, in_place = read.operand.work, ~read.packed
        arithmetic = arithmetic + extra.arithmetic * in_place
        calls, branches = calls + extra.calls * in_place, branches + extra.branches * in_place
        distinct, is_vector = body.distinct(read), body.is_vector(read)
        hoisted = np.where(
            distinct + results < machine.vector_registers, body.stay(read, loops.own), 1
        )
        count = distinct * body.count / hoisted
        scattered = (body.is_scattered(read) | (is_vector & overhangs)) & in_place
        loads, gathers = loads + count * ~scattered, gathers + count * lanes_each * scattered
        vector_loads = vector_loads + distinct * is_vector
        scalar_loads = scalar_loads + distinct * ~is_vector

    registers = results + np.minimum(vector_loads, scalar_loads) + 1
    stay = body.stay(output, loops.accumulating)
    spilled = np.clip(registers - machine.vector_registers, 0, results) * (stay > 1)
    stores, scattered = results * body.count / stay, body.is_scattered(output)
    steps = body.size * body.count
    return {
        "lanes": lanes_each,
        "auto_vectorised": body.automatic + zero,
        "arithmetic": arithmetic * steps,
        "calls": calls * loops.points,
        "branches": branches * steps,
        "loads": loads,
        "gathers": gathers,
        "stores": stores * ~scattered,
        "vector_stores": stores * ~scattered * (lanes_each > 1),
        "scatters": stores * lanes_each * scattered,
        "spills": spilled * body.count,
        "dependent_updates": steps / results * output.operand.count * (stay > 1) * reduces,
        "bodies": body.count,
        "loop_entries": body.count / loops.at(body.steps, body.inner),
        "body_size": body.size,
        "body_results": results,
        "body_vector_loads": vector_loads,
        "body_scalar_loads": scalar_loads,
        "result_stay": stay,
    }


def packing(body: Body, accesses: list[Access]) -> dict[str, np.ndarray]:
    loops = body.loops
    vectors = scalars = vector_reuse = scalar_reuse = outside = foreign = np.zeros(len(loops.rows))
    for access in (access for access in accesses if access.packed.any()):
        copied = loops.at(pack_elements(loops, access) * loops.trips, access.pack_level)
        is_vector = body.is_vector(access)
        whole = is_vector & ~body.is_scattered(access)
        vectors = vectors + copied * whole * body.vectors / body.lanes
        scalars = scalars + copied * ~whole
        reuse = loops.points / np.maximum(copied, 1) * access.packed
        vector_reuse, scalar_reuse = (
            vector_reuse + reuse * is_vector,
            scalar_reuse + reuse * ~is_vector,
        )
        parallel_inside = (loops.parallel & (loops.numbers >= access.pack_level)).any(axis=0)
        outside = outside + (parallel_inside & access.packed)
        # Threads divide the outermost parallel loop. If the pack does not, each reads all of it.
        divided = loops.at(access.moves, loops.parallel.argmax(axis=0))
        foreign = foreign + copied * access.item_bytes * (parallel_inside & ~divided)
    return {
        "pack_vectors": vectors,
        "pack_scalars": scalars,
        "vector_pack_reuse": vector_reuse,
        "scalar_pack_reuse": scalar_reuse,
        "shared_packs": outside,
        "shared_pack_bytes": foreign,
    }
