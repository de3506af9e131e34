"""Time the finalists again, side by side, so that luck does not choose the winner.

Operators, a layer's tactics and a model's layers all go through `retime`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from statistics import fmean

from searchpolicy.tasks.task import Task

from .candidate import Candidate
from .runners.timing import TimingRunner

FINALISTS, MOST_FINALISTS = 6, 24
CONTENDER_RATIO = 1.25  # A candidate that took longer than this times the best is out.
_MOST_CHALLENGERS = 40

Groups = Mapping[Task, Sequence[Candidate]]
Times = dict[Candidate, list[float]]
# Times each task's finalists. It leaves out any that cannot run, and all if time is up.
Timer = Callable[[Groups], Times]


def time_in_turns(runner: TimingRunner, finalists: Groups, seconds: float) -> Times:
    """A timer that runs the libraries of each task's finalists alone, in turns."""
    times: Times = {}
    for task, group in finalists.items():
        paths = {candidate: candidate.library.path for candidate in group if candidate.library}
        if paths and (costs := runner.retime(task, [*paths.values()], seconds)):
            times |= zip(paths, costs, strict=True)
    return times


def affordable_finalists(seconds: float, call_seconds: float) -> int:
    """How many can race for so long. Each needs a few turns before the first drop out."""
    return min(max(int(seconds / (16 * call_seconds + 8e-3)), FINALISTS), MOST_FINALISTS)


def _finalists(
    candidates: Sequence[Candidate], count: int, in_model: bool, favourites: Container[Candidate]
) -> list[Candidate]:
    """The fastest, with the machine's changes of speed taken out.

    In a model, an earlier winner, `favourites` and the fastest of each loop structure come early.
    Schedules that differ only in their numbers mostly gain or lose alike there.
    """
    ranked = sorted(candidates, key=lambda candidate: candidate.result.steady_cost)
    limit = CONTENDER_RATIO * ranked[0].result.steady_cost
    near = [candidate for candidate in ranked if candidate.result.steady_cost <= limit]
    if not in_model:
        return near[:count]
    by_structure: dict[tuple[str, ...], Candidate] = {}
    for candidate in near:
        by_structure.setdefault(tuple(step.tag for step in candidate.steps), candidate)
    winners = [candidate for candidate in ranked if candidate.result.in_model]
    winners.sort(key=lambda candidate: -candidate.result.timestamp)
    favoured = [candidate for candidate in near if candidate in favourites]
    chosen = [ranked[0], *winners[:1], *favoured, *near[:2], *by_structure.values(), *near]
    return [*dict.fromkeys(chosen)][:count]


def _challengers(
    candidates: Sequence[Candidate], known: Sequence[Candidate], seconds: float
) -> list[Candidate]:
    """Those whose time on record is below `seconds`, and so would beat the winner in a log."""
    return [c for c in candidates if c.result.rank_cost < seconds and c not in known]


def retime(
    groups: Groups,
    timer: Timer,
    *,
    count: int = FINALISTS,
    seconds: float = 0.0,
    slowdown: float = 1.0,
    in_model: bool = False,
    favourites: Container[Candidate] = (),
) -> dict[Candidate, Candidate]:
    """Time `count` finalists of each task again. Gives the confirmed candidate of each old one.

    Challengers are timed too, as many as `seconds` have room for, and the best two meet any new
    ones in a second pass. The machine now runs `slowdown` times slower than when the search began.
    Times that are taken `in_model` cannot be compared with others, so only the winners get them.
    """
    leading = {task: _finalists(groups[task], count, in_model, favourites) for task in groups}
    to_beat = {task: best.result.steady_cost * slowdown for task, (best, *_) in leading.items()}
    room = int(seconds / (3 * sum(to_beat.values()) + 2e-3))
    room = 0 if in_model else min(max(room, FINALISTS), _MOST_CHALLENGERS)
    times: Times = {}
    for is_second_pass in (False, True):
        new = {t: _challengers(groups[t], [*leading[t], *times], to_beat[t]) for t in leading}
        if is_second_pass and not 0 < sum(map(len, new.values())) <= room:
            break
        finalists = {task: [*leading[task], *new[task][:room]] for task in leading}
        times |= (timed := timer(finalists))
        for task, group in finalists.items():
            if best := sorted(filter(timed.get, group), key=lambda c: fmean(timed[c]))[:2]:
                leading[task], to_beat[task] = best, fmean(timed[best[0]])
        if not timed:
            break

    winners = {task: winner for task, (winner, *_) in leading.items() if winner in times}
    confirmed = {
        old: old.confirmed(times[old]) for old in (winners.values() if in_model else times)
    }
    for candidate in confirmed.values():
        candidate.result.slowdown, candidate.result.in_model = slowdown, in_model
    if not in_model:
        for task, winner in winners.items():
            rivals = (confirmed.get(old, old) for old in groups[task] if old is not winner)
            confirmed[winner].keep_ahead_of(rivals)
    return confirmed
