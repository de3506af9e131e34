"""The default verdict: each kernel's usual check, and then the whole against the naive build."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from measure.arrays import numpy_type
from searchpolicy.graph.graph import Graph
from searchpolicy.graph.models.check_inputs import InputDrawer
from searchpolicy.graph.models.check_points import CheckPoints
from searchpolicy.graph.points import at_words
from searchpolicy.graph.programs.linking import Linker
from searchpolicy.graph.programs.whole_check import NaiveProgram, RunFailed, WholeCheck
from searchpolicy.graph.samples import sample_point
from searchpolicy.graph.tactics.compiler import Choice
from searchpolicy.graph.tactics.profiling import check_tactic
from searchpolicy.ir.definition.expr import Tensor, is_float
from searchpolicy.ir.definition.sizing import Point
from searchpolicy.support.errors import TuningError
from searchpolicy.trials.checker import checker_for
from searchpolicy.trials.runners.local import LocalRunner

from .verdicts import Verdict


class BuiltinCheck:
    """Judges a build. The whole is run only on a local device; elsewhere the kernels decide.

    `operators` is the program before its passes, whose inputs are those that may be `given`.
    """

    def __init__(
        self,
        linker: Linker,
        operators: Graph,
        given: Mapping[Tensor, np.ndarray],
        tolerance: float | None,
        timeout: float,
    ) -> None:
        self._linker, self._compiler, self._graph = linker, linker.compiler, linker.graph
        self._given, self._tolerance, self._timeout = given, tolerance, timeout
        self._operators = operators
        self._errors: dict[str, str] = {}

    def __call__(self, choices: Sequence[Choice], library: Path) -> Verdict:
        for choice in choices:
            tactic = replace(choice.tactic, error="")
            can_be_wrong = self._compiler.backends[tactic.backend].can_be_wrong
            if can_be_wrong and tactic.hash not in self._errors:
                self._errors[tactic.hash] = check_tactic(self._compiler, choice.layer, tactic).error
            if error := self._errors.get(tactic.hash):
                return Verdict(False, f"{choice.layer.name}: {error}")
        if not isinstance(runner := self._compiler.runner, LocalRunner):
            return Verdict(True, "each kernel passed its check")
        for point, whole in self._wholes:
            timeout = max(self._timeout, 10 * whole.naive_seconds)
            with runner.holding(self._linker.task.device) as device:
                outcome = device.capture(str(library), whole.cases, timeout)
            if outcome.error:
                return Verdict(
                    False, f"against the naive build{at_words(point)}: {outcome.message}"
                )
            Path(outcome.path).unlink()
        return Verdict(True, "it agrees with the naive build")

    def _input(self, tensor: Tensor) -> np.ndarray:
        """The test data of the first layer that reads it, which keeps indices in range."""
        for layer in (layer for layer in self._graph.layers if tensor in layer.arguments):
            extracted = self._compiler.extract(layer)
            data = checker_for(extracted.task).cases[-1].inputs
            drawn = data[extracted.definition.arguments[layer.arguments.index(tensor)]]
            # Identical layers have the same data, which would hide swapped arguments.
            shift = self._graph.arguments.index(tensor) if is_float(tensor.dtype) else 0
            return np.roll(drawn, shift).reshape(tensor.shape)
        return np.zeros(tensor.shape, numpy_type(tensor.dtype))

    def _points(self) -> list[Point]:
        """The samples' sizes, or odd ones, and as many more as it takes to run every case."""
        if not self._graph.sizing:
            return [{}]
        points = CheckPoints(self._operators, self._graph)
        first = sample_point(self._given, self._graph.sizing) or points.odd
        return [first, *points.covering([first])]

    def _attempts(self, point: Point) -> Iterator[list[np.ndarray]]:
        given, graph = self._given, self._graph
        if not graph.sizing:
            yield [given[t] if t in given else self._input(t) for t in graph.inputs]
            return
        for inputs in InputDrawer(self._operators, given, point, graph.caches).ordinary():
            yield [inputs[tensor] for tensor in self._operators.inputs]

    def _whole(self, naive: NaiveProgram, point: Point) -> WholeCheck:
        for inputs in self._attempts(point):
            try:
                return WholeCheck(naive, inputs, self._tolerance, point)
            except RunFailed as error:
                failure = f"The naive build failed{at_words(point)}: {error}."
        raise TuningError(f"{failure} Give valid sample inputs, with --inputs or inputs=.")

    @cached_property
    def _wholes(self) -> list[tuple[Point, WholeCheck]]:
        naive = NaiveProgram(self._linker)
        return [(point, self._whole(naive, point)) for point in self._points()]
