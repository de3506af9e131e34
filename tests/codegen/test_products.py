"""The micro-kernels of float products: their remainders, and how they are estimated."""

import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import best_estimated, inner_loops, measure, task_of

import searchpolicy as sp
from searchpolicy import workloads
from searchpolicy.cost.models import named_features

HASWELL = "llvm -mcpu=haswell"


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


def haswell_loops(task, state):
    built = sp.build(*task.compute_dag.apply_steps_from_state(state), target=HASWELL)
    return inner_loops(built.inspect_source("s"))


def test_remainders_are_right_at_every_vector_width():
    task = task_of(workloads.matmul(20, 150, 37))
    shapes = [(6, 2, 8, (1,)), (3, 3, 8, ()), (6, 4, 16, (0, 1)), (8, 3, 4, ())]
    outcomes = measure(task, [tiled(task, *shape) for shape in shapes])
    assert [outcome.error_msg for outcome in outcomes if not outcome.is_good] == []


@pytest.mark.parametrize("packs", [(), (1,)])
def test_only_a_last_tile_that_is_not_packed_has_masks(packs):
    task = task_of(workloads.matmul(26, 118, 4096))
    loops = haswell_loops(task, tiled(task, 6, 2, 8, packs, depth=2048))
    shapes = np.array([[body.count(word) for word in ("vfmadd", "vbroadcastss")] for body in loops])
    is_masked = np.array(["vmaskmov" in body for body in loops])
    is_narrow = shapes[:, 0] == shapes[:, 1]
    assert is_narrow.any() and not is_narrow.all()
    assert (is_masked == (is_narrow & (not packs))).all()
    assert not any(
        "(%rsp)" in line for body in loops for line in body.splitlines() if "ymm" in line
    )


def test_whole_tiles_have_no_tests_though_their_block_overhangs():
    task = task_of(workloads.matmul(24, 3 * 16, 4096))
    state = tiled(task, 6, 2, 8, depth=2048)
    loops = haswell_loops(task, state)
    assert loops and all(body.count("vfmadd") % 12 == 0 and "vmask" not in body for body in loops)
    assert measure(task, [state])[0].is_good


def avx2_task(*shape):
    """Its caches are typical ones, whatever this machine's are."""
    task = sp.SearchTask(func="matmul", args=shape, target=HASWELL + " -num-cores=1")
    return task.on(
        replace(task.device, remote={"threads": 1, "caches": (32 << 10, 1 << 19, 1 << 25)})
    )


def test_the_estimate_counts_only_what_a_last_tile_computes():
    task = avx2_task(48, 2 * 48 + 16, 64)  # The fifth tile has two vectors, and no sixth is run.
    features = named_features(task, tiled(task, 4, 3, 8))
    assert features["arithmetic"].sum() == pytest.approx(48 * 112 * 64 / 8)


def test_the_estimate_counts_partial_results_that_leave_the_cache():
    def misses(rows, depth):
        task = avx2_task(rows, 64, 512)
        return named_features(task, tiled(task, 6, 2, 8, depth=depth))["result_misses"].sum()

    assert misses(6000, 512) == misses(60, 128) == 0
    assert misses(6000, 128) == pytest.approx(3 * 6000 * 64 * 4 / 64)


def test_a_thin_product_reads_few_rows_of_its_matrix_at_a_time():
    task = avx2_task(2, 3000, 3000)
    (state,) = sp.SketchPolicy(task, sp.AnalyticModel(), {"eps_greedy": 0}, seed=1).first_picks(1)
    stage = state.stages[-1]
    assert stage.iters[stage.tile_start].range.extent <= 24


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6, 1500, 1300), (8, 2048, 1024)])
def test_a_thin_product_reads_few_rows_at_once_into_a_whole_tile(shape):
    hardware = sp.HardwareParams(1, target=HASWELL)
    dag = sp.ComputeDAG(workloads.matmul(*shape))
    task = sp.SearchTask(compute_dag=dag, target=HASWELL, hardware_params=hardware)
    sizes = dict(re.findall(r"(\S+) \(0,(\d+)\)", str(best_estimated(task))))
    assert int(sizes["k.1"]) <= 32 and int(sizes["i.2"]) * int(sizes["j.2"]) >= 8
