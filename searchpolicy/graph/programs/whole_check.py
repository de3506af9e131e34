"""Compare a whole program's outputs with those of a naive build."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from measure.arrays import numpy_type
from measure.checking import save_cases
from measure.local import KernelRunner
from measure.messages import Attachment
from measure.workers import scratch_path_for
from searchpolicy.graph.graph import Graph, Layer
from searchpolicy.graph.tactics.compiler import Choice, TacticCompiler
from searchpolicy.ir.definition.expr import Tensor, is_float
from searchpolicy.ir.reference import cases
from searchpolicy.ir.reference.evaluator import Reference
from searchpolicy.records.cache.entries import Tactic, tactic_hash
from searchpolicy.support.errors import TuningError, UsageError
from searchpolicy.trials.checker import NAIVE_TIMEOUT

from .linking import Linker

# Of an element's size plus the output's typical size. No bound holds across layers.
TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 3e-2, "bfloat16": 0.2}


def require_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not (
        isinstance(tolerance, int | float) and 0 <= tolerance < math.inf
    ):
        raise UsageError(f"A tolerance is a number from 0 up, not {tolerance!r}.")


def naive_choice(compiler: TacticCompiler, layer: Layer) -> Choice:
    tactic = Tactic(tactic_hash(layer.identity, "naive", {}), "naive", "naive", {})
    return Choice(layer, compiler.blank_entry(layer), tactic)


def usual_tolerance(graph: Graph) -> float:
    """The tolerance of the least precise type that any layer computes."""
    return max(TOLERANCES.get(tensor.dtype, 0) for tensor in graph.producer)


class RunFailed(Exception):
    """A program does not run on these inputs."""


class SavedInputs:
    """Sets of a graph's inputs, each in call order, in a file for a runner: `path`.

    Unless some are `wanted`, all that is expected of the outputs is that they are written.
    """

    seconds = 0.0  # Of a call in the latest run.

    def __init__(
        self,
        graph: Graph,
        sets: Sequence[Sequence[np.ndarray]],
        wanted: Mapping[Tensor, Reference] | None = None,
    ) -> None:
        self._graph, self._count, path = graph, len(sets), scratch_path_for(self, ".npz")
        anything = Reference(np.zeros(1), np.full(1, np.inf), np.zeros(1, np.int64))
        expected = wanted or dict.fromkeys(graph.outputs, anything)
        inputs = (dict(zip(graph.inputs, arrays, strict=True)) for arrays in sets)
        stored = [cases.as_stored(graph, arrays, expected) for arrays in inputs]
        save_cases(path, cases.parameters(graph), stored)
        self.path = str(path)

    def outputs_of(self, runner: KernelRunner, library: Path) -> list[list[np.ndarray]]:
        """Run the library on each set, and return its outputs. Raises RunFailed."""
        outcome = runner.capture(str(library), self.path, NAIVE_TIMEOUT)
        if outcome.error:
            raise RunFailed(outcome.message)
        self.seconds = outcome.costs[0]
        places = {tensor: self._graph.arguments.index(tensor) for tensor in self._graph.outputs}
        with np.load(outcome.path) as saved:
            found = [
                [
                    saved[f"{n}.{at}"].view(numpy_type(t.dtype)).reshape(t.shape)
                    for t, at in places.items()
                ]
                for n in range(self._count)
            ]
        Path(outcome.path).unlink()
        return found


class NaiveProgram:
    """A linker's program with naive kernels, which runs here."""

    def __init__(self, linker: Linker) -> None:
        self._graph, self.library = linker.graph, scratch_path_for(self, ".so")
        self._linker = linker  # It keeps the library's weights.
        linker.link(
            [naive_choice(linker.compiler, layer) for layer in linker.graph.layers], self.library
        )
        device = "cuda" if linker.task.gpu else "cpu"
        self.runner = KernelRunner(Attachment(device, linker.task.threads))

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return SavedInputs(self._graph, [inputs]).outputs_of(self.runner, self.library)[0]


class WholeCheck:
    """The naive program's outputs on `inputs`, with a tolerance for each element.

    `cases` is the file with which a runner checks any library of the linker's program.
    """

    def __init__(
        self, linker: Linker, inputs: Sequence[np.ndarray], tolerance: float | None = None
    ) -> None:
        graph = linker.graph
        self._tolerance = usual_tolerance(graph) if tolerance is None else tolerance
        naive, saved = NaiveProgram(linker), SavedInputs(graph, [inputs])
        try:
            (outputs,) = saved.outputs_of(naive.runner, naive.library)
        except RunFailed as error:
            advice = "Give valid sample inputs, with --inputs or inputs=."
            raise TuningError(f"The naive build failed: {error}. {advice}") from None
        wanted = dict(zip(graph.outputs, map(self._reference, outputs), strict=True))
        self._saved = SavedInputs(graph, [inputs], wanted)
        self.cases, self.naive_seconds = self._saved.path, saved.seconds

    def _reference(self, output: np.ndarray) -> Reference:
        data = output.reshape(-1)
        if not is_float(data.dtype.name):
            return Reference(data, np.zeros(data.shape))
        data = data.astype(np.float64)
        sizes = np.where(np.isfinite(data), np.abs(data), 0)
        return Reference(data, self._tolerance * (sizes + sizes.mean()) / cases.SAFETY)
