"""Run a model's source on drawn inputs, and keep what it gives for the check."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TypeVar

import numpy as np

from measure.arrays import numpy_type
from searchpolicy.graph.frontends.source import Arrays, SourceModel
from searchpolicy.graph.graph import Graph
from searchpolicy.graph.options import BuildOptions
from searchpolicy.graph.points import at_words, operators_at, tensor_at
from searchpolicy.graph.programs.linking import Linker
from searchpolicy.graph.programs.whole_check import NaiveProgram, RunFailed
from searchpolicy.graph.samples import sample_point
from searchpolicy.graph.tactics.compiler import TacticCompiler
from searchpolicy.ir.definition.expr import Tensor
from searchpolicy.ir.definition.sizing import Point
from searchpolicy.support import progress
from searchpolicy.support.errors import MachineError, TuningError, last_line

from .check_inputs import InputDrawer, Inputs
from .check_points import CheckPoints
from .spilling import spilled

Run = Callable[[Arrays], Arrays]
Found = TypeVar("Found")
ORDINARY, NAIVE = "ordinary inputs", "its naive build"


def naive_here(graph: Graph, options: BuildOptions) -> NaiveProgram:
    """A graph's naive build for this CPU, whatever device the options name."""
    plain = BuildOptions(runner=None, workers=options.workers, verbose=0)
    return NaiveProgram(Linker(TacticCompiler(plain, graph), graph, profiles=False))


def naive_at(operators: Graph, point: Point, options: BuildOptions) -> Run:
    """The naive build of a graph of operators, with its sizes fixed at a point."""
    naive = naive_here(operators_at(operators, point), options)
    outputs = [tensor_at(tensor, point) for tensor in operators.outputs]

    def run(inputs: Arrays) -> Arrays:
        found = iter(naive.run([data for data in inputs if data.size]))
        return [next(found) if t.size else np.empty(t.shape, numpy_type(t.dtype)) for t in outputs]

    return run


def raising_run_failed(run: Callable[[Arrays], Found]) -> Callable[[Arrays], Found]:
    def guarded(inputs: Arrays) -> Found:
        try:
            return run([*inputs])
        except MemoryError:
            raise MachineError("There is not enough memory to run the model's source.") from None
        except Exception as error:
            raise RunFailed(f"{last_line(error):.300}") from None

    return guarded


class References:
    """The ways to run a model without its library, by their `names`, the most trusted first."""

    def __init__(self, operators: Graph, options: BuildOptions, source: SourceModel | None) -> None:
        self._operators, self._options, self._source = operators, options, source
        self.names = [source.framework, source.reference, NAIVE] if source else [NAIVE]
        self._framework: Run | None = None
        self._naive: tuple[Point, Run] | None = None

    def run(self, name: str, point: Point, inputs: Arrays) -> Arrays:
        """Raises RunFailed."""
        if name == NAIVE or not self._source:
            if not self._naive or self._naive[0] != point:
                self._naive = point, naive_at(self._operators, point, self._options)
            return self._naive[1](inputs)
        if name == self._source.reference:
            return raising_run_failed(self._source.run_reference)(inputs)
        self._framework = self._framework or raising_run_failed(self._source.run)
        return self._framework(inputs)

    def release(self) -> None:
        """Free the copies of the weights that were made to run it."""
        self._framework = self._naive = None


@dataclass(frozen=True)
class SourceRun:
    """Inputs of one kind, and the outputs that `run` gives for them."""

    kind: str
    point: Point
    inputs: Arrays
    wanted: Arrays
    run: Run
    follows_our_ties: bool = False

    @property
    def label(self) -> str:
        return self.kind + at_words(self.point)

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(data).all() for data in self.inputs)

    @property
    def is_telling(self) -> bool:
        """Whether the outputs are mostly finite. NaN and infinities would hide a fault."""
        return all(np.isfinite(data).mean() > 0.5 for data in self.wanted if data.size)


