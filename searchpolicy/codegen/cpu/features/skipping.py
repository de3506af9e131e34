"""What a stage saves by leaving out dead tiles, and pays for mirroring a symmetric result."""

from __future__ import annotations

import functools

import numpy as np

from cost_models.analytic import CPU_FEATURES
from cost_models.machine import Machine
from searchpolicy.codegen.features.batch import Nest
from searchpolicy.codegen.features.strides import Numbers
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import Var, itemsize
from searchpolicy.ir.definition.graph import Op
from searchpolicy.ir.schedule.loops import UNROLL, VECTORIZE

from .accesses import Loops

_SAMPLES = 4096
_SHUFFLES_A_VECTOR = 4


@functools.lru_cache(maxsize=256)
def _least_slacks(op: Op) -> np.ndarray:
    """The op's least slack at a sample of its points, sorted. Data are taken to allow skipping."""
    # Each axis steps by an irrational share of its length, which covers a grid evenly.
    steps = np.sqrt([n for n in range(2, 400) if all(n % d for d in range(2, n))])
    places = np.outer(steps, np.arange(1, _SAMPLES + 1)) % 1
    values = {
        axis: np.floor(at * axis.extent) for axis, at in zip(op.all_axes, places, strict=False)
    }
    least = np.full(_SAMPLES, np.inf)
    for slack in (Affine.of(live.slack) for live in op.live):
        terms = (values[a] * n for a, n in slack.terms if isinstance(a, Var) and a in values)
        least = np.minimum(least, sum(terms) + slack.const)
    return np.sort(least)


def live_share(op: Op, margin: Numbers = 0) -> np.ndarray:
    """The share of the op's points that are live, or within `margin` of it."""
    dead = np.searchsorted(_least_slacks(op), -np.asarray(margin))
    return np.asarray(np.maximum(1 - dead / _SAMPLES, 1 / _SAMPLES))


def _margin(nest: Nest, loops: Loops) -> Numbers:
    """How far past the last live point straight code reaches, on average."""
    op, margin = nest.outline.stage.compute, np.zeros(len(loops.rows))
    for axis in op.all_axes:
        slots = [loops.row_of[s] for s in nest.axes[axis].slopes if s in loops.row_of]
        is_straight = np.isin(loops.marks[slots], (UNROLL, VECTORIZE))
        width = np.where(is_straight, loops.extents[slots], 1).prod(0)
        margin += max(abs(Affine.of(live.slack).factor(axis)) for live in op.live) * (width - 1) / 2
    return margin


def count_live_work(
    found: dict[str, np.ndarray], nest: Nest, loops: Loops, machine: Machine
) -> None:
    """Cut the stage's features down to its live tiles, and add its mirror, in place."""
    op = nest.outline.stage.compute
    if op.live:
        share = live_share(op, _margin(nest, loops))
        for name in (*CPU_FEATURES.counts, "points"):
            found[name] = found[name] * (1 if name == "handed_bytes" else share)
        # Threads even out their work, but for about half of the longest task.
        waits = (found["threads"] > 1) * (1 - share) / (share * found["tasks"])
        found["threads"] = np.maximum(1 / (1 / found["threads"] + waits), 1)
    if op.mirror is not None:
        half = op.outputs[0].size * itemsize(op.outputs[0].dtype) / 2
        vectors, lines = half / machine.vector_bytes, 2 * half / machine.cache_line_bytes
        added = {"pack_vectors": vectors, "pack_shuffles": vectors * _SHUFFLES_A_VECTOR}
        added |= {"l1_streams": lines / 2, "launches": float(machine.cores > 1)}
        if 2 * half > machine.l2_bytes:
            added |= {"lone_misses": lines, "l2_streams": lines / 4}
        for name, count in added.items():
            found[name] = found[name] + count
