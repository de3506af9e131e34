"""The instructions that a stage executes, as LLVM is likely to compile its loops."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from cost_models.machine import Machine
from searchpolicy.codegen.cpu.lowering.dot_packs import may_end_inside_a_word, terms_of
from searchpolicy.codegen.features.batch import Nest, inward_products
from searchpolicy.codegen.features.strides import Numbers
from searchpolicy.codegen.sketches.predicates import border_tests
from searchpolicy.ir.definition.expr import free_vars
from searchpolicy.ir.schedule.intrinsics import BFLOAT16_DOTS
from searchpolicy.ir.schedule.loops import TENSORIZE, UNROLL, VECTORIZE

from .accesses import Access, Loops
from .crowding import other_readers
from .dot_products import Operands, dot_update
from .remainders import remainders
from .traffic import pack_elements

# LLVM unrolls loops this short by itself.
_ALWAYS_UNROLLED, _UNROLLED_STEPS = 12, 7
_ROOMY_SHARE = 0.95  # Of the registers. With more in use, LLVM tends to spill some.
_FEW_REGISTERS = 16  # As x86 has without AVX-512.
_LAST_REGISTER = 0.9  # A tile of bare multiply-adds can use even that, at little cost.
_STRAYING_SHARE = 0.5  # Threads do not share out a pack's copy just as they do its readers.
_OVERLAPPED_CHAIN = 16  # With no more updates of a result, a body overlaps the next one.
_UNPACKING_COST = 0.6  # Beside a multiply-add: other units can do most of it.
_TEST_OF_A_TAP, _BORDER_TAPS = 0.3, 2 / 3
_FINITE_TEST = 16  # To sum the lanes of a tile that may have to be computed again, and to branch.
_BITS_SET = np.array([n.bit_count() for n in range(257)])


class Body:
    """The innermost loops, which are vectorised or unrolled and so become straight code."""

    def __init__(self, nest: Nest, loops: Loops, accesses: list[Access], machine: Machine) -> None:
        self.loops, self.free_masks = loops, machine.vector_bytes >= 64
        outline = nest.outline
        width = min(machine.lanes(max(access.item_bytes for access in accesses)), 256)
        self.vector = loops.marks == VECTORIZE
        explicit = self.vector.any(axis=0)

        # LLVM vectorises a plain innermost loop whose accesses are all adjacent or constant.
        last = loops.innermost(loops.real)
        is_last = loops.numbers == last
        length = loops.at(loops.extents, last)
        simple = (is_last & loops.spatial & loops.in_stage).any(axis=0) & (length >= 4)
        # It cannot once TVM has unrolled the loop, or fused it with others.
        simple &= length > nest.max_unroll
        simple &= ~loops.at(loops.parallel, last) | (loops.parallel.sum(axis=0) == 1)
        for access in accesses:
            simple &= np.isin(loops.at(access.strides, last), (0, 1)) | access.packed
        works = [outline.work, *(operand.work for operand in outline.operands)]
        self.automatic = simple & ~explicit & (not any(work.calls for work in works))
        self.vector |= is_last & self.automatic

        self.lanes = loops.product(self.vector)
        # What does not fill a register is done in pieces, each a power of two.
        rest = _BITS_SET[(self.lanes % width).astype(int)]
        self.vectors = self.lanes // width + (np.minimum(rest, 1) if self.free_masks else rest)
        is_last_vector = loops.numbers == loops.innermost(self.vector)
        self.steps = np.where(self.vector, np.where(is_last_vector, self.vectors, 1), loops.extents)
        self.dot = loops.marks == TENSORIZE
        self.steps[self.dot] = 1

        statements = inward_products(
            np.where((loops.marks == VECTORIZE) | self.dot, 1, loops.extents)
        )[:-1]
        short = statements <= np.maximum(nest.max_unroll, _ALWAYS_UNROLLED)
        straight = np.isin(loops.marks, (UNROLL, VECTORIZE, TENSORIZE))
        straight |= short & loops.in_stage & ~loops.parallel
        self.inner = loops.innermost(loops.real & ~straight)
        self.slots = loops.numbers > self.inner
        # LLVM also unrolls a few steps of a tile, which matters where registers are few.
        is_short = (loops.numbers == self.inner) & (loops.extents <= _UNROLLED_STEPS)
        has_few = machine.vector_registers <= _FEW_REGISTERS
        self.unrolled = self.slots | (is_short & loops.accumulating & has_few)
        self.size = loops.product(self.slots, self.steps)
        results = self.distinct(accesses[0])
        self.remainders = remainders(nest, loops, self.slots, results, machine.cores)
        self.count = loops.product(~self.slots, self.steps) * self.remainders.work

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

    def lane_stride(self, access: Access) -> np.ndarray:
        stride: np.ndarray = (self.vector * access.strides).max(axis=0)
        return stride

    def steady_level(self, access: Access, within: np.ndarray) -> np.ndarray:
        """From this level inwards, every body touches the same elements."""
        changes = access.moves | self.loops.parallel | ~within
        return self.loops.innermost(changes & self.loops.real & ~self.slots) + 1

    def stay(self, access: Access, within: np.ndarray) -> np.ndarray:
        """For how many bodies in a row the access is to the same elements."""
        steady = self.loops.numbers >= self.steady_level(access, within)
        return self.loops.product(steady & ~self.slots, self.steps)


def _turning(rows: np.ndarray) -> np.ndarray:
    """Shuffles for each vector of a block of `rows` vectors that is transposed."""
    stages = np.ceil(np.log2(rows))
    shuffles: np.ndarray = stages * 2**stages / rows
    return shuffles


def _reads(body: Body, reads: list[Access], room: np.ndarray) -> dict[str, np.ndarray]:
    """Counts of the loads, by kind. `room` is the number of registers that the results leave."""
    loops, lanes_each = body.loops, body.lanes / body.vectors
    masks = body.remainders.masked
    masks = masks > 0 if body.free_masks else 4 * masks
    counts: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(loops.rows)))
    for read in reads:
        in_place, distinct, is_vector = ~read.packed, body.distinct(read), body.is_vector(read)
        count = (
            distinct * body.count / np.where(distinct < room, body.stay(read, loops.in_stage), 1)
        )
        alternate = (body.lane_stride(read) == 2) & (body.vector.sum(axis=0) == 1) & in_place
        scattered = body.is_scattered(read) & in_place & ~alternate
        terms_apart = (body.dot * read.strides > 1).any(axis=0) & in_place
        loose = count * (is_vector & in_place & ~scattered) * (1 + alternate)
        counts["loads"] += count * ~scattered * (1 + alternate)
        counts["broadcasts"] += count * ~is_vector
        counts["gathers"] += count * (lanes_each * scattered + 4 * terms_apart)
        counts["loose_loads"] += loose
        counts["masked_loads"] += loose * masks
        # Where an unrolled window slides over a tile, LLVM keeps each element for its next use.
        moving = body.unrolled & read.moves & ~body.vector & in_place
        tile, window = (
            np.where(moving & kind, read.strides, np.inf).min(axis=0)
            for kind in (loops.spatial, ~loops.spatial)
        )
        slides = np.isfinite(tile) & (tile <= 2 * window) & (window <= tile)
        counts["kept"] += slides * loops.product(moving & loops.spatial)
        counts["shuffles"] += count * alternate
        counts["body_vector_loads"] += distinct * is_vector
        counts["body_scalar_loads"] += distinct * ~is_vector
        counts["raw_vectors"] += distinct * is_vector * (in_place | read.packed_ahead)
        counts["raw_scalars"] += distinct * ~is_vector * (in_place | read.packed_ahead)
    return counts


def _tested_share(nest: Nest, body: Body) -> Numbers:
    """How many of the terms test for padding. A tile's tap that needs none makes one test."""
    tested = free_vars(*border_tests(nest.outline.state, nest.outline.stage_id))
    if not tested:
        return 1.0
    loops = body.loops
    share = _TEST_OF_A_TAP / loops.product(loops.marks == UNROLL)
    for axis in tested.intersection(nest.outline.stage.compute.axes):
        slots = [loops.row_of[s] for s in nest.axes[axis].slopes if s in loops.row_of]
        rows = np.where(loops.marks[slots] == UNROLL, loops.extents[slots], 1).prod(axis=0)
        share = share + rows / axis.extent * (_BORDER_TAPS + (axis.extent % rows > 0))
    return np.minimum(share, 1)


