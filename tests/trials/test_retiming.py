"""Timing finalists again, and the loop that verifies, with made-up times."""

import pytest
from helpers import result

import searchpolicy as sp
from searchpolicy.trials.candidate import Candidate
from searchpolicy.trials.retiming import retime
from searchpolicy.trials.verification import first_verified


def candidates_of(task, *seconds):
    states = sp.SketchPolicy(task, seed=1).sample_initial_population()
    pairs = zip(states, seconds, strict=False)
    return [Candidate(sp.MeasureInput(task, state), result(cost)) for state, cost in pairs]


def timer_of(true_seconds, asked):
    def timer(finalists):
        asked.append([candidate for group in finalists.values() for candidate in group])
        return {candidate: [true_seconds[candidate]] for candidate in asked[-1]}

    return timer


def test_a_lucky_first_time_does_not_win_and_a_clear_loser_is_not_timed(small_task):
    lucky, best, slow = group = candidates_of(small_task, 1.0, 1.1, 5.0)
    confirmed = retime({small_task: group}, timer_of({lucky: 1.3, best: 1.1}, asked := []))
    assert asked == [[lucky, best]] and slow not in confirmed
    assert confirmed[best].rank < confirmed[lucky].rank and confirmed[lucky].result.costs == [1.3]
    assert lucky.result.costs == [1.0] and confirmed[best].result.confirmed


def test_whatever_beats_the_winners_new_time_on_record_gets_a_second_pass(small_task):
    first, second, outsider = group = candidates_of(small_task, 1.0, 1.1, 1.5)
    timer = timer_of({first: 2.0, second: 2.2, outsider: 1.6}, asked := [])
    confirmed = retime({small_task: group}, timer)
    assert asked == [[first, second], [first, second, outsider]]
    assert min(confirmed.values(), key=lambda c: c.rank) is confirmed[outsider]


def test_in_a_model_each_task_has_one_winner_and_no_other_time_is_kept(small_task):
    other = small_task.on(small_task.device)
    groups = {task: candidates_of(task, 1.0, 1.1) for task in (small_task, other)}
    (a, b), (c, d) = groups.values()
    timer = timer_of({a: 3.0, b: 2.0, c: 2.0, d: 3.0}, asked := [])
    confirmed = retime(groups, timer, in_model=True)
    assert len(asked) == 1 and confirmed.keys() == {b, c}
    assert all(new.result.in_model and not new.result.ranks_as for new in confirmed.values())


def test_in_a_model_a_favourite_is_timed_before_those_that_were_faster_alone(small_task):
    first, _, favourite = group = candidates_of(small_task, 1.0, 1.1, 1.2)
    timer = timer_of({first: 2.0, favourite: 1.3}, [])
    confirmed = retime({small_task: group}, timer, count=2, in_model=True, favourites=[favourite])
    assert confirmed.keys() == {favourite}


def test_nothing_is_confirmed_once_time_is_up(small_task):
    assert not retime({small_task: candidates_of(small_task, 1.0, 1.1)}, lambda finalists: {})


def test_only_a_fault_of_the_candidate_rejects_it():
    waiting, rejected = ["wrong", "right", "no device"], []

    def verify(name):
        if name != "right":
            raise sp.WrongAnswerError(name) if name == "wrong" else sp.DeviceError(name)
        return name.upper()

    def next_verified():
        best = lambda: waiting.pop(0) if waiting else None  # noqa: E731
        return first_verified(best, verify, lambda name, _: rejected.append(name))

    assert next_verified() == "RIGHT"
    with pytest.raises(sp.DeviceError):
        next_verified()
    assert next_verified() is None and rejected == ["wrong"]
