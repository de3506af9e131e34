"""Our own verdict: each kernel's usual check, and then the whole against the naive build."""

from __future__ import annotations

import weakref
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from measure.arrays import numpy_type
from measure.checking import save_cases
from measure.local import Attachment, KernelRunner
from measure.outcome import Outcome
from measure.workers import scratch_path

from ..cache.entries import Tactic, tactic_hash
from ..definition.expr import Tensor, is_float
from ..errors import TuningError, UsageError, suggestion
from ..files import PathLike
from ..programs.contest import checked
from ..programs.linking import Linker
from ..programs.workshop import Choice
from ..reference import cases
from ..reference.evaluator import Reference
from ..tasks.task_inputs import to_numpy
from ..trials.checker import NAIVE_TIMEOUT, checker_for
from ..trials.runner import LocalRunner
from .verdicts import Verdict

# Of an element's size plus the output's typical size. No bound holds across layers.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 3e-2, "bfloat16": 0.2}


class OwnCheck:
    """The whole is run only on a local device. Elsewhere the kernels' checks decide."""

    def __init__(
        self,
        linker: Linker,
        inputs: Any = None,
        tolerance: float | None = None,
        timeout: float = 60,
    ) -> None:
        self._linker, self._shop, self._graph = linker, linker.shop, linker.graph
        self._given = _given_inputs(inputs, self._graph.inputs)
        self._tolerance, self._timeout = tolerance, timeout
        self._errors: dict[str, str] = {}
        self._runner = KernelRunner(
            Attachment("cuda" if linker.task.gpu else "cpu", linker.task.threads)
        )

    def __call__(self, choices: Sequence[Choice], library: Path) -> Verdict:
        for choice in choices:
            tactic = replace(choice.tactic, error="")
            if tactic.hash not in self._errors and self._shop.backends[tactic.backend].can_be_wrong:
                self._errors[tactic.hash] = checked(self._shop, choice.layer, tactic).error
            if error := self._errors.get(tactic.hash):
                return Verdict(False, f"{choice.layer.name}: {error}")
        if not isinstance(self._shop.runner, LocalRunner):
            return Verdict(True, "each kernel passed its check")
        outcome = self._run(library, self._cases, self._timeout)
        if outcome.error:
            return Verdict(False, f"against the naive build: {outcome.message}")
        Path(outcome.path).unlink()
        return Verdict(True, "it agrees with the naive build")

    def _run(self, library: Path, cases_path: str, timeout: float) -> Outcome:
        return self._runner.capture(str(library), cases_path, timeout)

    def _input(self, tensor: Tensor) -> Any:
        """The test data of the first layer that reads it, which keeps indices in range."""
        for layer in (layer for layer in self._graph.layers if tensor in layer.arguments):
            own = self._shop.extract(layer)
            data = checker_for(own.task).cases[-1].inputs
            drawn = data[own.definition.arguments[layer.arguments.index(tensor)]]
            # Identical layers have the same data, which would hide swapped arguments.
            shift = self._graph.arguments.index(tensor) * is_float(tensor.dtype)
            return np.roll(drawn, shift)
        return np.zeros(tensor.shape, numpy_type(tensor.dtype))

    @cached_property
    def _cases(self) -> str:
        graph, path, library = self._graph, scratch_path(".npz"), scratch_path(".so")
        weakref.finalize(self, path.unlink, missing_ok=True)
        inputs = {t: self._given[t] if t in self._given else self._input(t) for t in graph.inputs}
        save_cases(path, cases.parameters(graph), [cases.as_stored(graph, inputs, {})])
        self._linker.link([*map(self._naive, graph.layers)], library)
        outcome = self._run(library, str(path), NAIVE_TIMEOUT)
        library.unlink()
        if outcome.error:
            raise TuningError(f"The naive build failed: {outcome.message}. Give valid inputs.")
        with np.load(outcome.path) as saved:
            wanted = {
                t: self._reference(t, saved[f"0.{graph.arguments.index(t)}"]) for t in graph.outputs
            }
        Path(outcome.path).unlink()
        expected = scratch_path(".npz")  # A worker remembers cases by their path.
        weakref.finalize(self, expected.unlink, missing_ok=True)
        save_cases(expected, cases.parameters(graph), [cases.as_stored(graph, inputs, wanted)])
        self._timeout = max(self._timeout, 10 * outcome.costs[0])
        return str(expected)

    def _naive(self, layer: Any) -> Choice:
        tactic = Tactic(tactic_hash(layer.identity, "naive", {}), "naive", "naive", {})
        return Choice(layer, self._shop.blank_entry(layer), tactic)

    def _reference(self, tensor: Tensor, stored: np.ndarray) -> Reference:
        data = stored.view(numpy_type(tensor.dtype))
        if not is_float(tensor.dtype):
            return Reference(data, np.zeros(data.shape))
        coarsest = max(_TOLERANCES.get(t.dtype, 0) for t in self._graph.producer)
        tolerance = coarsest if self._tolerance is None else self._tolerance
        data = data.astype(np.float64)
        sizes = np.where(np.isfinite(data), np.abs(data), 0)
        return Reference(data, tolerance * (sizes + sizes.mean()) / cases.SAFETY)


def _given_inputs(inputs: Any, tensors: Sequence[Tensor]) -> dict[Tensor, np.ndarray]:
    """From a dict of arrays by name, or the path of an .npz file that holds one."""
    arrays = {} if inputs is None else inputs if isinstance(inputs, Mapping) else _load(inputs)
    by_name, given = {tensor.name: tensor for tensor in tensors}, {}
    for name, array in arrays.items():
        if name not in by_name:
            raise UsageError(f"The program has no input {name!r}. {suggestion(str(name), by_name)}")
        tensor, array = by_name[name], to_numpy(array)
        dtype = numpy_type(tensor.dtype)
        if array.shape != tensor.shape or not np.can_cast(array.dtype, dtype, "same_kind"):
            raise UsageError(
                f"The input {name} is {tensor.dtype}{list(tensor.shape)}, but its data is "
                f"{array.dtype}{list(array.shape)}."
            )
        given[tensor] = array.astype(dtype)
    return given


def _load(path: PathLike) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
            return dict(file)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        why = getattr(error, "strerror", None) or "it is not an .npz file of arrays"
        raise UsageError(f"Cannot read the inputs {path}: {why}.") from None
