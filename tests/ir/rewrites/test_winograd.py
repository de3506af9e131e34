"""Winograd's form of a convolution: where it is found, what it keeps, and how it is packed."""

import json

import numpy as np
import pytest
from helpers import result
from numpy.lib.stride_tricks import sliding_window_view
from tvm import te, tirx

import searchpolicy as sp
from searchpolicy import workloads
from searchpolicy.ir.rewrites.winograd_transforms import transforms
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.ir.schedule.steps import Rewrite, step_from_json
from searchpolicy.trials.verification import verify_state

GLANCE = {
    "evolutionary_search_population": 128,
    "evolutionary_search_num_iters": 1,
    "eps_greedy": 0,
}
SHAPE = (1, 14, 13, 35, 43)  # No size is a multiple of a tile, a block or a panel.


def task_of(tensors, constants=("weight",), target="llvm", cores=2):
    hardware = sp.HardwareParams(cores, target=target)
    dag = sp.ComputeDAG(tensors)
    return sp.SearchTask(
        compute_dag=dag, target=target, hardware_params=hardware, constants=constants
    )


def form_of(state):
    return next((s.options for s in state.transform_steps if isinstance(s, Rewrite)), None)


def first_pick(task):
    return sp.SketchPolicy(task, sp.AnalyticModel(), GLANCE, seed=0, verbose=0).first_picks(1)[0]


def winograd_pick(task):
    policy = sp.SketchPolicy(task, sp.AnalyticModel(), GLANCE, seed=0, verbose=0)
    policy.spaces = [space for space in policy.spaces if form_of(space.sketch)]
    return policy.first_picks(1)[0]


def kernel_of(task):
    return sp.Kernel(task, (sp.MeasureInput(task, winograd_pick(task)), result(1)))


@pytest.fixture(scope="module")
def kernel():
    return kernel_of(task_of(workloads.conv2d(*SHAPE, 3, 1, 1)))


def operands():
    rng, (n, h, w, c, f) = np.random.default_rng(0), SHAPE
    return rng.standard_normal((n, c, h, w), "f4"), rng.standard_normal((f, c, 3, 3), "f4")


def assert_like_the_direct_sum(kernel, x, w, tolerance=1e-5):
    """Each output is held to its own terms, as if no other value were near."""
    got = np.empty((*x.shape[:1], len(w), *x.shape[2:]), "f4")
    kernel(x, kernel.pack(w), got)
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    with np.errstate(all="ignore"):
        terms = windows[:, None].astype("f8") * w[None, :, :, None, None]
        wanted, sizes = (each.sum((2, 5, 6)) for each in (terms, np.abs(terms)))
        is_finite = np.isfinite(wanted)
        np.testing.assert_array_equal(got[~is_finite], wanted[~is_finite])
        assert (np.abs(got - wanted) <= tolerance * sizes)[is_finite].all()
    return got


@pytest.mark.parametrize(("tile", "taps"), [(1, 3), (2, 2), (2, 3), (3, 3), (4, 3), (2, 5), (5, 2)])
def test_the_transforms_give_a_correlation(tile, taps):
    rng, maps = np.random.default_rng(0), transforms(tile, taps)
    x, w = rng.random(tile + taps - 1), rng.random(taps)
    found = maps.results.matrix @ ((maps.weights.matrix @ w) * (maps.data.matrix @ x))
    np.testing.assert_allclose(found, np.correlate(x, w))


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -np.inf, 1e8, 3e36])
@pytest.mark.parametrize("operand", [0, 1])
def test_an_outlier_reaches_only_the_outputs_that_it_is_a_term_of(kernel, operand, outlier):
    x, w = both = operands()
    np.maximum(x, 0, out=x)
    both[operand][0, 5, 2, 2] = both[operand][-1, -1, -1, -1] = outlier
    assert_like_the_direct_sum(kernel, x, w)


@pytest.mark.parametrize(
    ("data", "weights"),
    [(1, 1), (1e36, 1), (1, 1e36), (1e-42, 1e10), (1e10, 1e-42), (0, 1), (1, 0)],
)
def test_no_scale_overflows_or_underflows(kernel, data, weights):
    x, w = operands()
    assert_like_the_direct_sum(kernel, x * np.float32(data), w * np.float32(weights))


def test_a_window_of_zeros_gives_zeros(kernel):
    x, w = operands()
    x[..., 3:8, 6:] = 0
    assert not assert_like_the_direct_sum(kernel, x, w)[..., 4:7, 7:].any()


@pytest.mark.parametrize(("data", "weights", "unit"), [(50, 200, 1), (1, 3e4, 1), (9, 99, 2**-9)])
def test_a_sum_that_is_exact_stays_so(kernel, data, weights, unit):
    x, w = operands()
    assert_like_the_direct_sum(kernel, np.rint(data * x), np.rint(weights * w) * unit, tolerance=0)


def test_a_fault_costs_only_its_own_tile_or_panel_the_direct_sum(kernel):
    x, w = operands()
    clean = assert_like_the_direct_sum(kernel, x, w)
    x[0, 0, 0, 0] = w[-1, 0, 0, 0] = 1e8
    is_same = assert_like_the_direct_sum(kernel, x, w) == clean
    panel = form_of(kernel.state)[1]
    last = (len(w) - 1) // panel * panel
    assert is_same[0, :last, 4:].all() and not is_same[0, last:-1, 4:].all()


