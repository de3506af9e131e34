"""A model's own framework, as the judge of its import: Relax converts some operators wrongly."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np
import tvm

from ..errors import DefinitionError, last_line
from ..programs.whole_check import TOLERANCES

Arrays = Sequence[np.ndarray]


class Origin(Protocol):
    framework: str

    def to_relax(self) -> tvm.IRModule: ...

    def run(self, inputs: Arrays) -> Arrays: ...

    def exposed(self) -> tuple[Origin, list[str]]:
        """The same model with each operator's result as an output, and those operators' names."""


def _difference(got: np.ndarray, wanted: np.ndarray, tolerance: float) -> str:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
    if got.dtype.name in TOLERANCES:
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        sizes = np.where(np.isfinite(wanted), np.abs(wanted), 0)
        is_near = np.isclose(got, wanted, tolerance, tolerance * sizes.mean())
        wrong = ~(is_near | np.isnan(wanted))  # Frameworks differ in what keeps a NaN.
    else:
        wrong = got != wanted
    if not wrong.any():
        return ""
    first = wrong.argmax()
    return f"{got.flat[first]:.6g} for {wanted.flat[first]:.6g}"


def _first_difference(got: Arrays, wanted: Arrays, tolerance: float) -> tuple[int, str] | None:
    if len(got) != len(wanted):
        return -1, f"{len(got)} outputs for {len(wanted)}"
    found = (_difference(*pair, tolerance) for pair in zip(got, wanted, strict=True))
    return next(((n, words) for n, words in enumerate(found) if words), None)


def confirm_import(
    origin: Origin,
    inputs: Arrays,
    outputs: Arrays,
    tolerance: float,
    run_naively: Callable[[tvm.IRModule], Arrays],
) -> bool:
    """Whether the framework could run the model. It is a DefinitionError if `outputs` differ."""
    try:
        wanted = origin.run(inputs)
    except Exception as error:
        message = f"{origin.framework} cannot run the model, so its import is not checked"
        warnings.warn(f"{message}: {last_line(error):.300}", stacklevel=2)
        return False
    if not (found := _first_difference(outputs, wanted, tolerance)):
        return True
    culprit = "the model"
    # Not every result in between can be an output.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        every, names = origin.exposed()
        first = _first_difference(run_naively(every.to_relax()), every.run(inputs), tolerance)
        if first and first[0] >= 0:
            culprit, found = f"the operator {names[first[0]]}", first
    raise DefinitionError(
        f"As Relax imports it, {culprit} disagrees with {origin.framework}: it gives {found[1]}. "
        "Express it another way. If that may be rounding, give real sample inputs or a larger "
        "tolerance."
    )
