"""Kernels that are bound by memory: softmax's cheaper maths, transposes and streamed outputs."""

import numpy as np
import pytest
from helpers import result, runnable_targets, task_of
from scipy import special
from tvm import te, tirx, topi

import searchpolicy as sp
from measure import host
from searchpolicy.codegen.cpu.lowering.in_place import kept_in_outputs
from searchpolicy.codegen.cpu.lowering.softmax import with_softmax_maths
from searchpolicy.graph.backends.scheduled import best_estimated
from searchpolicy.ir.definition.expr import DECAY, is_op, walk
from searchpolicy.ir.schedule.bounds import infer_bounds

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
max_from_zero = te.comm_reducer(lambda a, b: te.max(a, b), lambda dtype: tirx.const(0, dtype))


def kernel_for(task, state=None):
    state = state or best_estimated(task, 1)[0]
    return sp.Kernel(task, (sp.MeasureInput(task, state), result(1)))


def rows(last, shape=(8, 203), peak_of=lambda x, i, k: x[i, k], terms=None, largest=te.max):
    """An operator that ends in `last(power, total, i, j)`."""
    x, k = te.placeholder(shape, name="X"), te.reduce_axis((0, shape[1]), "k")
    r = te.reduce_axis((0, terms or shape[1]), "r")
    peak = te.compute(shape[:1], lambda i: largest(peak_of(x, i, k), k), "peak")
    power = te.compute(shape, lambda i, j: te.exp(x[i, j] - peak[i]), "power")
    total = te.compute(shape[:1], lambda i: te.sum(power[i, r], r), "total")
    return [x, te.compute(shape, lambda i, j: last(power, total, i, j), "Y")]


def divided(power, total, i, j):
    return power[i, j] / total[i]


def shortcuts(tensors):
    definition, found = sp.ComputeDAG(tensors).definition, set()
    for op in definition.ops:
        new = with_softmax_maths(definition, op)
        found |= {"exp" for node in walk(*new.body) if is_op(node, DECAY)}
        found |= {"max"} if new.reducer != op.reducer else set()
        if op.body and is_op(op.body[0], "div") and is_op(new.body[0], "mul"):
            found.add("div")
    return found


