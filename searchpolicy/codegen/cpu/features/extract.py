"""The features of one stage, in the order that `cost_models.schema` names them."""

from __future__ import annotations

from math import prod

import numpy as np

from cost_models.machine import Machine
from cost_models.schema import STAGE_FEATURES
from searchpolicy.codegen.features.batch import Batch, Nest
from searchpolicy.codegen.features.strides import Numbers
from searchpolicy.ir.definition.expr import itemsize
from searchpolicy.ir.schedule.loops import UNROLL, VECTORIZE

from .accesses import Loops, accesses_of
from .crowding import crowded_features
from .handover import handover_features
from .instructions import Body, instructions, packing
from .nesting import nesting
from .skipping import count_live_work
from .streams import stream_features
from .traffic import traffic
from .winograd import winograd_features

_SHORTER = 4
_LONG_LOOP, _UNEVEN_CORES = 1 << 23, 0.1


def _intermediate_bytes(nest: Nest) -> Numbers:
    outline = nest.outline
    op = outline.stage.compute
    size = prod(nest.sizes[: len(op.axes)]) * sum(itemsize(t.dtype) for t in op.outputs)
    return np.zeros_like(size) if outline.state.is_argument(outline.stage_id) else size


def _busy_threads(loops: Loops, cores: int) -> np.ndarray:
    """How many threads work on average. Axes that vary count at these lengths, and at less."""
    shorter = np.where(loops.sized, np.ceil(loops.extents / _SHORTER), loops.extents)
    tasks = np.array([loops.product(loops.parallel), loops.product(loops.parallel, shorter)])
    busy: np.ndarray = (tasks / np.ceil(tasks / cores)).mean(axis=0)
    # In a long loop, threads take tasks from one whose core is slow, if it has any to spare.
    waits = (loops.points > _LONG_LOOP * cores) * (busy > 1) * np.minimum(cores / tasks[0], 1)
    return np.asarray(busy / (1 + _UNEVEN_CORES * waits))


def _idle_share(nest: Nest, loops: Loops) -> Numbers:
    """A tile's results that lie past the end of an axis that varies, for each one that counts.

    Half of a tile is idle on average, and a typical call has half of this length. The innermost
    unrolled axis costs nothing, as a partial tile has versions with fewer rows.
    """
    stage, share = nest.outline.stage, np.zeros(len(loops.rows))
    has_cut = np.zeros(len(loops.rows), bool)
    for axis in reversed(stage.compute.axes) if stage.tile_start is not None else ():
        slots = [loops.row_of[s] for s in nest.axes[axis].slopes if s in loops.row_of]
        if axis.bound and slots:
            marks = loops.marks[slots]
            width = np.where(np.isin(marks, (UNROLL, VECTORIZE)), loops.extents[slots], 1).prod(0)
            is_vector = (marks == VECTORIZE).any(axis=0)
            share += (is_vector | has_cut) * (width - 1) / axis.extent
            has_cut |= ~is_vector
    return share


def stage_features(batch: Batch, nest: Nest, machine: Machine) -> list[np.ndarray]:
    definition = nest.outline.state.definition
    assert definition
    all_bytes = sum(tensor.size * itemsize(tensor.dtype) for tensor in definition.arguments)
    all_bytes += nest.outline.prepared_bytes
    if machine.is_cold:
        all_bytes += 2 * machine.l3_bytes
    loops = Loops(nest)
    accesses = accesses_of(batch, nest, loops, machine.cache_line_bytes)
    body = Body(nest, loops, accesses, machine)
    tasks = loops.product(loops.parallel)
    outside = loops.numbers <= loops.innermost(loops.parallel)
    starts_threads = (loops.parallel & loops.in_stage).any(axis=0)
    fused_loops = np.maximum(loops.parallel.sum(axis=0) - 1, 0)
    result_level = body.steady_level(accesses[0], loops.accumulating)
    found = {
        "points": loops.points,
        "repetition": loops.points / prod(nest.sizes),
        "register_bytes": np.full_like(loops.points, machine.vector_bytes),
        "tasks": tasks,
        "threads": _busy_threads(loops, machine.cores),
        "launches": loops.product(outside & ~loops.parallel) * starts_threads,
        "divisions": loops.product(outside) * fused_loops * starts_threads,
        "placements": loops.product(~loops.in_stage),
        "handed_bytes": (nest.depth == 0) * (machine.cores > 1) * _intermediate_bytes(nest),
        **instructions(nest, body, accesses, machine),
        **packing(body, accesses, machine),
        **nesting(body, accesses, machine),
        **traffic(loops, accesses, body.inner + 1, result_level, all_bytes, machine),
    }
    found |= stream_features(nest, found, all_bytes, machine)
    found |= handover_features(nest, body, accesses, found, machine)
    found |= crowded_features(found, machine)
    found["arithmetic"] = found["arithmetic"] * (1 + _idle_share(nest, loops))
    found |= winograd_features(nest, found, machine)
    # A pack that all threads share costs as much to start in a short call as in a long one.
    found["shared_packs"] = found["shared_packs"] * (_SHORTER**2 if loops.sized.any() else 1)
    count_live_work(found, nest, loops, machine)
    return [found[name] for name in STAGE_FEATURES]
