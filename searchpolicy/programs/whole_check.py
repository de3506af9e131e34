"""Compare a whole program's outputs with those of a naive build."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from measure.arrays import numpy_type
from measure.checking import save_cases
from measure.local import Attachment, KernelRunner
from measure.outcome import Outcome
from measure.workers import scratch_path

from ..cache.entries import Tactic, tactic_hash
from ..definition.expr import Tensor, is_float
from ..errors import TuningError, UsageError
from ..reference import cases
from ..reference.evaluator import Reference
from ..trials.checker import NAIVE_TIMEOUT, relative_error
from .graph import Graph, Layer
from .linking import Linker
from .workshop import Choice, Workshop

# Of an element's size plus the output's typical size. No bound holds across layers.
TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 3e-2, "bfloat16": 0.2}


def require_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not (
        isinstance(tolerance, int | float) and 0 <= tolerance < math.inf
    ):
        raise UsageError(f"A tolerance is a number from 0 up, not {tolerance!r}.")


def _naive(shop: Workshop, layer: Layer) -> Choice:
    tactic = Tactic(tactic_hash(layer.identity, "naive", {}), "naive", "naive", {})
    return Choice(layer, shop.blank_entry(layer), tactic)


def link_naive(linker: Linker) -> Path:
    library = scratch_path(".so")
    linker.link([_naive(linker.shop, layer) for layer in linker.graph.layers], library)
    return library


class WholeCheck:
    """Runs the linker's program with naive kernels, here, on `inputs`, which are in call order.

    `cases` is then the file with which a runner checks any library of the same parameters.
    """

    confirmed_by = ""  # The framework that gives the same outputs.

    def __init__(
        self, linker: Linker, inputs: Sequence[np.ndarray], tolerance: float | None = None
    ) -> None:
        self._graph, self._inputs = (
            linker.graph,
            dict(zip(linker.graph.inputs, inputs, strict=True)),
        )
        self.usual_tolerance = max(TOLERANCES.get(t.dtype, 0) for t in self._graph.producer)
        self._tolerance = self.usual_tolerance if tolerance is None else tolerance
        library, runner = link_naive(linker), KernelRunner(_attachment(linker))
        try:
            outcome = runner.capture(str(library), self._saved({}), NAIVE_TIMEOUT)
        finally:
            library.unlink()
        if outcome.error:
            advice = "Give valid sample inputs, with --inputs or inputs=."
            raise TuningError(f"The naive build failed: {outcome.message}. {advice}")
        self.naive_seconds = outcome.costs[0]
        outputs = _outputs(self._graph, outcome)
        self.outputs = [data.reshape(tensor.shape) for tensor, data in outputs.items()]
        self._wanted = {tensor: self._reference(tensor, data) for tensor, data in outputs.items()}
        self.cases = self._saved(self._wanted)

    def _saved(self, wanted: Mapping[Tensor, Reference]) -> str:
        path, graph = scratch_path(".npz"), self._graph
        weakref.finalize(self, path.unlink, missing_ok=True)
        save_cases(path, cases.parameters(graph), [cases.as_stored(graph, self._inputs, wanted)])
        return str(path)

    def _reference(self, tensor: Tensor, data: np.ndarray) -> Reference:
        if not is_float(tensor.dtype):
            return Reference(data, np.zeros(data.shape))
        data = data.astype(np.float64)
        sizes = np.where(np.isfinite(data), np.abs(data), 0)
        return Reference(data, self._tolerance * (sizes + sizes.mean()) / cases.SAFETY)

    @property
    def is_telling(self) -> bool:
        """Outputs that are mostly NaN or infinite would hide a fault."""
        return all(np.isfinite(wanted.data).mean() > 0.5 for wanted in self._wanted.values())

    def error(self, captured: Outcome) -> float:
        """The largest difference of a run that passed, over the largest size of its output."""
        outputs = _outputs(self._graph, captured)
        return max(relative_error(data, self._wanted[tensor]) for tensor, data in outputs.items())


def _attachment(linker: Linker) -> Attachment:
    return Attachment("cuda" if linker.task.gpu else "cpu", linker.task.threads)


def _outputs(graph: Graph, outcome: Outcome) -> dict[Tensor, np.ndarray]:
    with np.load(outcome.path) as saved:
        found = {
            t: saved[f"0.{graph.arguments.index(t)}"].view(numpy_type(t.dtype))
            for t in graph.outputs
        }
    Path(outcome.path).unlink()
    return found
