"""Options: what `torch.compile(..., options=...)` may ask of the backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from searchpolicy.graph.options import BuildOptions
from searchpolicy.graph.passes.pipeline import LAYOUTS
from searchpolicy.graph.programs.whole_check import require_tolerance
from searchpolicy.graph.weight_formats import FORMATS
from searchpolicy.support.errors import UsageError, suggestion

_OF_BUILDS = ("time_budget", "trials", "log", "cache", "seed", "workers", "verbose")
_NAMES = (*_OF_BUILDS, "layout", "tolerance", "weights")
WATCHED, FROZEN, INPUTS = _WEIGHTS = ("watched", "frozen", "inputs")


def _one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} cannot be {value!r:.80}. {suggestion(str(value), choices)}")
    return value


@dataclass(frozen=True)
class Options:
    """docs/torch-compile.md describes each option."""

    build: BuildOptions
    layout: str | None
    tolerance: float | None
    weights: str

    @staticmethod
    def of(given: Mapping[str, object], mode: str | None) -> Options:
        if mode is not None:
            raise UsageError(
                f"searchpolicy has no mode {mode!r:.80}. To tune, give "
                "options={'time_budget': 60} in its place."
            )
        if "threads" in given:
            raise UsageError("There is no option 'threads'. Call torch.set_num_threads instead.")
        if given.get("weights") in FORMATS:
            raise UsageError(
                f"Here weights is one of {', '.join(_WEIGHTS)}. Only import_model rounds them."
            )
        for name in given:
            if name not in _NAMES:
                raise UsageError(
                    f"There is no option {name!r:.80}. {suggestion(str(name), _NAMES)}"
                )
        layout, tolerance = given.get("layout"), given.get("tolerance")
        if not isinstance(tolerance, int | float | None):
            raise UsageError(f"A tolerance is a number from 0 up, not {tolerance!r:.80}.")
        require_tolerance(tolerance)
        return Options(
            BuildOptions.of(None, {name: given[name] for name in _OF_BUILDS if name in given}),
            None if layout is None else _one_of("layout", layout, tuple(LAYOUTS)),
            tolerance,
            _one_of("weights", given.get("weights", WATCHED), _WEIGHTS),
        )