def softmax_with_kept_axes():
    x = te.placeholder([tirx.IntImm("int64", n) for n in (2, 3, 9)], name="X")
    power = topi.exp(x - topi.max(x, 2, True))
    return [x, power / topi.sum(power, 2, True)]


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        (rows(divided), {"exp", "max", "div"}),
        (softmax_with_kept_axes(), {"exp", "max", "div"}),
        (sp.workloads.attention(2, 5, 4), {"exp", "max", "div"}),
        (rows(lambda power, total, i, j: power[i, j]), {"exp"}),
        (rows(lambda power, total, i, j: power[i, j] / total[7 - i]), {"exp", "div"}),
        (rows(lambda p, t, i, j: tirx.Select(t[i] > 2, t[i], p[i, j])), {"exp"}),
        (rows(divided, terms=100), {"exp"}),
        (rows(divided, largest=max_from_zero), {"exp"}),
        (rows(divided, peak_of=lambda x, i, k: x[i, k // 2]), set()),
        (rows(divided, peak_of=lambda x, i, k: x[7 - i, k]), set()),
        (rows(divided, peak_of=lambda x, i, k: x[i, k] * 0.5), set()),
    ],
)
def test_each_shortcut_is_taken_only_where_it_is_safe(tensors, expected):
    assert shortcuts(tensors) == expected


@pytest.mark.parametrize("target", runnable_targets()[::2])
def test_exp_below_a_maximum_is_within_4_ulp(target):
    tensors = rows(lambda power, total, i, j: power[i, j], (4, 1 << 16))
    x = np.random.default_rng(0).random((4, 1 << 16), "f") * np.float32([[-1], [-20], [-110], [-1]])
    x[:, 0], x[2, 1:5], x[3, 7] = 0, [-np.inf, -3e38, -1e-45, -106.1], np.nan
    (got,) = kernel_for(sp.SearchTask(compute_dag=sp.ComputeDAG(tensors), target=target)).run(x)
    true = np.exp(x[:3].astype("f8"))
    assert (np.abs(got[:3] - true) <= 4 * np.spacing(true.astype("f"))).all()
    assert np.isnan(got[3]).all() and got[2, 1] == 0


def test_softmax_keeps_its_special_values():
    x = np.random.default_rng(0).standard_normal((8, 203), "f")
    x[0, 0] = x[1, -1] = x[2] = np.nan
    x[3, 9], x[4, 9:], x[5], x[6, 1:] = np.inf, -np.inf, -np.inf, -3e38
    (got,) = kernel_for(task_of(rows(divided))).run(x)
    np.testing.assert_allclose(got, special.softmax(x.astype("f8"), 1), rtol=1e-6)
    assert got[6, 0] == 1


def test_powers_are_kept_in_the_output_only_where_each_block_has_its_own():
    task, x = task_of(rows(divided, (12, 700))), np.random.default_rng(0).random((12, 700), "f")
    for lengths, is_kept in (([2, 2], True), ([5], True), (None, False)):
        state = task.compute_dag.get_init_state()
        *_, block, inside = state.split(4, state.stages[4].iters[0], lengths or [6])
        if not lengths:  # The second of two blocks of 4 reaches into the next 6 rows.
            block, inside = state.split(4, inside, [4])
        for stage in (1, 2, 3):
            state.compute_at(stage, 4, block)
        assert (
            bool(kept_in_outputs(state.state_object, infer_bounds(state.state_object))) == is_kept
        )
        (got,) = kernel_for(task, state.state_object).run(x)
        np.testing.assert_allclose(got, special.softmax(x.astype("f8"), 1), rtol=1e-5)


def test_a_group_norm_is_fused_by_whole_groups():
    x, c, k = (
        te.placeholder((60, 900), name="X"),
        te.reduce_axis((0, 5)),
        te.reduce_axis((0, 900), "k"),
    )
    top = te.compute((12,), lambda g: te.max(x[g * 5 + c, k], [c, k]), "top")
    task = task_of([x, te.compute(x.shape, lambda i, j: x[i, j] - top[i // 5], "Y")])
    kernel, data = kernel_for(task), np.random.default_rng(0).standard_normal((12, 4500), "f")
    data[3, 77] = data[5, -1] = np.nan
    assert kernel.state.stages[1].location
    expected = data - data.max(1, keepdims=True)
    np.testing.assert_array_equal(kernel.run(data.reshape(60, 900))[0].ravel(), expected.ravel())


def test_a_transposed_read_is_turned_in_blocks():
    x, y = te.placeholder((3, 45, 70), name="X"), te.placeholder((3, 70, 45), name="Y")
    task = task_of([x, y, te.compute(y.shape, lambda b, i, j: x[b, j, i] + y[b, i, j], "Z")])
    a, b = (np.random.default_rng(0).random([*map(int, t.shape)], "f") for t in (x, y))
    states = {str(s): s for s in sp.SketchPolicy(task, seed=1).sample_initial_population()}
    turned = [state for text, state in states.items() if "pack X" in text]
    assert "pack X" in str(best_estimated(task, 1)[0])
    for state in turned[:3]:
        np.testing.assert_array_equal(kernel_for(task, state).run(a, b)[0], a.swapaxes(1, 2) + b)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_streamed_output_may_lie_at_any_address(dtype):
    x = te.placeholder((5, 203), dtype, "X")
    task = task_of([x, te.compute(x.shape, lambda i, j: x[i, j] + x[i, 0], "Y")])
    state = task.compute_dag.get_init_state()
    state.vectorize(1, state.split(1, state.stages[1].iters[1], [64])[1])
    state.parallel(1, state.stages[1].iters[0])
    state.stream(1)
    kernel, data = kernel_for(task, state.state_object), np.arange(5 * 203, dtype=dtype)
    assert "movnt" in kernel.source("asm") or "sse2" not in host.cpu_flags()
    for start in range(1, 5):
        memory, given = np.full(data.size + 6, -1, dtype), data.reshape(5, 203)
        kernel(given, memory[start : start + data.size].reshape(5, 203))
        expected = np.pad((given + given[:, :1]).ravel(), (start, 6 - start), constant_values=-1)
        np.testing.assert_array_equal(memory, expected)


def test_only_an_output_beyond_the_caches_is_streamed():
    def streams(size):
        x = te.placeholder((size,), name="X")
        dag = sp.ComputeDAG([x, te.compute(x.shape, lambda i: x[i] * 2, "Y")])
        target = "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512"
        hardware = sp.HardwareParams(2, target=target)
        task = sp.SearchTask(compute_dag=dag, target=target, hardware_params=hardware)
        return "movnt" in kernel_for(task).source("asm")

    assert streams((1 << 29) + 5) and not streams(1 << 16)
    with pytest.raises(sp.ScheduleError, match="not an elementwise output"):
        sp.ComputeDAG(sp.workloads.softmax(4, 4)).get_init_state().stream(2)
