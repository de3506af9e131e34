"""The time that a run reports is the one last measured, and its kernel is never a step back."""

import json

import numpy as np
import pytest
from helpers import TESTS, options, result, task_of
from planted import FaultyBuilder
from tvm import te

import searchpolicy as sp
from measure import host
from searchpolicy import workloads
from searchpolicy.cost.models import Scores
from searchpolicy.search import evolution
from searchpolicy.trials.candidate import Candidate
from searchpolicy.trials.retiming import retime
from searchpolicy.tuning import run
from searchpolicy.tuning.run import TuningRun

SMALL = ("matmul", "--shape", "16,16,16")


def stencils(stages):
    def smoothed(t, name):
        def element(i, j):
            return (t[i, j] + t[te.max(i - 1, 0), j] + t[i, te.min(j + 1, 63)]) * 0.25

        return te.compute(t.shape, element, name)

    source = last = te.placeholder((32, 64), name="x")
    for n in range(stages):
        last = smoothed(last, f"s{n}")
    return [source, last]


def assert_smooths(kernel, stages):
    x, y = np.ones((2, 32, 64), "float32")
    kernel(x, y)
    np.testing.assert_allclose(y, 0.75**stages, rtol=1e-5)


def test_a_winner_on_a_slowed_machine_shows_its_last_time_and_still_wins(small_task, tuning_log):
    states = sp.SketchPolicy(small_task, seed=1).sample_initial_population()[:50]
    trials = {sp.MeasureInput(small_task, s): result(1 + n / 1000) for n, s in enumerate(states)}
    sp.save_records(tuning_log, [*trials], [*trials.values()])
    candidates, winner = [Candidate(*trial) for trial in trials.items()], [*trials][2]

    def timer(finalists):
        return {c: [2.0 if c.input is winner else 2.1] for c in finalists[small_task]}

    confirmed = retime({small_task: candidates}, timer, seconds=0.1).values()
    assert len(confirmed) < len(trials)  # So the log keeps times that are below the winner's.
    sp.save_records(tuning_log, *zip(*(c.record for c in confirmed), strict=True))
    measured, best = sp.load_best_record(tuning_log)
    assert measured.state.transform_steps == winner.state.transform_steps and best.costs == [2.0]


def test_every_report_gives_the_last_timing(cli, monkeypatch):
    calls, asked = sp.LocalRunner.time_calls, []

    def on_a_slow_machine(runner, task, paths, seconds):
        asked.append(calls(runner, task, paths, seconds))
        return [0.25, 7.5]

    monkeypatch.setattr(sp.LocalRunner, "time_calls", on_a_slow_machine)
    fields = json.loads(cli("tune", *SMALL, "--trials", 3, "--seed", 1, "--json")[1])
    assert [len(times) for times in asked] == [2]  # The winner and the naive build, in turns.
    assert (fields["best_s"], fields["naive_s"], fields["speedup_over_naive"]) == (0.25, 7.5, 30)
    assert sp.load(workloads.matmul(16, 16, 16), "tuning.jsonl").seconds == 0.25
    assert json.loads(cli("show", "--json")[1])["best_s"] == 0.25
    assert cli("log", "distill", "tuning.jsonl", "-o", "best.jsonl")[0] == 0
    for log in ("tuning.jsonl", "best.jsonl"):
        assert '"best_s": 0.25' in cli("log", "best", log, "--json")[1]


@pytest.mark.slow
def test_a_speed_up_that_cannot_be_timed_in_turns_is_left_out(cli, monkeypatch):
    monkeypatch.setattr(run, "_LONGEST_NAIVE_TURNS", 0)
    fields = json.loads(cli("tune", *SMALL, "--trials", 1, "--seed", 1, "--json")[1])
    assert "naive:full" in fields["check"]
    assert fields["naive_s"] is None and fields["speedup_over_naive"] is None