def instructions(
    nest: Nest, body: Body, accesses: list[Access], machine: Machine
) -> dict[str, np.ndarray]:
    """The features that count what the core executes."""
    loops, work, stage = body.loops, nest.outline.work, nest.outline.stage
    output, *reads = accesses
    reduces, lanes_each = stage.compute.reducer is not None, body.lanes / body.vectors
    zero, results = np.zeros(len(loops.rows)), body.distinct(output)
    chains = loops.product((loops.marks > 0) & ~loops.spatial & stage.reduces_in_lanes, body.steps)
    outputs, results = results, results * chains
    counts = _reads(body, reads, machine.vector_registers - results)
    vector_loads, scalar_loads = counts["body_vector_loads"], counts["body_scalar_loads"]
    arithmetic, calls, branches = zero + work.arithmetic, zero + work.calls, zero + work.branches
    for read in reads:
        extra, in_place = read.operand.work, ~read.packed
        if extra.branches:
            in_place = in_place * _tested_share(nest, body)
        arithmetic = arithmetic + extra.arithmetic * in_place
        calls, branches = calls + extra.calls * in_place, branches + extra.branches * in_place
    held = results
    for load, counted, operations, is_field in nest.outline.unpacking:
        for read in (read for read in reads if read.operand.load == load):
            # Each field of a byte is unpacked by itself.
            varies = read.moves | ~loops.spatial
            share = loops.product(body.slots & varies, body.steps) / body.size
            arithmetic = arithmetic - counted + _UNPACKING_COST * operations * share
            if stage.tile_start is not None and not stage.reduces_in_lanes:
                # Scales are used after their group, and the fields of a word one at a time.
                words = loops.product(body.slots & read.moves & loops.spatial, body.steps)
                vector_loads = np.where(body.is_vector(read), words, vector_loads)
                scalar_loads = np.where(body.is_vector(read), results / words, scalar_loads)
                # With one row or one column, LLVM holds the operands of the next field too.
                is_thin = (results == words) | (words == 1)
                held = held + is_field * (words + is_thin * results)
    for read in (read for read in reads if read.pack_item_bytes > read.item_bytes):
        arithmetic = arithmetic - read.packed  # Its pack has widened it.
    if stage.dot_instruction:
        vectors = Operands(vector_loads, counts["raw_vectors"])
        terms = Operands(scalar_loads, counts["raw_scalars"])
        held, arithmetic = dot_update(stage, machine, results, vectors, terms)
        if may_end_inside_a_word(stage):  # Terms that are read in place are clamped one by one.
            counts["gathers"] += terms.raw * body.count * terms_of(stage)

    # LLVM loads the vectors first, and keeps them while the scalars pass through one register.
    shared = (scalar_loads > 1) & (vector_loads * scalar_loads <= results)
    registers = held + np.where(shared, vector_loads, np.minimum(vector_loads, scalar_loads)) + 1
    stay = body.stay(output, loops.accumulating)
    spilled = np.clip(registers - machine.vector_registers, 0, results) * (stay > 1)
    stores, scattered = outputs * body.count / stay, body.is_scattered(output)
    folds = stores * (chains + 2 * np.log2(lanes_each)) * stage.reduces_in_lanes
    has_scales = bool(nest.outline.unpacking) and not stage.reduces_in_lanes
    if has_scales or stage.dot_instruction in BFLOAT16_DOTS:
        folds = folds + stores + _FINITE_TEST * stores / outputs
    # A tile whose rows are adjacent in memory is transposed, and stored one row at a time.
    rows = loops.product(body.slots & (loops.marks == UNROLL) & (output.strides == 1))
    turned = scattered & (rows > 1) & (stage.tile_start is not None or not reduces)
    shuffles = counts["shuffles"] + stores * turned * _turning(rows)
    stores, scattered = stores * np.where(turned, lanes_each / rows, 1), scattered & ~turned
    steps = body.size * body.count
    kept = counts["kept"]
    overflow = np.maximum(registers + kept - machine.vector_registers, 0) * (kept > 0)
    roomy = np.floor(_ROOMY_SHARE * machine.vector_registers)
    if machine.vector_registers <= _FEW_REGISTERS and stage.tile_start is not None:
        is_one_step = loops.product(body.unrolled, body.steps) == results
        is_bare = is_one_step & (arithmetic == 1) & (counts["masked_loads"] == 0)
        roomy = roomy + _LAST_REGISTER * is_bare
        overflow = 2 * overflow  # Results are spilled then, and not just the window.
        # No multiply-add takes a scalar, so one that is used only once costs a load of its own.
        counts["loads"] += np.maximum(counts["broadcasts"] - steps / 2, 0) * (lanes_each > 1)
    waits = np.maximum(stay > 1, np.clip(body.size / results / _OVERLAPPED_CHAIN - 1, 0, 1))
    crowding = np.clip(registers - roomy, 0, 3)
    return {
        "lanes": lanes_each,
        "auto_vectorised": body.automatic + zero,
        "arithmetic": arithmetic * steps,
        "calls": calls * loops.points,
        "branches": branches * steps,
        **{name: counts[name] for name in ("loads", "gathers", "loose_loads", "masked_loads")},
        "shuffles": shuffles,
        "folds": folds,
        "stores": stores * ~scattered,
        "vector_stores": stores * ~scattered * (lanes_each > 1),
        "scatters": stores * lanes_each * scattered,
        "spills": spilled * body.count,
        "crowded_bodies": body.count * crowding * (stay > 1),
        "window_spills": overflow * steps / results,
        "turned_rows": stores * turned,
        "dependent_updates": steps / results * output.operand.count * waits * reduces,
        "bodies": body.count,
        "loop_entries": body.count / loops.at(body.steps, body.inner),
        "body_size": body.size,
        "body_results": results,
        "body_vector_loads": vector_loads,
        "body_scalar_loads": scalar_loads,
        "result_stay": stay,
    }


