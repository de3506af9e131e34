"""Tune through the command line, and time things in turns."""

import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from cases import Case

import searchpolicy as sp
from measure.arrays import aligned_empty

_BURST_SECONDS = 0.04
_LONGEST_WAIT = 1.0


def tune(case: Case, log: str, *flags: object) -> dict:
    """The command's report."""
    command = [sys.executable, "-m", "searchpolicy", "tune", case.workload, "--json"]
    command += ["--shape", ",".join(map(str, case.shape)), "--dtype", case.dtype, "--log", log]
    command += [*map(str, flags), *(f"--constant={name}" for name in case.constants)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{case}: {done.stderr}")
    return json.loads(done.stdout)


def arrays_for(case: Case, allocate: Callable = aligned_empty) -> list[np.ndarray]:
    """Random inputs, and an output. By default they start on cache lines, as PyTorch's own do."""
    rng = np.random.default_rng(0)
    arrays = [allocate(tuple(map(int, t.shape)), str(t.dtype)) for t in case.tensors()]
    for array in arrays[:-1]:
        array[...] = (2 * rng.random(array.shape, np.float32) - 1) * (
            127 if case.dtype == "int8" else 1
        )
    return arrays


def bound(kernel: sp.Kernel, case: Case, arrays: Sequence[np.ndarray]) -> Callable[[], None]:
    names = [tensor.name for tensor in case.tensors()]
    pairs = zip(names, arrays, strict=True)
    return kernel.bind(
        *(kernel.pack(a, name) if name in case.constants else a for name, a in pairs)
    )


def wait_for_idle_threads() -> None:
    """Each library's threads spin for a while after a call, and would slow the next one's."""
    end = time.perf_counter() + _LONGEST_WAIT
    while time.perf_counter() < end:
        used = time.process_time()
        time.sleep(0.012)
        if time.process_time() - used < 0.002:
            return


def burst(call: Callable[[], object]) -> float:
    """The median of a run of calls, less the first third, which warms up."""
    wait_for_idle_threads()
    times, end = [], time.perf_counter() + _BURST_SECONDS
    while time.perf_counter() < end or len(times) < 3:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 3 :])


def in_turns(calls: Mapping[object, Callable[[], object]], turns: int) -> dict[object, np.ndarray]:
    times = np.array([[burst(call) for call in calls.values()] for _ in range(turns)])
    return dict(zip(calls, times.T, strict=True))


@dataclass(frozen=True)
class Best:
    trial: int
    timestamp: float
    state: object


def bests_so_far(task: sp.SearchTask, log: os.PathLike) -> list[Best]:
    """Each schedule that led the log when it was measured. The confirmed winner comes last."""
    bests, lowest = [], math.inf
    records = [r for r in sp.load_records(log) if r[0].task.definition_hash == task.definition_hash]
    with open(log) as lines:
        trials = [sp.measure_record.load_record_from_string(line) for line in lines]
    trials = [r for r in trials if r[0].task == records[0][0].task and not r[1].confirmed]
    for trial, (measured, result) in enumerate(trials):
        if result.mean_cost < lowest and result.is_good:
            lowest = result.mean_cost
            bests.append(Best(trial, result.timestamp, task.compute_dag.replay(measured.state)))
    winner, result = min(records, key=lambda record: record[1].mean_cost)
    return [*bests, Best(trial, result.timestamp, task.compute_dag.replay(winner.state))]


def without_drift(samples: np.ndarray) -> np.ndarray:
    """From times by [kernel, turn], each kernel's median once the turns' own drift is taken out."""
    drift = np.median(samples / np.median(samples, axis=1, keepdims=True), axis=0)
    return np.median(samples / drift, axis=1)


def retimed(task: sp.SearchTask, states: Sequence[object], seconds: float = 6) -> dict:
    """Each schedule's time. All run in turns."""
    states = list(dict.fromkeys(states))
    built = sp.LocalBuilder().build([sp.MeasureInput(task, state) for state in states])
    samples = np.array(sp.LocalRunner().samples(task, [b.filename for b in built], seconds))
    return dict(zip(states, without_drift(samples), strict=True))