class SourceRuns:
    """Makes the runs of a check, in `groups` that each have one point, by the first reference that
    can run the model. `why_unverified` says what kept its source from running, if anything.
    """

    def __init__(
        self,
        operators: Graph,
        graph: Graph,
        samples: Mapping[Tensor, np.ndarray],
        references: References,
    ) -> None:
        self._operators, self._graph, self._references = operators, graph, references
        self._samples, self._attempts_failed = samples, 0
        self.why_unverified: str | None = None
        self.points = CheckPoints(operators, graph) if graph.sizing else None
        self.sampled = sample_point(samples, operators.sizing)
        self._odd_ones: Sequence[Point] = self.points.odd_ones if self.points else [{}]
        self.varied: Point | None = None  # Where the unusual kinds of input ran.
        self.reference, drawer, first = self._first_run(
            [self.sampled] if self.sampled else self._odd_ones
        )
        if not first.is_telling:
            message = "The model's outputs are mostly not finite, so its check tells little."
            warnings.warn(f"{message} Give real sample inputs.", stacklevel=2)
        self.groups = [self._group(drawer, first)]
        if self.points:
            self._cover(self.points)
        references.release()

    @property
    def reached(self) -> list[Point]:
        return [group[0].point for group in self.groups]

    def _cover(self, points: CheckPoints) -> None:
        """Add the other points. Only those at the ends of the ranges are needed as they are."""
        for point in self._odd_ones:
            if self.varied is None:
                self._add_points([point])
        self._note(self._add_points(points.ends(self.reached)))
        if self._add_points(points.covering(self.reached)):
            self._note(self._add_points(points.covering(self.reached, odd=False)))

    def _drawer(self, point: Point) -> InputDrawer:
        return InputDrawer(self._operators, self._samples, point, self._graph.caches)

    def _run(self, reference: str, kind: str, point: Point, inputs: Inputs) -> SourceRun:
        run = partial(self._references.run, reference, point)
        listed = [inputs[tensor] for tensor in self._operators.inputs]
        return SourceRun(kind, point, spilled(listed), spilled(run(listed)), run)

    def _most_telling(self, reference: str, point: Point, attempts: Iterable[Inputs]) -> SourceRun:
        """The first attempt whose outputs are telling, or else that ran. Raises RunFailed."""
        found, failure = None, RunFailed()
        for number, inputs in enumerate(attempts):
            try:
                run = self._run(reference, ORDINARY, point, inputs)
            except RunFailed as error:
                failure = error
                continue
            is_telling = run.is_telling
            if is_telling or not found:
                found = run
                if point in self._odd_ones:
                    self._attempts_failed = number
            if is_telling:
                break
        if not found:
            raise RunFailed(str(failure).rstrip("."))
        return found

    def _first_run(self, points: Sequence[Point]) -> tuple[str, InputDrawer, SourceRun]:
        """The first reference that can run the model, at the first of the points where it can."""
        for name in self._references.names:
            for point in points:
                drawer = self._drawer(point)
                try:
                    return name, drawer, self._most_telling(name, point, [*drawer.ordinary()])
                except RunFailed as error:
                    failure = f"{at_words(point)}: {error}"
            self._note(f"{name} cannot run the model{failure}")
        advice = "Give valid sample inputs, with --inputs or inputs=."
        raise TuningError(f"The naive build failed{failure}. {advice}")

    def _note(self, why_unverified: str | None) -> None:
        self.why_unverified = self.why_unverified or why_unverified

    def _group(self, drawer: InputDrawer, ordinary: SourceRun) -> list[SourceRun]:
        group = [ordinary]
        if self.varied is None and ordinary.point in self._odd_ones:
            self.varied = ordinary.point
            usual = dict(zip(self._operators.inputs, ordinary.inputs, strict=True))
            for kind, inputs in drawer.unusual(usual):
                with suppress(RunFailed):  # The model may take only some values, as for an index.
                    group.append(self._run(self.reference, kind, ordinary.point, inputs))
        return group

    def _likely_attempts(self, drawer: InputDrawer) -> Iterator[Inputs]:
        """The attempts, but first those from the one that served at the odd point."""
        yield from islice(drawer.ordinary(), self._attempts_failed, None)
        yield from islice(drawer.ordinary(), self._attempts_failed)

    def _add_points(self, points: Sequence[Point]) -> str | None:
        """Run the reference at each point. Returns why it first failed, if it did."""
        failures = []
        for point in progress.each("sizes", points, lambda point: at_words(point).strip()):
            drawer = self._drawer(point)
            try:
                ordinary = self._most_telling(self.reference, point, self._likely_attempts(drawer))
            except RunFailed as error:
                failures.append(f"{self.reference} cannot run the model{at_words(point)}: {error}")
            else:
                self.groups.append(self._group(drawer, ordinary))
        return next(iter(failures), None)

    def inputs_at(self, point: Point) -> Sequence[np.ndarray]:
        """Ordinary inputs at any point, drawn as were those that the source took."""
        for first, *_ in self.groups:
            if first.point == point:
                return first.inputs
        inputs = next(self._likely_attempts(self._drawer(point)))
        return [inputs[tensor] for tensor in self._operators.inputs]
