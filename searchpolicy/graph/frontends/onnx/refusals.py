"""Refusals: all that keeps a model from being imported, for one message to name."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Collection, Sequence

import numpy as np
from tvm import relax

from searchpolicy.graph.frontends.ops.sizes import Unequal
from searchpolicy.graph.frontends.ops.values import sources
from searchpolicy.ir.definition.dims import Dim, Extent, on_arrays
from searchpolicy.support.errors import DefinitionError, last_line
from searchpolicy.support.formatting import listed

from .node import NotConstant

_MOST_TRIED = 1 << 20


def _when_equal(difference: Dim) -> str:
    """Advice on the values of the sizes for which two extents, which differ by this, agree."""
    size, *others = difference.variables
    if others or size.extent > _MOST_TRIED:
        return ", at least not all over the sizes' ranges"
    values = np.arange(size.start, size.start + size.extent)
    good = values[on_arrays(difference, {size: values}) == 0]
    if len(good) < 2:
        return f", unless {size.name} is {good[0]}" if len(good) else ""
    gaps, name = {*np.diff(good).tolist()}, size.name
    if gaps == {1}:
        return f", unless {name} is from {good[0]} to {good[-1]}"
    if len(gaps) > 1:
        return f", unless {name} is one of {', '.join(map(str, good[:6]))}..."
    step, rest = good[1] - good[0], good[0] % (good[1] - good[0])
    formula = f"{step}*n + {rest}" if rest else f"{step}*n"
    return f", unless {name} is {formula}. Write that in shapes= or --input, and give n a range"


class Refused(DefinitionError):
    """A model cannot be imported. It might be if one of these `differences` of sizes were 0."""

    differences: Sequence[Extent] = ()


class NeedsValues(Refused):
    """A refusal that may not stand once these `inputs` of the model have fixed values."""

    inputs: frozenset[str] = frozenset()


class Refusals:
    """Collects causes, each at the first place that has it.

    One that is not `sure`, as in a branch that may never be taken, is named only beside others.
    """

    def __init__(self, fixable: Collection[str] = ()) -> None:
        """`fixable` are the model's inputs that a user could fix."""
        self._fixable, self._to_fix = fixable, set[str]()
        self._operators: dict[str, str] = {}
        self._others: dict[str, str] = {}
        self._unforeseen: Exception | None = None
        self._differences: list[Extent] = []
        self._is_refused = False

    def add_operator(self, name: str, place: str, sure: bool = True) -> None:
        self._operators.setdefault(name, f"{name!r:.80} {place}")
        self._is_refused |= sure

    def add(self, what: str, place: str, cause: Exception | str, sure: bool = True) -> None:
        """Note why `what`, such as "input" or "operator Reshape", cannot be imported."""
        why = cause if isinstance(cause, str) else last_line(cause)
        why = textwrap.shorten(why.rstrip("."), 400, placeholder="…")
        if not isinstance(cause, DefinitionError | str):
            why, self._unforeseen = f"{type(cause).__name__}: {why}", self._unforeseen or cause
        if isinstance(cause, Unequal) and isinstance(cause.difference, Dim):
            why += _when_equal(cause.difference)
            self._differences.append(cause.difference)
        if isinstance(cause, NotConstant):
            names = {str(x.name) for x in sources([cause.operand]) if isinstance(x, relax.Var)}
            self._to_fix |= names if names.issubset(self._fixable) else set()
        kind = re.sub("'.*'", "", why)  # Like layers differ only in their tensors' names.
        self._others.setdefault(f"{what} {kind}", f"at its {what} {place}: {why}")
        self._is_refused |= sure

    def require_none(self, label: str) -> None:
        if not self._is_refused:
            return
        sentences = []
        if operators := listed([*self._operators.values()], ", "):
            sentences.append(f"{label} has operators that are not supported: {operators}.")
        if others := listed([*self._others.values()], "; nor "):
            sentences.append(f"{'It also' if operators else label} cannot be imported {others}.")
        if names := listed([f"{name!r:.80}" for name in sorted(self._to_fix)], ", "):
            sentences.append(
                f"To build it for one value of {names}, give that with inputs= or --inputs."
            )
        error = (NeedsValues if names else Refused)(" ".join(sentences))
        error.differences = self._differences
        if isinstance(error, NeedsValues):
            error.inputs = frozenset(self._to_fix)
        raise error from self._unforeseen