def _adjacent_elements(loops: Loops, access: Access, inside: np.ndarray) -> np.ndarray:
    """How many elements in a row the loops `inside` read, following each from the one within."""
    run = np.ones(len(loops.rows))
    for n in reversed(range(len(inside))):
        run = run * np.where(inside[n] & (access.strides[n] == run), loops.extents[n], 1)
    return run


def packing(body: Body, accesses: list[Access], machine: Machine) -> dict[str, np.ndarray]:
    """The features that count the copies into packs, and their reuse."""
    loops = body.loops
    vectors, scalars, turned, vector_reuse, scalar_reuse, outside, crossing = np.zeros(
        (7, len(loops.rows))
    )
    for access in (access for access in accesses if access.packed.any()):
        copied = loops.at(pack_elements(loops, access) * loops.trips, access.pack_level)
        is_vector, lanes = body.is_vector(access), machine.lanes(max(access.item_bytes, 4))
        reuse = loops.points / np.maximum(copied, 1) * access.packed
        copied = np.zeros_like(copied) if access.packed_ahead else copied
        inside = access.moves & (loops.numbers >= access.pack_level)
        last = loops.innermost(inside)
        row, stride = loops.at(loops.extents, last), loops.at(access.strides, last)
        along = np.minimum(_adjacent_elements(loops, access, inside), lanes)
        row = np.where(loops.at(body.dot, last) & (stride == 1) & ~is_vector, along, row)
        whole, turns = stride <= 2, (stride > 2) & (along >= 3) & (row <= 32)
        vectors += copied * whole * stride / np.minimum(row, lanes)
        vectors += copied * turns / np.minimum(row, lanes)
        turned += copied * turns * (1 + _turning(row)) / np.maximum(along, 1)
        scalars += copied * ~(whole | turns)
        vector_reuse += reuse * is_vector
        scalar_reuse += reuse * ~is_vector
        parallel_inside = (loops.parallel & (loops.numbers >= access.pack_level)).any(axis=0)
        outside += parallel_inside & (copied > 0)
        readers = np.maximum(other_readers(loops, access, machine.cores), _STRAYING_SHARE)
        crossing += copied * access.pack_item_bytes * parallel_inside * readers
    return {
        "pack_vectors": vectors,
        "pack_scalars": scalars,
        "pack_shuffles": turned,
        "vector_pack_reuse": vector_reuse,
        "scalar_pack_reuse": scalar_reuse,
        "shared_packs": outside,
        "shared_pack_bytes": crossing,
    }
