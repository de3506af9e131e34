import pytest
from helpers import task_of
from tvm import te

import searchpolicy as sp
from searchpolicy import testing, workloads


def sketches(tensors, cores=4, **params):
    return sp.SketchPolicy(task_of(tensors, cores), params=params, seed=1).generate_sketches()


@pytest.mark.parametrize(
    ("name", "args", "count"),
    [
        ("matmul", (512, 512, 512), 3),
        ("matmul", (8, 8, 512), 5),
        ("double_matmul", (512,), 9),
        ("conv2d_nchw_bn_relu", (1, 56, 56, 512, 512, 3, 1, 1), 3),
        ("max_pool2d", (1, 56, 56, 512, 1), 1),
        ("min_nm", (10, 1024), 3),
        ("softmax_nm", (1, 1024), 9),
        ("softmax_abcd", (1, 12, 128, 128), 9),
        ("zero_rank_reduce", (128,), 3),
        ("conv2d_winograd_nhwc", (1, 28, 28, 128, 128, 3, 1, 1), 3),
    ],
)
def test_ansors_counts(name, args, count):
    tensors = getattr(testing, f"{name}_auto_scheduler_test")(*args)
    assert len(sketches(tensors, rules="ansor")) == count


def test_register_tiles_try_each_axis_of_reuse_as_the_vector():
    found = sketches(workloads.conv2d(1, 14, 14, 8, 32, 3))
    tiled = [sketch.stages[-1] for sketch in found if "accumulate" in str(sketch)]
    assert {stage.iters[-1].name for stage in tiled} == {"x.3", "f.3"}


def test_rules_ignore_names():
    x, y = te.placeholder((32, 48), name="softmax"), te.placeholder((48, 64), name="relu")
    r = te.reduce_axis((0, 48), "c")
    renamed = [x, y, te.compute((32, 64), lambda p, q: te.sum(x[p, r] * y[r, q], r), "pool")]
    ours, theirs = (
        [s.transform_steps for s in sketches(t)] for t in (workloads.matmul(32, 64, 48), renamed)
    )
    assert ours == theirs


def test_a_long_chain_has_a_bounded_sample_of_sketches():
    def times(x, w, n):
        k = te.reduce_axis((0, 32), "k")
        return te.compute((32, 32), lambda i, j: te.sum(x[i, k] * w[k, j], k), f"C{n}")

    first = last = te.placeholder((32, 32), name="X")
    for n in range(8):
        last = times(last, first, n)
    assert len(sketches([first, last], max_sketches=10)) == 10


def test_axis_attributes():
    a, b, k = (
        te.placeholder((4, 32), name="A"),
        te.placeholder((32, 64), name="B"),
        te.reduce_axis((0, 32), "k"),
    )
    attrs = {"auto_scheduler_no_split_at_inner": ["i"], "auto_scheduler_always_unroll_inner": ["i"]}
    c = te.compute((4, 64), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C", attrs=attrs)
    policy = sp.SketchPolicy(task_of([a, b, c]), params={"rules": "ansor"}, seed=1)
    states = [str(s) for s in policy.sample_initial_population() if "C.local" not in str(s)]
    assert states and all("unroll i (0,4)" in state for state in states)


def test_predicates_for_custom_rules():
    task = task_of(workloads.dense(8, 8, 8))
    state = task.compute_dag.init_state
    assert list(sp.get_consumers(task, state, 2)) == [4]
    assert sp._ffi_api.SearchPolicyUtilsIsElementwiseMatch(task, state, 2, 4)
    assert not sp.is_elementwise_match(task, state, 0, 2)


@pytest.mark.parametrize(
    ("name", "args", "count"),
    [
        ("matmul", (512, 512, 512), 1),
        ("matmul", (8, 8, 1024), 2),
        ("double_matmul", (512,), 1),
        ("conv2d_nchw_bn_relu", (1, 56, 56, 512, 512, 3, 1, 1), 1),
        ("max_pool2d", (1, 56, 56, 512, 0), 1),
        ("min_nm", (10, 1024), 2),
        ("softmax_nm", (2, 1024), 4),
        ("softmax_abcd", (1, 12, 128, 128), 4),
        ("zero_rank_reduce", (128,), 2),
        ("conv2d_winograd_nhwc", (1, 28, 28, 128, 128, 3, 1, 1), 1),
    ],
)
def test_ansors_counts_on_a_gpu(name, args, count):
    task = sp.SearchTask(func=f"{name}_auto_scheduler_test", args=args, target="cuda")
    policy = sp.SketchPolicy(task, params={"rules": "ansor"}, seed=1)
    assert len(policy.generate_sketches()) == count and policy.sample_initial_population()


def test_a_sample_of_the_sketches_has_each_form_of_the_definition():
    task = task_of(sp.workloads.attention(2, 64, 16))

    def forms(most):
        sketches = sp.SketchPolicy(task, params={"max_sketches": most}, seed=1).generate_sketches()
        return {tuple(s for s in each.transform_steps if s.tag == "RW") for each in sketches}

    every = forms(1000)
    assert len(every) > 1 and forms(len(every)) == every