def test_another_task_takes_the_same_pack(kernel):
    tensors = workloads.conv2d(2, 5, 6, *SHAPE[3:], 3, 1, 1)
    other, (x, w) = kernel_of(task_of(tensors, kernel.layouts)), operands()
    assert other.layouts == kernel.layouts and kernel.layouts["weight"].startswith("winograd:")
    np.testing.assert_array_equal(other.pack(w), kernel.pack(w))
    assert_like_the_direct_sum(other, np.tile(x[..., :5, :6], (2, 1, 1, 1)), w)


def channels_last(rows, taps, channels=24, filters=40, flips=False):
    """With its padding written inside the sum, and a residual added."""
    x = te.placeholder((2, *rows, channels), name="x")
    w = te.placeholder((*taps, channels, filters), name="weight")
    rest = te.placeholder((2, *rows, filters), name="rest")
    c, *window = (te.reduce_axis((0, size), f"r{n}") for n, size in enumerate((channels, *taps)))

    def element(n, *place):
        at = [y + r - size // 2 for y, r, size in zip(place, window, taps, strict=False)]
        inside = tirx.all(*(tirx.all(y >= 0, y < size) for y, size in zip(at, rows, strict=True)))
        tap = [size - 1 - r if flips else r for r, size in zip(window, taps, strict=True)]
        pixel = tirx.if_then_else(inside, x[(n, *at, c)], 0.0)
        return te.sum(w[(*tap, c, place[-1])] * pixel, [*window, c])

    y = te.compute(rest.shape, lambda *axes: element(*axes), "y")
    return [x, w, rest, te.compute(y.shape, lambda *at: te.tanh(y[at]) + rest[at], "z")]


def test_a_pack_of_other_maths_is_not_taken_for_it():
    plain = task_of(channels_last((12, 12), (3, 3)))
    layouts = kernel_of(plain).layouts
    flipped = task_of(channels_last((12, 12), (3, 3), flips=True), layouts)
    assert not sp.SketchPolicy(flipped, sp.AnalyticModel(), verbose=0).spaces


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "constants", "cores"),
    [
        (lambda: workloads.conv2d_bias_relu(3, 11, 17, 20, 50, 3, 1, 0), (), 2),
        (lambda: workloads.conv2d_bias_relu(1, 12, 12, 32, 32, 5, 1, 2), ["weight"], 1),
        (lambda: channels_last((13, 10), (3, 3)), ["weight"], 2),
        (lambda: channels_last((17, 18), (3, 3), 64, 64, flips=True), (), 16),
        (lambda: channels_last((50,), (3,), 96, 96), ["weight"], 2),
    ],
)
def test_it_passes_the_check_in_any_layout(make, constants, cores):
    task = task_of(make(), constants, cores=cores)
    assert verify_state(task, winograd_pick(task), against_naive=False).error < 2e-5


@pytest.mark.parametrize(
    ("shape", "pays"),
    [
        ((1, 28, 28, 128, 128, 3, 1, 1), True),
        ((1, 64, 64, 3, 16, 3, 1, 1), False),
        ((1, 28, 28, 128, 128, 3, 2, 1), False),
    ],
)
def test_the_first_pick_has_it_where_it_pays(shape, pays):
    task = task_of(workloads.conv2d_bias_relu(*shape), target="llvm -mcpu=skylake-avx512")
    assert bool(form_of(first_pick(task))) == pays


def test_many_threads_get_tasks_of_a_small_image():
    task = task_of(workloads.conv2d(1, 14, 14, 256, 512, 3, 1, 1), cores=32)
    host = winograd_pick(task).stages[-1]
    assert [it.range.extent >= 32 for it in host.iters if it.keyword == "parallel"] == [True]


def test_a_logged_schedule_replays(kernel):
    logged = json.loads(json.dumps([step.to_json() for step in kernel.state.transform_steps]))
    state = kernel.task.compute_dag.replay(StateObject(tuple(map(step_from_json, logged))))
    assert state.transform_steps == kernel.state.transform_steps
    assert not task_of(workloads.conv2d(*SHAPE, 3, 1, 1), ()).allows(state.transform_steps)


@pytest.mark.parametrize(
    ("tensors", "options", "words"),
    [
        (lambda: workloads.conv2d(*SHAPE, 3, 2, 1), (8, 16, 4, 4), "a stride of 1"),
        (lambda: workloads.depthwise_conv2d(1, 8, 8, 16, 3), (8, 16, 4, 4), "no groups"),
        (lambda: workloads.conv2d(*SHAPE, 3), (8, 16, 4, 5), r"up to \[64, 256, 4, 4\]"),
        (lambda: workloads.conv2d(*SHAPE, 3), (0, 16, 4, 4), "from 1"),
        (lambda: workloads.conv2d(*SHAPE, 3), (), "lengths of a block"),
    ],
)
def test_a_damaged_step_is_refused(tensors, options, words):
    state = sp.ComputeDAG(tensors()).get_init_state()
    with pytest.raises(sp.ScheduleError, match=words):
        state.rewrite(len(state.stages) - 1, "winograd", options)


@pytest.mark.slow
def test_a_batch_may_vary(tmp_path):
    def convolution(n):
        return workloads.conv2d(n, *SHAPE[1:], 3, 1, 1)

    (x, w), pin = operands(), kernel_of(task_of(convolution(1))).layouts
    log, sizes = tmp_path / "log.jsonl", {"n": (2, 3)}
    varying = sp.tune(convolution, sizes=sizes, constants=pin, trials=1, log=log, verbose=0)
    x[0, 5, 2, 2] = np.nan
    for count in (2, 3):
        assert_like_the_direct_sum(varying, np.tile(x, (count, 1, 1, 1)), w)
