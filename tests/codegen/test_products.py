"""The micro-kernels of float products: remainders, packs, prefetches and first picks."""

import re

import numpy as np
import pytest
from helpers import measure, task_of

import searchpolicy as sp
from searchpolicy import workloads


def tiled(task, rows, vectors, lanes, packs=(), depth=16):
    """`for j.0, k.0, i.1, j.1` round a tile. B is packed at k.0 and A at i.1."""
    state, c = task.compute_dag.get_init_state(), 2
    i, j, k = state.stages[c].iters
    i1, i2 = state.split(c, i, [rows])
    j0, j1, j2, j3 = state.split(c, j, [2, vectors, lanes])
    k0, k1 = state.split(c, k, [depth])
    state.reorder(c, [j0, k0, i1, j1, k1, i2, j2, j3])
    state.accumulate(c, k1)
    state.unroll(c, i2), state.unroll(c, j2), state.vectorize(c, j3)
    state.vector_unit(4 * lanes)
    for read in packs:
        state.pack(c, read, c, (i1, k0)[read])
    return state


def inner_loops(task, state, target="llvm -mcpu=haswell"):
    """The instructions of each innermost loop that multiplies."""
    built = sp.build(*task.compute_dag.apply_steps_from_state(state), target=target)
    loops = re.findall(
        r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s\1$", built.inspect_source("s"), re.M | re.S
    )
    return [body for _, body in loops if re.search("vfmadd|fmla", body)]


def test_remainders_are_right_at_every_vector_width():
    task = task_of(workloads.matmul(20, 150, 37))
    shapes = [(6, 2, 8, (1,)), (3, 3, 8, ()), (6, 4, 16, (0, 1)), (8, 3, 4, ())]
    outcomes = measure(task, [tiled(task, *shape) for shape in shapes])
    assert [outcome.error_msg for outcome in outcomes if not outcome.is_good] == []


@pytest.mark.parametrize("packs", [(), (1,)])
def test_only_a_last_tile_that_is_not_packed_has_masks(packs):
    task = task_of(workloads.matmul(26, 118, 4096))
    loops = inner_loops(task, tiled(task, 6, 2, 8, packs, depth=2048))
    shapes = np.array([[body.count(word) for word in ("vfmadd", "vbroadcastss")] for body in loops])
    is_masked = np.array(["vmaskmov" in body for body in loops])
    is_narrow = shapes[:, 0] == shapes[:, 1]
    assert is_narrow.any() and not is_narrow.all()
    assert (is_masked == (is_narrow & (not packs))).all()
    assert not any(
        "(%rsp)" in line for body in loops for line in body.splitlines() if "ymm" in line
    )
