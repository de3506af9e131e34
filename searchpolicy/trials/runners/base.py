"""The interface of all runners, and of those that check what they run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from measure import host
from measure.local import OutOfTime
from measure.outcome import Outcome
from searchpolicy.records.check import Check
from searchpolicy.records.record import MeasureInput, MeasureResult
from searchpolicy.tasks.device import Device
from searchpolicy.trials.builder import BuildResult

Inputs = Sequence[MeasureInput]
Builds = Sequence[BuildResult]
Finished = tuple[int, MeasureResult]  # A result, and the position of its input.


class Runs(Protocol):
    """All that a user's runner needs, as in Ansor."""

    def run(self, inputs: Inputs, builds: Builds, verbose: int, /) -> list[MeasureResult]: ...


class ProgramRunner:
    """The base of runners, which turn built programs into results. Only `run` must be given."""

    deadline = math.inf  # Past it, a runner may return fewer results than inputs.
    spares_losers = False  # If set, a long kernel that cannot win may get a partial check.
    n_parallel = 1  # How many programs it runs at once.
    cache = "hot"  # "cold" if it takes weights from memory on each call.
    estimates = False  # Whether its results are estimates, not measurements.
    is_local = False  # Whether it times on this machine's own device.

    def complete(self, device: Device) -> Device:
        """The device as this runner measures on it. Raises at once if its kernels cannot run."""
        return replace(device, name=host.cpu_name(), cache=self.cache)

    def run(
        self, measure_inputs: Inputs, build_results: Builds, verbose: int = 1
    ) -> list[MeasureResult]:
        """A result for each input, in order."""
        raise NotImplementedError

    def stream(
        self, measure_inputs: Inputs, build_results: Builds, verbose: int = 1
    ) -> Iterator[Finished]:
        """Each result with its position, as soon as it is known."""
        for position, built in enumerate(build_results[: len(measure_inputs)]):
            results = self.run([measure_inputs[position]], [built], verbose)
            if not results:
                return
            yield position, results[0]


class _Adapter(ProgramRunner):
    def __init__(self, given: Runs) -> None:
        self._given = given
        for name in ("n_parallel", "cache", "estimates"):
            setattr(self, name, getattr(given, name, getattr(self, name)))

    def run(
        self, measure_inputs: Inputs, build_results: Builds, verbose: int = 1
    ) -> list[MeasureResult]:
        return self._given.run(measure_inputs, build_results, verbose)


def as_runner(given: Runs) -> ProgramRunner:
    """A runner as it is, or a user's object that has only `run` with the defaults for the rest."""
    return given if isinstance(given, ProgramRunner) else _Adapter(given)


class CheckingRunner(ProgramRunner):
    """A runner that checks each program's outputs, and whose winners can be verified."""

    def capture(self, measured: MeasureInput, built: BuildResult) -> Outcome:
        """Check a program once more. The outcome's `path` holds its outputs."""
        raise NotImplementedError

    def qualify(self, measured: MeasureInput, check: Check) -> Check:
        """What passing `check` shows when this runner has run the program."""
        return check

    def _run_one(self, measured: MeasureInput, built: BuildResult) -> MeasureResult:
        raise NotImplementedError

    def run(
        self, measure_inputs: Inputs, build_results: Builds, verbose: int = 1
    ) -> list[MeasureResult]:
        results = []
        try:
            with suppress(OutOfTime):
                for measured, built in zip(measure_inputs, build_results, strict=True):
                    results.append(self._run_one(measured, built))
        finally:
            remove_files(build_results)
        return results


def remove_files(builds: Builds) -> None:
    for built in builds:
        if built.filename:
            Path(built.filename).unlink(missing_ok=True)
