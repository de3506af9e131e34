"""What a policy knows to have been measured."""

from __future__ import annotations

from measure.outcome import MeasureErrorNo

from ..errors import ScheduleError
from ..records.record import MeasureInput, Record
from ..records.selection import belongs_to, standing
from ..schedule.bounds import with_ranges
from ..schedule.state_object import StateObject
from ..schedule.steps import Step
from ..tasks.task import Task

# Replaying a record takes a millisecond. Of a longer log, the others are known by their steps.
MOST_REPLAYED = 1000
MOST_SEEDS = 32
_TIMEOUTS = (MeasureErrorNo.BUILD_TIMEOUT, MeasureErrorNo.RUN_TIMEOUT)


class History:
    """It keeps hashes, so that its size hardly grows with the trials."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._steps: set[int] = set()
        self._programs: set[int] = set()
        self._seeds: dict[tuple[Step, ...], tuple[float, StateObject]] = {}

    def has_steps(self, steps: tuple[Step, ...]) -> bool:
        return hash(steps) in self._steps

    def has_program(self, state: StateObject) -> bool:
        """Other steps may print, and so run, the same."""
        return hash(state) in self._programs

    def note(self, state: StateObject) -> None:
        self._steps.add(hash(state.transform_steps))
        self._programs.add(hash(state))

    def note_time(self, state: StateObject, seconds: float) -> None:
        self._seeds[state.transform_steps] = (seconds, state)
        self._seeds = dict(sorted(self._seeds.items(), key=lambda item: item[1][0])[:MOST_SEEDS])

    @property
    def seeds(self) -> list[StateObject]:
        """The fastest schedules, fastest first."""
        return [state for _, state in self._seeds.values()]

    def preload(self, records: list[Record]) -> list[Record]:
        """Returns those that were measured as this task's trials are, replayed on its DAG.

        Those for other CPUs or thread counts only seed the search.
        """
        task = self._task

        def is_own(measured: MeasureInput) -> bool:
            from_ansor = measured.task.definition_hash is None
            return belongs_to(task, measured) and (
                from_ansor or measured.task.threads == task.threads
            )

        if not standing(records):  # With nothing good to show, timeouts deserve another try.
            records = [record for record in records if record[1].error_no not in _TIMEOUTS]
        own = [record for record in records if is_own(record[0])]
        self._steps.update(hash(measured.state.transform_steps) for measured, _ in own)
        good = sorted(standing(records), key=lambda record: record[1].mean_cost)
        fastest = {id(measured) for measured, _ in good[: MOST_REPLAYED // 4]}
        recent = {id(measured) for measured, _ in own[-(MOST_REPLAYED - len(fastest)) :]}
        replayed = []
        for measured, result in (r for r in records if id(r[0]) in fastest | recent):
            try:
                state = with_ranges(task.compute_dag.replay(measured.state))
            except ScheduleError:
                continue
            if id(measured) in fastest:
                self.note_time(state, result.mean_cost)
            if is_own(measured):
                self.note(state)
                replayed.append((MeasureInput(task, state), result))
        return replayed
