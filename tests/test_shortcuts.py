"""What saves trials: descent, warm starts and stopping."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import options, result, task_of
from scipy import stats

import searchpolicy as sp
from searchpolicy.search.descent import Descent, is_faster
from searchpolicy.trials.roofline import Roofline
from searchpolicy.tuning.stopping import Stopping


def test_the_noise_test_is_a_paired_t_test():
    rng, verdicts = np.random.default_rng(0), set()
    for _ in range(50):
        drift = rng.uniform(1, 2, 12)
        a, b = (drift * rng.normal(mean, 0.02, 12) for mean in (0.985, 1))
        expected = stats.ttest_rel(np.log(a), np.log(b), alternative="less").pvalue < 0.05
        assert is_faster(a, b) == expected
        verdicts.add(expected)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    "samples, moves", [([0.96, 0.97, 0.95, 0.96], True), ([0.9, 1.1] * 2, False)]
)
def test_descent_moves_only_on_a_gain_that_is_not_noise(samples, moves):
    descent = Descent()
    assert descent.centre(["old"]) == "old"
    descent.review({"new": 0.96, "old": 1.0}, ["new"], lambda *_: [samples, [1.0] * 4])
    assert descent.centre(["new", "old"]) == ("new" if moves else "old")


def test_descent_leaves_a_schedule_that_has_no_better_neighbour():
    descent = Descent()
    for _ in range(2):
        assert descent.centre(["first", "second"]) == "first"
        descent.review({"first": 1.0, "second": 1.1}, [], None)
    assert descent.centre(["first", "second"]) == "second"


def test_a_similar_shape_lends_its_schedule(tmp_path):
    def tile(state):
        return [it.range.extent for it in state.stages[-1].iters[-3:]]

    log, donor = tmp_path / "log.jsonl", task_of(sp.workloads.matmul(90, 120, 60))
    # No model would choose so narrow a tile by itself.
    states = sp.SketchPolicy(donor, seed=1).sample_initial_population()
    odd = next(s for s in states if "accumulate" in str(s) and tile(s)[-1] == 4 and tile(s)[0] > 1)
    sp.save_records(log, [sp.MeasureInput(donor, odd)], [result(1e-6)])
    task = task_of(sp.workloads.matmul(90, 120, 75))
    task.tune(options(2, log))
    first = task.compute_dag.infer_bound_from_state(list(sp.load_records(log))[1][0].state)
    assert tile(first) == tile(odd)


def stopping(shares):
    measurer = SimpleNamespace(trials=0, cost=1.0, path_of=lambda *_: "kernel.so")
    measurer.leaders = lambda _: [(SimpleNamespace(state=None), result(measurer.cost))]
    return measurer, Stopping(None, measurer, SimpleNamespace(shares=lambda _: shares))


def test_it_stops_near_the_roofline_but_not_at_once():
    measurer, stop = stopping({"arithmetic": 0.4, "memory": 0.99})
    measurer.trials = 8
    assert not stop.reason()
    measurer.trials = 32
    assert not stop.reason()
    assert "memory" in stop.reason()


def test_it_stops_when_gains_are_only_noise():
    measurer, stop = stopping({"arithmetic": 0.4})
    for measurer.trials, measurer.cost in ((8, 1.0), (100, 0.8), (220, 0.799)):
        assert not stop.reason()
    measurer.trials = 230
    assert "no real gain" in stop.reason()


def test_only_a_task_that_reads_all_of_its_inputs_has_a_memory_roof():
    def limits(what):
        task, runner = task_of(what), sp.LocalRunner()
        (built,) = sp.LocalBuilder().build([sp.MeasureInput(task, task.compute_dag.init_state)])
        return set(Roofline(task, runner).shares(built.filename))

    assert limits(sp.workloads.row_reduce(1024, 1100)) == {"arithmetic", "memory"}
    assert limits(sp.workloads.zero_rank_compute(1 << 21)) == {"arithmetic"}


def test_a_number_of_trials_is_always_spent():
    assert sp.TuningOptions(time_budget=5).stop_when_done
    assert not sp.TuningOptions(64, time_budget=5).stop_when_done
