"""A long kernel that cannot win is spared test cases, and one that may win is not."""

from helpers import measure, options
from planted import FaultyBuilder

import searchpolicy as sp


def trials_of(task, *faults):
    states = sp.SketchPolicy(task, seed=1).sample_initial_population()[: len(faults)]
    return measure(task, states, FaultyBuilder(*faults), sp.LocalRunner())


def test_a_loser_is_checked_on_one_case_and_says_so(small_task):
    slow, fast, loser, wrong = trials_of(small_task, "slow", None, "slow", "slow, missing term")
    assert str(slow.checked) == str(fast.checked) == "float64:full"
    assert str(loser.checked) == "float64:sampled" and loser.is_good and wrong.is_wrong


def test_rounds_grow_unless_their_size_is_given():
    builder = sp.LocalBuilder(n_parallel=2)
    grown, given = (options(200, builder=builder, num_measures_per_round=n) for n in (None, 8))
    assert [*map(grown.round_after, (0, 24, 64, 150, 195))] == [8, 8, 16, 24, 5]
    assert given.round_after(150) == 8
    assert options(200, builder=sp.LocalBuilder(n_parallel=8)).round_after(0) == 16
