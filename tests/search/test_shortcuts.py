"""What saves trials: warm starts and stopping."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import options, result, task_of

import searchpolicy as sp
from measure.compiler import compile_function
from searchpolicy import workloads
from searchpolicy.ir.schedule.steps import Rewrite
from searchpolicy.search.evolution import Population
from searchpolicy.trials.candidate import Candidate
from searchpolicy.trials.roofline import Roofline, _multiplying
from searchpolicy.tuning.stopping import Stopping


def test_a_similar_shape_gives_a_warm_start(tmp_path):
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


def stopping(shares, steps=()):
    """A function from the trials so far and the best time to the reason for stopping."""
    stop, library = Stopping(SimpleNamespace(shares=lambda _: shares)), SimpleNamespace(path="")
    tried = SimpleNamespace(state=SimpleNamespace(transform_steps=steps))
    return lambda trials, cost=1.0: stop.reason([Candidate(tried, result(cost), library)], trials)


def test_it_stops_near_the_roofline_but_not_at_once():
    reason = stopping({"arithmetic": 0.4, "memory": 0.99})
    assert not reason(8)
    assert not reason(32)
    assert "memory" in reason(32)


def test_a_rewrite_may_pass_the_limit_of_arithmetic():
    for steps in ((), (Rewrite(2, "symmetric"),)):
        reason = stopping({"arithmetic": 1.2}, steps)
        assert [bool(reason(32)), bool(reason(40))] == [False, not steps]


def test_it_stops_when_gains_are_only_noise():
    reason = stopping({"arithmetic": 0.4})
    for trials, cost in ((8, 1.0), (100, 0.8), (220, 0.799)):
        assert not reason(trials, cost)
    assert "no real gain" in reason(230, 0.799)


def test_the_limit_of_arithmetic_is_that_of_fused_multiply_adds():
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
    task = sp.SearchTask(func=sp.workloads.matmul, args=(64, 64, 64), target=target)
    code = compile_function(_multiplying(task)[0], task.target.config).inspect_source("asm")
    assert code.count("vfmadd") >= 12 and "vmulps" not in code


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


@pytest.mark.parametrize(("busy", "attempts"), [(0, 1), (3, 4), (99, 10)])
def test_a_peak_below_the_kernels_rate_is_measured_again(busy, attempts):
    class BusyAtFirst:
        calls = 0

        def samples(self, task, paths, seconds):
            self.calls += 1
            return [[1e3 if self.calls <= busy else 1e-3] for _ in paths]

    task, runner = sp.SearchTask(workloads.matmul, (32, 48, 64), target="llvm"), BusyAtFirst()
    peak = Roofline(task, runner).measure_peak(kernel_seconds=1e-3)
    assert runner.calls == attempts
    assert (peak >= task.compute_dag.flop_ct / 1e-3) == (busy < attempts)


def test_a_small_space_has_each_of_its_rows_scored_once():
    task, model = task_of(sp.workloads.matmul(2, 2, 2)), sp.XGBModel()
    space = sp.SketchPolicy(task, model, seed=0).spaces[0]
    population = Population(lambda _, __, f: model.scores(task, f), np.random.default_rng(0))
    population.sample([space], 4096)
    group = population.groups[space]
    assert 1 < population.scored == len(group.rows) < 512
    features = space.features(group.rows.copy(), np.random.default_rng(1))
    np.testing.assert_allclose(group.scores, model.scores(task, features).hoped, rtol=1e-5)
