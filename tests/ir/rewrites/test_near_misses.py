"""Definitions that look like what a rewrite takes, but for one thing that it must mind."""

import numpy as np
import pytest
import tuple_reducers as reducers
from helpers import task_of
from tvm import te, tirx, topi

import searchpolicy as sp
from searchpolicy.ir.definition.expr import loads
from searchpolicy.ir.reference.cases import from_naive

LEAST = tirx.const(-np.inf, "float32")


def over(extent):
    return te.reduce_axis((0, extent), "k")


def stage_id(state, name):
    return [stage.name for stage in state.stages].index(name)


def rewritten(tensors, stage, name, *options):
    state = sp.ComputeDAG(tensors).get_init_state()
    state.rewrite(stage_id(state, stage), name, options)
    return state


def result(state, tensors, *inputs):
    found = np.empty([int(n) for n in tensors[-1].shape], str(tensors[-1].dtype))
    sp.build(*sp.ComputeDAG(tensors).apply_steps_from_state(state), "llvm")(*inputs, found)
    return found


def attention(score=lambda dots, i, j: dots[i, j], fill=LEAST, divisor=lambda total: total):
    """Causal, with the mask in each reduction."""
    q, k, v = (te.placeholder((20, 4), name=name) for name in "QKV")
    d, a, b, c = over(4), over(20), over(20), over(20)
    dots = te.compute((20, 20), lambda i, j: te.sum(q[i, d] * k[j, d], d), "dots")
    scores = te.compute(dots.shape, lambda i, j: score(dots, i, j), "scores")
    peak = te.compute((20,), lambda i: te.max(tirx.Select(a <= i, scores[i, a], fill), a), "peak")
    power = te.compute(dots.shape, lambda i, j: te.exp(scores[i, j] - peak[i]), "power")
    total = te.compute((20,), lambda i: te.sum(power[i, b], b, where=b <= i), "total")
    mixed = te.compute(
        v.shape, lambda i, x: te.sum(power[i, c] * v[c, x], c, where=c <= i), "mixed"
    )
    return [q, k, v, te.compute(v.shape, lambda i, x: mixed[i, x] / divisor(total[i]), "Y")]


@pytest.mark.parametrize(
    ("taken", "refused"),
    [
        # Without its branch, this would read a key before the first.
        (
            {"score": lambda dots, i, j: te.if_then_else(j > 0, dots[i, j], 0.0)},
            {"score": lambda dots, i, j: te.if_then_else(j > 0, dots[i, j - 1], 0.0)},
        ),
        # A row of -inf then gives 0, or NaN if no key is hidden.
        (
            {"fill": te.min_value("float32")},
            {"fill": te.min_value("float32"), "divisor": lambda total: total + 1e-6},
        ),
    ],
)
def test_attention_stays_as_it_is_where_blocks_would_differ(taken, refused):
    rewritten(attention(**taken), "mixed", "online_softmax", 8, 0, 0)
    with pytest.raises(sp.ScheduleError, match="not the product of an attention"):
        rewritten(attention(**refused), "mixed", "online_softmax", 8, 0, 0)


def test_a_square_that_overflows_before_it_is_widened_stays_infinite():
    x, k, m = te.placeholder((2, 64), name="X"), over(64), over(64)
    total = te.compute((2,), lambda i: te.sum(x[i, k], k), "total")
    gap = te.compute(x.shape, lambda i, j: x[i, j] - total[i] / 64, "gap")
    spread = te.compute((2,), lambda i: te.sum((gap[i, m] * gap[i, m]).astype("float64"), m), "V")
    data = np.arange(128, dtype="f").reshape(2, 64)
    data[0, 3] = 1e20
    found = result(rewritten([x, spread], "V", "one_pass", 16), [x, spread], data)
    np.testing.assert_allclose(found, [np.inf, 64 * data[1].var()])


def test_an_argmax_computes_its_dear_terms_once():
    x = te.placeholder((3, 67), name="X")
    capped = te.compute(x.shape, lambda i, k: te.tanh(x[i, k]), "capped")
    policy = sp.SketchPolicy(task_of([x, topi.argmax(capped * 30, 1)]), sp.AnalyticModel())
    assert {s.stages[stage_id(s, "capped")].has_loops for s in policy.generate_sketches()} == {True}


def test_a_chain_of_stencils_is_not_written_out_in_full():
    def blurred(x):
        return te.compute((x.shape[0] - 4,), lambda i: sum(x[i + n] for n in range(5)))

    x = y = te.placeholder((64,), name="X")
    for _ in range(5):
        y = blurred(y)
    definition = sp.ComputeDAG([x, y]).definition
    assert 5 < len(loads(definition.written_out(definition.ops[-1].body[0]))) < 64  # Of 3125.


def test_only_reducers_that_a_rewrite_reorders_get_more_room():
    def room(tensors):
        definition = sp.ComputeDAG(tensors).definition
        return from_naive(definition, definition.outputs[-1], np.ones(2, "f")).error[0]

    def decayed(a, b):
        return a[0] + b[0], a[1] * 0.5 + b[1], a[2] + b[2]

    strict = room(reducers.min_and_max((2, 900)))
    assert room(reducers.welford((2, 900), decayed)) == strict < room(reducers.welford((2, 900)))
