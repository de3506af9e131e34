"""With cores to spare, the next round is proposed and built while this one is timed."""

import os
import threading

import pytest
from helpers import options, task_of

import searchpolicy as sp
from measure import host, workers
from searchpolicy import workloads


class WatchedRunner(sp.LocalRunner):
    """Holds its third trial, the last of the first round, until the next round is being built."""

    def __init__(self, building, error=None):
        super().__init__()
        self.building, self.error, self.trials = building, error, 0

    def run(self, inputs, builds, verbose=1):
        self.trials += 1
        if self.trials == 3:
            assert self.building.wait(60)
            if self.error:
                raise self.error
        return super().run(inputs, builds, verbose)


@pytest.fixture
def pins(monkeypatch):
    """The CPUs of the helper thread and of each builder that it starts, and an event for that."""
    if not host.spare_cpus(1):  # A machine with one core stands in for a larger one.
        monkeypatch.setattr(host, "spare_cpus", lambda threads: host.allowed_cpus()[:1])
    seen, building, send = [], threading.Event(), workers.Worker.send

    def noting(worker, job):
        if threading.current_thread() is not threading.main_thread():
            seen.append((os.sched_getaffinity(0), os.sched_getaffinity(worker._pid)))
            building.set()
        send(worker, job)

    monkeypatch.setattr(workers.Worker, "send", noting)
    return seen, building


def tune(log, runner):
    task, builder = task_of(workloads.matmul(32, 32, 32), cores=1), sp.LocalBuilder(n_parallel=2)
    chosen = options(8, log, builder=builder, runner=runner, num_measures_per_round=3)
    task.tune(chosen, sp.SketchPolicy(task, sp.AnalyticModel(), seed=1, verbose=0))


def test_later_rounds_are_built_on_the_spare_cores_and_each_candidate_once(pins, tuning_log):
    seen, building = pins
    before = os.sched_getaffinity(0)
    tune(tuning_log, WatchedRunner(building))
    assert len(seen) == 5 and seen[0] == ({*host.spare_cpus(1)},) * 2
    records = [*sp.load_records(tuning_log)]
    assert len({str(measured.state) for measured, _ in records}) == 8
    assert all(result.is_good and result.checked for _, result in records)
    assert os.sched_getaffinity(0) == before


def test_ctrl_c_ends_the_helper_and_keeps_the_trials(pins, tuning_log):
    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        tune(tuning_log, WatchedRunner(pins[1], KeyboardInterrupt()))
    assert len([*sp.load_records(tuning_log)]) == 2 and threading.active_count() == threads
