"""A long kernel that cannot win is spared test cases, and one that may win is not."""

import pytest
from helpers import options, result
from planted import FaultyBuilder

import searchpolicy as sp
from searchpolicy.records.check import PARTIAL
from searchpolicy.trials.measurer import ProgramMeasurer
from searchpolicy.tuning.applying import best_record


@pytest.mark.parametrize(("spares", "check"), [(True, "partial"), (False, "float64:full")])
def test_only_a_search_checks_a_loser_on_one_case(small_task, spares, check):
    faults = "slow", None, "slow", "slow, missing term"
    states = sp.SketchPolicy(small_task, seed=1).sample_initial_population()[: len(faults)]
    measurer = ProgramMeasurer(FaultyBuilder(*faults), sp.LocalRunner(), [], 0)
    measurer.spares_losers = spares
    inputs = [sp.MeasureInput(small_task, state) for state in states]
    slow, fast, loser, wrong = measurer.measure(small_task, None, inputs)
    assert slow.check == fast.check == "float64:full"
    assert loser.check == check and loser.is_good and wrong.is_wrong


def test_a_partly_checked_record_is_checked_before_it_is_loaded(small_task, tuning_log):
    measured = sp.MeasureInput(small_task, small_task.compute_dag.init_state)
    sp.save_records(tuning_log, [measured], [result(0.1, check=PARTIAL)])
    assert best_record(small_task, tuning_log).result.check == "float64:full"


def test_rounds_grow_unless_their_size_is_given():
    builder = sp.LocalBuilder(n_parallel=2)
    grown, given = (options(200, builder=builder, num_measures_per_round=n) for n in (None, 8))
    assert [*map(grown.round_after, (0, 24, 64, 150, 195))] == [8, 8, 16, 24, 5]
    assert given.round_after(150) == 8
    assert options(200, builder=sp.LocalBuilder(n_parallel=8)).round_after(0) == 16
