"""Rewrite a layer in sizes of its own, each of which is a dimension of one of its arguments.

Its kernel then reads them from its arguments' shapes, and like layers share it.

    Y[i, j] += X[i, k] * W[j, k], i < B*T   ->   i < n0                  with n0 = B*T
    Y[t, s] = s <= t + P, t < T, s < P + T  ->   s <= t + n1 - n0        with n0 = T, n1 = P + T
"""

from __future__ import annotations

from dataclasses import replace
from math import gcd, prod

from searchpolicy.ir.definition.dims import (
    ON_EXTENTS,
    Atom,
    Call,
    Dim,
    Extent,
    dim_of,
    dims_of,
    limits,
    tensor_of,
    terms_of,
)
from searchpolicy.ir.definition.expr import Size
from searchpolicy.ir.definition.graph import Definition
from searchpolicy.ir.definition.sizing import resized
from searchpolicy.support.errors import DefinitionError


def _complexity(dim: Dim) -> tuple[int, int]:
    """Simple formulas come first, so that others can be written in terms of them."""
    calls = sum(atom.name.count("//") for monomial in dim.terms for atom in monomial)
    return calls, sum(map(len, dim.terms))


class _Renaming:
    """Rewrites formulas of a model's sizes in new ones. `sizes` has what each stands for."""

    def __init__(self) -> None:
        self.sizes: dict[Size, Extent] = {}
        self._atoms: dict[Atom, Extent] = {}
        self._whole: dict[Extent, Extent] = {}  # Formulas with no constant term.

    def _new(self, meaning: Extent) -> Extent:
        low, high = limits(meaning)
        shift = max(1 - low, 0)  # A dimension is at least 1.
        size = Size(f"n{len(self.sizes)}", high - low + 1, start=low + shift)
        self.sizes[size] = meaning + shift
        return Dim.of_atom(size) - shift

    def _is_known(self, atom: Atom) -> bool:
        parts = (atom.left, atom.right) if isinstance(atom, Call) else None
        return atom in self._atoms or (parts is not None and all(map(self._is_written, parts)))

    def _is_written(self, formula: Extent) -> bool:
        atoms = (atom for monomial in terms_of(formula) for atom in monomial)
        return _varying_part(formula) in self._whole or all(map(self._is_known, atoms))

    def _atom(self, atom: Atom) -> Extent:
        if atom not in self._atoms:
            if isinstance(atom, Call) and self._is_known(atom):
                return ON_EXTENTS[atom.op](self(atom.left), self(atom.right))
            self._atoms[atom] = self._new(Dim.of_atom(atom))
        return self._atoms[atom]

    def __call__(self, formula: Extent) -> Extent:
        if (part := _varying_part(formula)) in self._whole:
            return self._whole[part] + (formula - part)
        return sum(f * prod(map(self._atom, m)) for m, f in terms_of(formula).items())

    def add_bound(self, bound: Dim) -> None:
        """Give a bound a size of its own, unless it follows from just one that there is."""
        if self._is_written(bound):
            found = self(bound)
            is_simple = isinstance(found, Dim) and max(map(len, found.terms)) == 1
            if not isinstance(found, Dim) or (is_simple and len(found.variables) == 1):
                return
        part = _varying_part(bound)
        scale = gcd(*terms_of(part).values())
        meaning = part // scale if scale > 1 else bound
        size, terms = self._new(meaning), terms_of(meaning)
        self._whole[_varying_part(meaning)] = size - terms.get((), 0)
        self._whole[part] = (size - terms.get((), 0)) * scale
        lone = [m[0] for m, f in terms.items() if len(m) == 1 and abs(f) == 1]
        for atom in (atom for atom in lone if not self._is_known(atom)):
            rest = meaning - terms[atom,] * Dim.of_atom(atom)
            if self._is_written(rest):
                self._atoms[atom] = (size - self(rest)) * terms[atom,]


def _varying_part(formula: Extent) -> Extent:
    return formula - terms_of(formula).get((), 0)


def in_local_sizes(name: str, definition: Definition) -> tuple[Definition, dict[Size, Extent]]:
    """The layer's definition in its own sizes, and each of those in terms of the model's.

    It gains a last argument for each size that is no dimension of another.
    """
    renaming = _Renaming()
    bounds = [extent for tensor in definition.arguments for extent in dims_of(tensor)]
    bounds += [dim_of(axis) for op in definition.ops for axis in op.all_axes]
    for bound in sorted((b for b in bounds if isinstance(b, Dim)), key=_complexity):
        if bound.limits[0] < 1:
            raise DefinitionError(
                f"The layer {name} has a dimension of {bound}, which may be {bound.limits[0]}. "
                "Only a decoder's past keys and values may be empty: raise the least size."
            )
        renaming.add_bound(bound)
    local = resized(definition, renaming)
    told = {extent for tensor in local.arguments for extent in dims_of(tensor)}
    untold = [size for size in renaming.sizes if Dim.of_atom(size) not in told]
    carriers = (tensor_of(size.name, [Dim.of_atom(size)], "uint8") for size in untold)
    return replace(local, arguments=(*local.arguments, *carriers)), renaming.sizes
