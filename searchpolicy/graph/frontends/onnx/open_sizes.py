"""Settle the sizes that a file leaves open. Those that its graph ties to others are found so.

A decoder's mask is `total_sequence_length` long, which only works out if that is the sum of two
other sizes. Such a size first varies by itself, until an operator shows what it must equal.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from searchpolicy.graph.frontends.ops.sizes import any_varies
from searchpolicy.graph.frontends.ops.values import Value
from searchpolicy.graph.frontends.shapes import (
    Declared,
    Shape,
    Shapes,
    fixed_shapes,
    named_sizes,
    open_words,
)
from searchpolicy.graph.frontends.size_text import read_size
from searchpolicy.ir.definition.dims import Call, Dim, Extent, limits, substituted, terms_of
from searchpolicy.ir.definition.expr import Size, Var, is_float
from searchpolicy.ir.definition.sizing import LARGEST_SIZE, SizeRange, Sizing
from searchpolicy.support.errors import UsageError


def _zeros(difference: Extent) -> Iterator[Extent]:
    """Formulas whose being 0 may make this one 0. A slice to a size leaves a `min` behind."""
    yield difference
    for atom in (atom for monomial in terms_of(difference) for atom in monomial):
        if isinstance(atom, Call) and atom.op == "min":
            yield atom.left - atom.right


def _solutions(difference: Extent) -> Iterator[tuple[str, Extent]]:
    """Each size that it can be solved for, with what that size must then be."""
    for zero in _zeros(difference):
        for monomial, factor in terms_of(zero).items():
            if len(monomial) == 1 and isinstance(size := monomial[0], Size):
                rest = Dim.of_atom(size) * factor - zero
                is_whole = all(n % factor == 0 for n in terms_of(rest).values())
                if is_whole and size not in getattr(rest, "variables", ()):
                    yield size.name, rest // factor


def _summands(value: Extent) -> list[str]:
    """The names of the sizes, if it is a plain sum of them."""
    terms = terms_of(value).items()
    names = [m[0].name for m, n in terms if len(m) == 1 and n == 1 and isinstance(m[0], Size)]
    return names if len(names) == len(terms) else []


class OpenSizes:
    """The shapes of a model's inputs, as far as they are settled, and the `sizing` they vary in."""

    def __init__(
        self,
        inputs: Mapping[str, Declared],
        given: Mapping[str, Shape],
        samples: Mapping[str, Shape],
        sizing: Sizing | None,
    ) -> None:
        self._inputs, self._given, self._samples = inputs, given, samples if sizing else {}
        self.sizing, self._found = sizing, dict[str, Extent]()
        self._on_trial = self._unranged(sizing) if sizing else []
        if sizing:
            trials = (SizeRange(word, 1, LARGEST_SIZE) for word in self._on_trial)
            self._resize(replace(sizing, ranges=(*sizing.ranges, *trials)), {})

    def _unranged(self, sizing: Sizing) -> list[str]:
        known = named_sizes(self._inputs, self._given, sizing.dims)
        words = [word for word in open_words(self._inputs) if word not in known]
        # Optimum writes `past_sequence_length + 1` for the past and all the new tokens.
        doubted = [word for word in words if re.fullmatch(r"\w+ \+ 1", word)]
        names = dict.fromkeys((w for w in words if not re.search(r"[-+*/]", w)), 1) | known
        return [w for w in words if w in doubted or w in names or read_size(w, names) is None]

    @property
    def is_settled(self) -> bool:
        return not self._on_trial

    def shapes(self) -> Shapes:
        return fixed_shapes(
            self._inputs, self._given, True, self.sizing, self._samples, self._found
        )

    def _resize(self, sizing: Sizing, values: Mapping[str, Extent]) -> None:
        """Move to another sizing, which lacks the sizes that now have these `values`."""
        by_name = sizing.dims | {name: substituted(n, sizing.dims) for name, n in values.items()}
        found = {**self._found, **values}
        self._found = {word: substituted(size, by_name) for word, size in found.items()}
        self._given = {
            name: tuple(substituted(size, by_name) for size in shape)
            for name, shape in self._given.items()
        }
        self.sizing = sizing

    def _without(self, *names: str) -> Sizing:
        assert self.sizing
        self._on_trial = [word for word in self._on_trial if word not in names]
        kept = tuple(each for each in self.sizing.ranges if each.name not in names)
        return replace(self.sizing, ranges=kept)

    def _as_cap(self, name: str, parts: list[str]) -> Sizing:
        """The sizing in which the range of `name` limits the sum of `parts`, which it equals."""
        assert self.sizing
        top, others = self.sizing[name].high, self._without(name)
        ranges = {each.name: each for each in others.ranges}
        if (room := top - sum(ranges[part].low for part in parts)) < 0:
            raise UsageError(f"{name} is {' + '.join(parts)}, which is always over {top}.")
        for part in parts:
            ranges[part] = replace(
                ranges[part], high=min(ranges[part].high, ranges[part].low + room)
            )
        caps = [(frozenset(parts), top)] if parts[1:] else []
        return replace(others, ranges=tuple(ranges.values()), caps=(*others.caps, *caps))

    def solve(self, differences: Iterable[Extent], only: Iterable[Var] = ()) -> bool:
        """Tie one size to others, so that one of these becomes 0. Returns whether that could be."""
        solutions = [solution for each in differences for solution in _solutions(each)]
        if names := {size.name for size in only}:
            solutions = [solution for solution in solutions if solution[0] in names]
        for name, value in solutions:
            if name in self._on_trial and limits(value)[0] >= 0:
                self._resize(self._without(name), {name: value})
                return True
        capped = {name for names, _ in (self.sizing.caps if self.sizing else ()) for name in names}
        for name, value in reversed(solutions):
            parts = _summands(value)
            if parts and name not in capped and {name, *parts}.isdisjoint(self._on_trial):
                self._resize(self._as_cap(name, parts), {name: value})
                return True
        return False

    def mask_length(self, dtypes: Mapping[str, str], results: Sequence[Value] = ()) -> Dim | None:
        """The size that ends one input of integers, and that no other input or result has."""
        shapes = self.shapes()
        every = [*shapes.values(), *(x.shape for x in results)]
        dims = (size for shape in every for size in shape if isinstance(size, Dim))
        uses = Counter(size for dim in dims for size in dim.variables)
        masks = (shapes[name] for name, dtype in dtypes.items() if not is_float(dtype))
        ends = (shape[-1] for shape in masks if shape[1:])
        lone = [n for n in ends if isinstance(n, Dim) and sum(uses[v] for v in n.variables) == 1]
        return lone[0] if len(lone) == 1 else None

    def tie_mask(self, dtypes: Mapping[str, str], results: Sequence[Value]) -> bool:
        """Tie a size that only a decoder's mask has to the length of the caches that it returns.

        A graph that gathers from its mask takes any that is long enough, and so forces nothing.
        """
        if not (length := self.mask_length(dtypes, results)):
            return False
        shapes, totals = self.shapes(), set[Extent]()
        pasts = {(dtype, tuple(shapes[name])) for name, dtype in dtypes.items() if is_float(dtype)}
        for (dtype, old), new in itertools.product(pasts, results):
            if (dtype, len(old)) == (new.dtype, new.rank):
                changed = [(a, b) for a, b in zip(old, new.shape, strict=True) if a != b]
                is_grown = len(changed) == 1 and limits(changed[0][1] - changed[0][0])[0] > 0
                totals |= {changed[0][1]} if is_grown and any_varies(changed[0][1]) else set()
        return len(totals) == 1 and self.solve([length - totals.pop()], length.variables)

    def end_trials(self) -> None:
        """Leave the sizes that nothing has tied to their formulas, or to the samples."""
        tried = {*self._on_trial}
        # A size that is tied to one of them is named as it was.
        self._found = {
            word: size
            for word, size in self._found.items()
            if not isinstance(size, Dim) or tried.isdisjoint(var.name for var in size.variables)
        }
        self._resize(self._without(*tried), {})
