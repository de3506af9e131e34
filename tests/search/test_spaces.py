"""Sampled and mutated rows: their features, their steps and their kernels."""

import numpy as np
import pytest
from helpers import measure, mutated_rows, state_of, task_of
from hypothesis import given
from hypothesis import strategies as st

import searchpolicy as sp
from cost_models.schema import STAGE_FEATURES
from searchpolicy import testing, workloads
from searchpolicy.codegen.knobs.tile_sizes import DividingSizes
from searchpolicy.cost.models import features_of
from searchpolicy.ir.definition.expr import Hole

OPERATORS = {
    "prime matmul": lambda: workloads.matmul(37, 53, 29),
    "int8 matmul": lambda: workloads.matmul(20, 40, 33, "int8"),
    "unit matmul": lambda: workloads.matmul(1, 1, 1),
    "vector by matrix": lambda: workloads.matmul(1, 70, 64, "float64"),
    "batch_matmul": lambda: workloads.batch_matmul(3, 10, 36, 8),
    "dense": lambda: workloads.dense(13, 70, 24),
    "strided conv2d": lambda: workloads.conv2d(1, 11, 11, 6, 20, 3, 2, 1),
    "conv2d and epilogue": lambda: testing.conv2d_nchw_bn_relu_auto_scheduler_test(
        1, 7, 7, 4, 18, 3, 1, 1
    ),
    "depthwise_conv2d": lambda: workloads.depthwise_conv2d(1, 18, 18, 6, 3, 1, 1),
    "pooling": lambda: workloads.pooling(1, 12, 12, 4, 3, 2, 1),
    "softmax": lambda: workloads.softmax(12, 48),
    "layer_norm": lambda: workloads.layer_norm(6, 96),
    "zero_rank_reduce": lambda: workloads.zero_rank_reduce(1000),
    "two matmuls": lambda: testing.double_matmul_auto_scheduler_test(18),
}


@pytest.fixture(params=OPERATORS)
def task(request):
    return task_of(OPERATORS[request.param]())


def spaces(task):
    return sp.SketchPolicy(task, params={"max_sketches": 12}, seed=1).spaces


def test_a_batch_has_the_features_of_its_lone_states(task):
    rng = np.random.default_rng(0)
    for space in spaces(task):
        rows, batch = mutated_rows(space, 6, rng)
        together = space.generator.features(batch).values
        alone = [features_of(task, state_of(task, space, row)).values for row in rows]
        assert np.isfinite(together).all()
        np.testing.assert_allclose(together, np.concatenate(alone, axis=2), rtol=1e-9, atol=1e-6)


def test_a_state_leads_back_to_its_row(task):
    rng = np.random.default_rng(1)
    for space in spaces(task):
        for row in mutated_rows(space, 3, rng)[0]:
            found = space.encode(state_of(task, space, row))
            space.repair(found[None], rng)
            assert found.tolist() == row.tolist()


def test_rows_compute_the_right_values(task):
    rng, found = np.random.default_rng(2), spaces(task)
    states = [
        state_of(task, space, row)
        for space in found
        for row in mutated_rows(space, -(-10 // len(found)), rng)[0]
    ]
    assert [
        (str(s), r.error_msg)
        for s, r in zip(states, measure(task, states), strict=True)
        if r.error_no
    ] == []


@given(extent=st.integers(2, 100_000), count=st.integers(1, 4), innermost=st.integers(2, 64))
def test_ansors_tile_sizes_divide_the_extent(extent, count, innermost):
    knob, rng = (
        DividingSizes([Hole(0, n) for n in range(count)], extent, innermost),
        np.random.default_rng(0),
    )
    sizes = knob.draw(50, rng)
    for _ in range(4):
        assert (extent % sizes.prod(axis=1) == 0).all() and (sizes[:, -1] <= innermost).all()
        sizes = knob.mutate(sizes, rng)


def test_features_count_a_known_kernel():
    a, b, c = tensors = workloads.matmul(64, 64, 128)
    task = task_of(tensors)
    lanes, state = task.machine.lanes(4), task.compute_dag.get_init_state()
    i, j, k = state[c].iters
    (i0, i1), (j0, j1) = state.split(c, i, [4]), state.split(c, j, [lanes])
    state.reorder(c, [j0, i0, k, i1, j1])
    state.accumulate(c, k)
    state.pack(c, b, c, j0)
    state.parallel(c, j0), state.unroll(c, i1), state.vectorize(c, j1)
    found = dict(
        zip(STAGE_FEATURES, features_of(task, state.state_object).values[0, :, 0], strict=True)
    )
    vectors = 64 * 64 * 128 / lanes
    # With 16 registers, a broadcast that serves one multiply-add costs half a load more.
    loads = vectors * (7 / 4 if task.machine.vector_registers == 16 else 5 / 4)
    assert (found["arithmetic"], found["loads"], found["gathers"]) == (vectors, loads, 0)
    assert (found["stores"], found["result_stay"], found["threads"]) == (64 * 64 / lanes, 128, 2)
    assert (found["pack_bytes"], found["pack_vectors"]) == (128 * lanes * 4, 128 * 64 / lanes)