def test_a_remeasured_winner_beats_the_times_of_a_faster_moment(cli):
    task = sp.SearchTask(func=workloads.matmul, args=(16, 16, 16), target="llvm")
    states = sp.SketchPolicy(task, seed=1).sample_initial_population()[:2]
    lucky = [result(n * 1e-12, device=host.cpu_name(), check="float64:full") for n in (1, 2)]
    sp.save_records("tuning.jsonl", [sp.MeasureInput(task, state) for state in states], lucky)
    fields = json.loads(cli("remeasure", *SMALL, "--target", "llvm", "--top", 1, "--json")[1])
    measured, best = sp.load_best_record("tuning.jsonl")
    assert best.mean_cost == pytest.approx(fields["best_s"], 1e-4, 0)
    assert measured.state.transform_steps == states[0].transform_steps


class Slowed(sp.LocalRunner):
    """Reports each schedule as taking a second, and the naive build as it is."""

    def run(self, inputs, builds, verbose=1):
        results = super().run(inputs, builds, verbose)
        for measured, outcome in zip(inputs, results, strict=True):
            outcome.costs = [1.0] if measured.state.transform_steps else outcome.costs
        return results


def test_the_naive_build_wins_where_no_trial_beats_it(tuning_log):
    kernel = sp.tune(stencils(2), log=tuning_log, trials=2, seed=1, runner=Slowed(), verbose=0)
    assert not kernel.state.transform_steps and kernel.seconds < 1 and kernel.check
    assert not sp.load(stencils(2), tuning_log).state.transform_steps
    assert [outcome.mean_cost for _, outcome in sp.load_records(tuning_log)] == [1, 1]
    assert_smooths(kernel, 2)


def test_a_run_whose_trials_all_fail_ends_with_the_naive_build():
    task = task_of(workloads.matmul(8, 8, 8))
    tuning = TuningRun(task, options(1, builder=FaultyBuilder("unwritten")), sp.SketchPolicy(task))
    with pytest.warns(UserWarning, match="the naive build. Every trial failed .*WRONG_ANSWER"):
        tuning.run()
    assert tuning.best.result.baseline and tuning.verdict


@pytest.mark.slow
def test_a_run_with_no_naive_build_to_fall_back_on_waits_for_a_trial(monkeypatch):
    monkeypatch.setattr(run, "FIRST_TRIALS_SECONDS", 0)
    pinned = sp.tune(
        workloads.matmul(8, 8, 8), trials=1, seed=1, constants=["B"], verbose=0
    ).layouts
    kernel = sp.tune(workloads.matmul(8, 8, 8), time_budget=1e-3, constants=pinned, verbose=0)
    assert kernel.state.transform_steps and kernel.layouts == pinned


def test_evolution_past_its_deadline_stops_with_the_first_candidates(small_task):
    spaces = sp.SketchPolicy(small_task).spaces
    population = evolution.Population(
        lambda _, rows, __: Scores(*np.ones((2, len(rows)))), np.random.default_rng(0)
    )
    population.sample(spaces, 64, deadline=0)
    sampled = population.scored
    population.breed(64, deadline=0)
    assert len(spaces) > len(population.groups) == 1 and population.scored == sampled


@pytest.mark.slow
def test_sixty_stencils_end_with_a_kernel_however_short_the_time(monkeypatch):
    monkeypatch.setattr(run, "FIRST_TRIALS_SECONDS", 0)
    with pytest.warns(UserWarning, match="The kernel is the naive build"):
        kernel = sp.tune(stencils(60), time_budget=0.1, seed=1, verbose=0)
    assert kernel.check
    assert_smooths(kernel, 60)


def test_a_version_2_log_opens_whole():
    log = TESTS / "fixtures" / "log-v2.jsonl"
    records = [*sp.RecordReader(log).with_baselines()]
    assert [outcome.baseline for _, outcome in records] == [False, False, True]
    best = sp.load_best_record(log)[1]
    assert best.baseline and 0 < best.ranks_as < best.mean_cost
