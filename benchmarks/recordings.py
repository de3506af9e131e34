"""Recorded timings: for each random operator, the steps of some schedules and their times.

They hold no features, so whatever reads them sees the features of today's code.
"""

import gzip
from pathlib import Path

import msgspec
import numpy as np
from random_operators import FAMILIES

import searchpolicy as sp
from searchpolicy.ir.target import Target
from searchpolicy.tasks.device import Device
from searchpolicy.tasks.problem import Problem

TIMINGS = Path(__file__).with_name("timings.jsonl.gz")


class Recording(msgspec.Struct):
    seed: int
    family: str
    shape: list[int]
    target: str
    threads: int
    vector_bytes: int
    caches: list[int]
    steps: list[list] = []
    microseconds: list[list[float]] = []  # By schedule and turn.
    # Which were the first picks of the analytic model and of the shipped one, as they were then.
    first_picks: list[int] = []

    def task(self) -> sp.SearchTask:
        """The task on the machine that was timed, whatever machine this is."""
        family, target = FAMILIES[self.family], Target(self.target)
        problem = Problem.of(sp.ComputeDAG(family.define(*self.shape)), None, family.constants)
        hardware = sp.HardwareParams(self.threads, self.vector_bytes, target=target)
        return sp.SearchTask.of(problem, Device(target, hardware, remote={"caches": self.caches}))


def typical(samples: np.ndarray) -> np.ndarray:
    """From times by [schedule, turn], the lower quartile of each: disturbances only add."""
    return np.quantile(samples, 0.25, axis=1)


def read(path: Path) -> list[Recording]:
    with gzip.open(path) as lines:
        return [msgspec.json.decode(line, type=Recording) for line in lines]


def append(path: Path, recording: Recording) -> None:
    with open(path, "ab") as file:
        file.write(gzip.compress(msgspec.json.encode(recording) + b"\n", mtime=0))
