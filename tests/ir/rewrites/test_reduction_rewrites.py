"""Argmax, Welford and their like in vectors, and a mean with its variance in one pass."""

import json

import numpy as np
import pytest
import tuple_reducers as reducers
from helpers import TESTS, measure, task_of
from tvm import te, tirx, topi

import searchpolicy as sp
from searchpolicy.apps.cli.main import main
from searchpolicy.graph.backends.scheduled import best_estimated
from searchpolicy.graph.frontends import legalising
from searchpolicy.ir.schedule.steps import Rewrite

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ROWS = 16


def hostile(length):
    """Rows with ties, NaN, infinities, huge and tiny values, a large mean and a first outlier."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, length)).astype("f")
    x[1:3] = rng.integers(-1, 2, (2, length))
    x[3, 0] = x[4, -1] = x[5, length // 2] = np.nan
    x[6, length // 3], x[7, -1], x[8], x[9] = np.inf, -np.inf, -np.inf, 0.1
    x[10] += 1e5
    x[11, 0], x[12], x[13] = 1e6, 3e38, 1e20
    x[14] *= 1e-15
    x[15, -1] = 9
    return x


def outputs(state, tensors, x):
    results = [np.empty([int(n) for n in t.shape], str(t.dtype)) for t in tensors[1:]]
    sp.build(*sp.ComputeDAG(tensors).apply_steps_from_state(state), "llvm")(x, *results)
    return results


def original(tensors, x):
    return outputs(sp.ComputeDAG(tensors).init_state, tensors, x)


def rewritten(tensors, stage, name, *options):
    state = sp.ComputeDAG(tensors).get_init_state()
    state.rewrite(stage, name, options)
    return state


def first_pick(tensors):
    (state,) = best_estimated(task_of(tensors), 1)
    return state, [step.name for step in state.transform_steps if isinstance(step, Rewrite)]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("block", [1, 8])
@pytest.mark.parametrize("name", reducers.CHOICES)
def test_a_choice_keeps_its_rules_for_ties_and_nan(name, block):
    start = np.inf if "least" in name else -np.inf
    tensors, x = reducers.chosen(reducers.CHOICES[name], (ROWS, 43), start), hostile(43)
    state = rewritten(tensors, 1, "select_best", block)
    assert_same(outputs(state, tensors, x), original(tensors, x))


@pytest.mark.parametrize(
    ("length", "position"),
    [
        (101, lambda x: topi.argmax(x, 1)),
        pytest.param(70001, lambda x: topi.argmin(x, 1, False, True), marks=pytest.mark.slow),
        pytest.param(67, lambda x: topi.argmax(x, 0), marks=pytest.mark.slow),
        pytest.param(67, lambda x: topi.argmax(x), marks=pytest.mark.slow),
    ],
)
def test_argmax_is_picked_in_vectors(length, position):
    data = te.placeholder((ROWS, length), name="X")
    tensors, x = [data, position(data)], hostile(length)
    state, names = first_pick(tensors)
    assert names == ["select_best"] and "accumulate" in str(state)
    for rows in (x, x[[1, 2] * 8]):
        assert_same(outputs(state, tensors, rows), original(tensors, rows))


def test_independent_values_share_one_loop_over_the_rows():
    tensors, x = reducers.min_and_max((ROWS, 101)), hostile(101)
    state, names = first_pick(tensors)
    assert names == ["separate"]
    assert all(stage.location for stage in state.stages if stage.compute.reducer)
    assert_same(outputs(state, tensors, x), original(tensors, x))


def assert_as_accurate(found, before, true):
    """The same NaN and infinities, and no further from the truth, but for a few roundings."""
    finite = np.isfinite(before)
    np.testing.assert_array_equal(found[~finite], before[~finite])
    allowed = np.abs(before - true) + 1e-6 * np.abs(true) + 2e-7 * (np.abs(true) < 1)
    assert (np.abs(found - true) <= allowed)[finite].all(), (found, before, true)


@pytest.mark.parametrize("update", [reducers.chan, reducers.one_at_a_time])
def test_welford_loses_no_accuracy(update):
    tensors, x = reducers.welford((ROWS, 203), update), hostile(203)
    state, names = first_pick(tensors)
    assert names == ["welford"]
    true = 203, x.mean(1, "f8"), 203 * x.var(1, "f8")
    found = outputs(state, tensors, x)
    for values in zip(found, original(tensors, x), true, strict=True):
        assert_as_accurate(*values)
    assert (found[1][9], found[2][9]) == (x[9, 0], 0)


def variance(shape, axes):
    x = te.placeholder(shape, name="X")
    mean = topi.sum(x, axes, True) / tirx.const(np.prod([shape[n] for n in axes]), "float32")
    gaps = x - mean
    return [x, mean, topi.sum(gaps * gaps, axes)]


@pytest.mark.parametrize(
    ("shape", "axes", "block"),
    [
        ((ROWS, 203), [1], 16),
        pytest.param((ROWS, 192), [1], 1, marks=pytest.mark.slow),
        pytest.param((ROWS, 3, 10, 7), [1, 2, 3], 30, marks=pytest.mark.slow),
    ],
)
def test_one_pass_loses_no_accuracy(shape, axes, block):
    tensors, x = variance(shape, axes), hostile(np.prod(shape[1:]))
    state = rewritten(tensors, tensors[-1], "one_pass", block)
    (mean, found), (first_mean, before) = (
        [result.ravel() for result in outputs(form, tensors, x.reshape(shape))]
        for form in (state, sp.ComputeDAG(tensors).init_state)
    )
    assert_as_accurate(mean, first_mean, x.mean(1, "f8"))
    true = np.square(x.astype("f8") - mean[:, None]).sum(1)
    assert_as_accurate(found, before, np.where(np.isfinite(true), true, 0))


def test_one_pass_is_offered_only_for_rows_that_outgrow_the_caches():
    def is_offered(shape):
        sketches = sp.SketchPolicy(task_of(variance(shape, [1]))).generate_sketches()
        return any(isinstance(sketch.transform_steps[0], Rewrite) for sketch in sketches)

    assert is_offered((1, 1 << 29)) and not is_offered((1 << 19, 1 << 10))


@pytest.mark.slow
@pytest.mark.parametrize("length", [1003, 40003])
def test_a_models_variance_passes_its_check_in_one_pass(length):
    x = te.placeholder((3, length), name="X")
    task = task_of([x, legalising._variance(x, [1])])
    state = task.compute_dag.get_init_state()
    last = max(n for n, stage in enumerate(state.stages) if stage.compute.reducer)
    state.rewrite(last, "one_pass", [128])
    whole = [s.compute for s in state.stages if s.compute.reduction_size == length]
    (result,) = measure(task, [state])
    assert not whole and result.error_msg == ""


def unweighted(a, b):
    return a[0] + b[0], (a[1] + b[1]) / 2, a[2] + b[2] + (b[1] - a[1]) * (b[1] - a[1])


@pytest.mark.parametrize(
    ("tensors", "step", "words"),
    [
        (reducers.welford((2, 9), unweighted), ("welford",), "not Welford's"),
        (reducers.welford((2, 1)), ("welford",), "not Welford's"),
        (reducers.welford((2, 9)), ("welford", 1), "no options"),
        (reducers.welford((2, 9)), ("separate",), "not several independent"),
        (reducers.welford((2, 9)), ("select_best", 1), "least or greatest"),
        (reducers.min_and_max((2, 9)), ("select_best", 1), "least or greatest"),
        (reducers.min_and_max((2, 9)), ("one_pass", 4), "no earlier reduction"),
        (reducers.min_and_max((2, 9)), ("seperate",), "'separate'"),
        (reducers.chosen(lambda a, b: a[1] > b[1] + 1, (2, 9)), ("select_best", 1), "greatest"),
        (
            reducers.chosen(reducers.CHOICES["later index"], (2, 9), index=lambda k: k % 4),
            ("select_best", 1),
            "least or greatest",
        ),
        (reducers.chosen(reducers.CHOICES["tutorial"], (2, 9)), ("select_best", 10), "1 to 9"),
        (reducers.chosen(reducers.CHOICES["tutorial"], (2, 9)), ("select_best",), "one option"),
    ],
)
def test_another_form_or_a_damaged_step_is_refused(tensors, step, words):
    with pytest.raises(sp.ScheduleError, match=words):
        rewritten(tensors, 1, *step)


def test_a_released_log_with_rewrites_replays():
    log, x = TESTS / "fixtures" / "log-v2-rewrites.jsonl", hostile(101)
    for tensors in released_operators():
        kernel = sp.load(tensors, log, target="llvm -mcpu=x86-64")
        assert isinstance(kernel.state.transform_steps[0], Rewrite)
        for found, expected in zip(kernel.run(x), original(tensors, x), strict=True):
            np.testing.assert_allclose(found[:10], expected[:10], rtol=1e-5, atol=1e-6)


def released_operators():
    shape = (ROWS, 101)
    argmax = reducers.chosen(reducers.CHOICES["tutorial"], shape)
    return [argmax, reducers.welford(shape), reducers.min_and_max(shape), variance(shape, [1])]


@pytest.mark.slow
def test_a_search_logs_a_rewrite_and_resumes_from_it(tmp_path, capsys):
    tensors, log = reducers.welford((ROWS, 300)), tmp_path / "log.jsonl"
    for trials in (2, 4):
        kernel = sp.tune(tensors, trials=trials, seed=1, log=log, verbose=0)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    tried = [line for line in lines if ["RW", 1, "welford", []] in line["i"][1][1]]
    assert len({json.dumps(line["i"][1]) for line in tried}) >= 4
    assert {(line["v"], line["r"][1]) for line in tried} == {("sp2", 0)}
    assert "s.rewrite(1, 'welford', [])" in kernel.source("python")
    main(["show", f"{reducers.__file__}:welford_of_rows", "--shape", "16,300", "--log", str(log)])
    assert "moments.squares" in capsys.readouterr().out


@pytest.mark.slow
def test_rows_whose_number_varies_are_rewritten_too():
    tensors = reducers.chosen(reducers.CHOICES["tutorial"], (te.var("n"), 101))
    kernel, x = sp.tune(tensors, sizes={"n": (1, ROWS)}, trials=2, verbose=0), hostile(101)
    assert "best.rank" in kernel.source()
    expected = original(reducers.chosen(reducers.CHOICES["tutorial"], x.shape), x)
    for count in (1, 7, ROWS):
        assert_same(kernel.run(x[:count]), [whole[:count] for whole in expected])
