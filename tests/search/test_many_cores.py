"""First picks for many cores, by their structure."""

import pytest
import tvm
import tvm_ffi
from helpers import task_of

import searchpolicy as sp
from searchpolicy import workloads as w
from searchpolicy.codegen.build import lower_state
from searchpolicy.cost.models import features_of
from searchpolicy.ir.schedule.steps import Rfactor

# The tensors, and whether their few results need the reduction to be split.
CASES = {
    "square": (lambda: w.matmul(1024, 1024, 1024), False),
    "thin": (lambda: w.matmul(8, 8192, 4096), False),
    "long sum": (lambda: w.matmul(16, 16, 1 << 20), True),
    "convolution": (lambda: w.conv2d_bias_relu(1, 224, 224, 3, 64, 7, 2, 3), False),
    "pointwise": (lambda: w.conv2d_bias_relu(1, 28, 28, 512, 512, 1, 1, 0), False),
    "two heads": (lambda: w.attention(2, 2048, 64), False),
    "long rows": (lambda: w.softmax(4, 1 << 21), True),
    "matvec": (lambda: w.matvec(4096, 4096), False),
    "sum": (lambda: w.zero_rank_reduce(1 << 24), True),
}
QUICK = ("square", "long sum", "pointwise", "matvec", "sum")


def first_pick(tensors, cores):
    task = task_of(tensors, cores)
    return task, sp.SketchPolicy(task, sp.AnalyticModel(), seed=1).first_picks(1)[0]


def parallel_extents(state):
    extents = []

    def note(node):
        if isinstance(node, tvm.tirx.For) and node.kind == tvm.tirx.ForKind.PARALLEL:
            extents.append(int(node.extent))

    tvm_ffi.structural_walk(lower_state(state).body, note)
    return extents


@pytest.mark.parametrize(
    ("name", "cores"),
    [
        pytest.param(name, cores, marks=() if cores == 64 and name in QUICK else pytest.mark.slow)
        for name in CASES
        for cores in (8, 64, 192)
    ],
)
def test_the_cores_get_even_shares_of_all_the_work(name, cores):
    tensors, must_split = CASES[name]
    task, state = first_pick(tensors(), cores)
    features = features_of(task, state).named
    points, tasks = features["points"], features["tasks"]
    longest = points / tasks * -(-tasks // cores)
    assert points.sum() / longest.sum() > 0.6 * cores
    if must_split and cores > 8:
        assert any(isinstance(step, Rfactor) for step in state.transform_steps)


def test_a_shared_pack_has_tasks_for_all_its_readers():
    state = sp.ComputeDAG(w.matmul(512, 64, 512)).get_init_state()
    i, j, k = state.stages[2].iters
    (i0, i1), (j0, j1) = state.split(2, i, [4]), state.split(2, j, [32])
    state.reorder(2, [j0, i0, k, i1, j1])
    state.parallel(2, state.fuse(2, [j0, i0]))
    state.vectorize(2, j1)
    state.pack(2, 1)
    assert parallel_extents(state.state_object) == [2 * 512, 2 * 128]


def test_a_small_operator_is_not_worth_waking_many_cores_for():
    tasks = {}
    for cores in (2, 192):
        task, state = first_pick(w.layer_norm(48, 512), cores)
        tasks[cores] = features_of(task, state).named["tasks"].max()
    assert tasks[2] > 1 and tasks[192] == 1
