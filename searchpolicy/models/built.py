"""BuiltModel: a model's library, with the check and the time of the whole."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm

from measure.local import Attachment, KernelRunner

from ..cache.timing_cache import TimingCache
from ..errors import TuningError
from ..programs.built import BuiltProgram
from ..programs.graph import Graph
from ..programs.linking import Linker
from ..programs.options import BuildOptions
from ..programs.samples import random_inputs
from ..programs.whole_check import WholeCheck, link_naive
from ..programs.workshop import Choice, Workshop
from ..trials.checker import NAIVE_TIMEOUT
from .importing import legalised
from .operators import graph_of_operators
from .origin import Arrays, Origin, confirm_import

_TIMING_SECONDS = 0.5


def _linker_here(graph: Graph, options: BuildOptions) -> Linker:
    plain = BuildOptions(runner=None, workers=options.workers, verbose=0)
    return Linker(Workshop(plain, graph), graph, profiles=False)


def untuned_reference(
    operators: Graph,
    options: BuildOptions,
    samples: dict[Any, Any],
    tolerance: float | None,
    origin: Origin | None,
) -> WholeCheck:
    """From the model as it was imported: nothing is folded, fused, packed or scheduled."""
    linker = _linker_here(operators, options)
    for lowest in (-1, 0.1):  # The second keeps roots and logarithms real.
        drawn = random_inputs(operators.inputs, lowest) | samples
        inputs = [drawn[tensor] for tensor in operators.inputs]
        whole = WholeCheck(linker, inputs, tolerance)
        if whole.is_telling or len(samples) == len(inputs):
            break
    if not whole.is_telling:
        message = "The model's outputs are mostly not finite, so its check tells little."
        warnings.warn(f"{message} Give real sample inputs.", stacklevel=2)

    def run_naively(module: tvm.IRModule) -> Arrays:
        graph = graph_of_operators(legalised(module), [])
        return WholeCheck(_linker_here(graph, options), inputs).outputs

    allowed = max(tolerance or 0, whole.usual_tolerance)
    if origin and confirm_import(origin, inputs, whole.outputs, allowed, run_naively):
        whole.confirmed_by = origin.framework
    return whole


class BuiltModel(BuiltProgram):
    """`check` names the check that the whole passed, and `error` is its largest relative error.

    `seconds` is the measured time of one call, or None if there was no device to run it on.
    """

    check, layout = "", ""
    error: float | None = None
    seconds: float | None = None

    def __init__(
        self, linker: Linker, choices: Sequence[Choice], cache: TimingCache, layout: str
    ) -> None:
        super().__init__(linker, choices, cache)
        self.layout = layout

    @property
    def untuned(self) -> list[str]:
        """The layers that have a default schedule which was never timed."""
        return [name for name, choice in self._choices.items() if choice.is_untuned]

    def facts(self) -> dict[str, Any]:
        """About the whole, under the keys of `tune --json`."""
        times = [layer["seconds"] for layer in self.layers]
        return {
            "best_s": self.seconds,
            "layers_s": None if None in times else sum(times),
            "verified": bool(self.check),
            "check": self.check or None,
            "max_error": self.error,
            "layout": self.layout,
            "untuned": self.untuned,
        }

    def verify(self, whole: WholeCheck) -> None:
        """Raises TuningError unless the outputs agree with the reference's."""
        if runner := self._shop.runner:
            with runner.holding(self._task) as device:
                self._compare(whole, device, self._library, "whole model against its naive build")
                paths = [str(self._library)]
                samples = device.race(paths, whole.cases, NAIVE_TIMEOUT, _TIMING_SECONDS)
            self.seconds = statistics.median(samples[0]) if samples else None
            return
        # Each kernel had its own check. What is left to show is that the layers make the model.

        library = link_naive(_linker_here(self._linker.graph, self._shop.options))
        try:
            check = "each kernel, and the graph of layers on this CPU; the library has not run"
            self._compare(whole, KernelRunner(Attachment()), library, check)
        finally:
            library.unlink()

    def _compare(self, whole: WholeCheck, device: KernelRunner, library: Path, check: str) -> None:
        outcome = device.capture(str(library), whole.cases, NAIVE_TIMEOUT)
        if outcome.error:
            raise TuningError(
                f"The model disagrees with its untuned build: {outcome.message}. If that may be "
                "rounding, give real sample inputs or a larger tolerance. Otherwise, "
                "`searchpolicy debug` finds the kernel."
            )
        also = f"; the import against {whole.confirmed_by}" if whole.confirmed_by else ""
        self.check, self.error = check + also, whole.error(outcome)
