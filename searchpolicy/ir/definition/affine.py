"""Indices as sums of terms, and the intervals that they cover."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import gcd

from .expr import (
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Var,
    free_vars,
    index_op,
    is_sized,
    loads,
    rewrite_loads,
)

WIDE_INTEGERS = ("int32", "int64")
_WRAPPING_REACH = 2**31


def is_index(expr: Expr) -> bool:
    """Whether it is integer arithmetic on variables and constants, and reads no data."""
    return expr.dtype in WIDE_INTEGERS and not loads(expr)


@dataclass(frozen=True)
class Affine:
    """`const + sum(factor * atom)`. An atom is a variable or anything that is not linear."""

    terms: tuple[tuple[Expr, int], ...] = ()
    const: int = 0

    @staticmethod
    def of(expr: Expr) -> Affine:
        """Simplify an expression: `(i*4 + j) // 4` is `i`, if `j` stays below 4."""
        if isinstance(expr, Const):
            return Affine((), int(expr.value))
        if isinstance(expr, Apply) and expr.dtype in WIDE_INTEGERS:
            simplified = _simplify(expr)
            if simplified is not None:
                return simplified
        return Affine(((expr, 1),))

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.const + other)
        merged = dict(self.terms)
        for atom, factor in other.terms:
            merged[atom] = merged.get(atom, 0) + factor
        return Affine(tuple(term for term in merged.items() if term[1]), self.const + other.const)

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def __mul__(self, scale: int) -> Affine:
        terms = tuple((atom, factor * scale) for atom, factor in self.terms if scale)
        return Affine(terms, self.const * scale)

    def factor(self, var: Var) -> int:
        return dict(self.terms).get(var, 0)

    def variables(self) -> set[Var]:
        return free_vars(*(atom for atom, _ in self.terms))

    def is_linear_in(self, var: Var) -> bool:
        return all(atom is var or var not in free_vars(atom) for atom, _ in self.terms)

    def at(self, var: Var, value: int) -> Affine:
        """The sum with `var`, in which it is linear, set to `value`."""
        others = tuple(term for term in self.terms if term[0] is not var)
        return Affine(others, self.const + self.factor(var) * value)

    def expr(self) -> Expr:
        total: Expr = ZERO
        for atom, factor in sorted(self.terms, key=lambda term: -term[1]):
            total = index_op("add", total, index_op("mul", atom, Const(factor)))
        return index_op("add", total, Const(self.const))

    def limits(self) -> tuple[int, int] | None:
        """The lowest and highest value, or None when data decide them."""
        whole = span(self, self.variables())
        return (whole.base.const, whole.base.const + whole.extent - 1) if whole else None

    def never_negative(self) -> bool:
        limits = self.limits()
        return limits is not None and limits[0] >= 0

    def divide(self, divisor: int) -> tuple[Affine, Affine]:
        """The floor quotient and the remainder."""
        whole = tuple((atom, f // divisor) for atom, f in self.terms if f % divisor == 0)
        quotient = Affine(whole, self.const // divisor)
        rest = Affine(tuple(t for t in self.terms if t[1] % divisor), self.const % divisor)
        limits = rest.limits()
        if limits and limits[0] // divisor == limits[1] // divisor:
            carry = limits[0] // divisor
            return quotient + carry, rest - carry * divisor
        operands = (rest.expr(), Const(divisor))
        high, low = Apply("floordiv", operands), Apply("floormod", operands)
        return quotient + Affine(((high, 1),)), Affine(((low, 1),))


def with_plain_indices(expr: Expr) -> Expr:
    """`expr` with its indices simplified, so that equal reads are equal whatever their casts."""

    def plain(read: Load) -> Load:
        indices = (Affine.of(index).expr() if is_index(index) else index for index in read.indices)
        return Load(read.tensor, tuple(indices))

    return rewrite_loads(expr, plain)


def element_step(load: Load, var: Var) -> int | None:
    """How many elements `load` moves in memory with each step of `var`, if that is constant."""
    indices = [Affine.of(index) for index in load.indices]
    if not all(index.is_linear_in(var) for index in indices):
        return None
    first = next((dim for dim, index in enumerate(indices) if index.factor(var)), len(indices))
    if is_sized(*load.tensor.bounds[first + 1 :]):
        return None
    return sum(i.factor(var) * n for i, n in zip(indices, load.tensor.strides, strict=True))


def longest_run(reads: Iterable[Load], var: Var) -> int | None:
    """How far `var` can run: the size of the smallest dimension that it indexes."""
    pairs = (pair for read in reads for pair in zip(read.indices, read.tensor.shape, strict=True))
    return min((size for index, size in pairs if Affine.of(index).factor(var)), default=None)


def _may_wrap(value: Affine, dtype: str) -> bool:
    """Whether `value` is scaled so that it may overflow its type, as a hash is."""
    scaled = [(atom, abs(factor)) for atom, factor in value.terms if abs(factor) > 1]
    if any(not isinstance(atom, Var) and loads(atom) for atom, _ in scaled):
        return True
    reach = max((factor * getattr(atom, "extent", 1) for atom, factor in scaled), default=0)
    return dtype == "int32" and reach > _WRAPPING_REACH


def _simplify(expr: Apply) -> Affine | None:
    if expr.op == "cast":
        return Affine.of(expr.args[0]) if expr.args[0].dtype in WIDE_INTEGERS else None
    if expr.op not in ("add", "sub", "mul", "floordiv", "floormod", "div", "mod"):
        return None
    a, b = map(Affine.of, expr.args)
    if expr.op in ("add", "sub"):
        return a + b if expr.op == "add" else a - b
    if expr.op == "mul":
        return a * b.const if not b.terms else b * a.const if not a.terms else None
    if b.terms or b.const <= 0 or (expr.op in ("div", "mod") and not a.never_negative()):
        return None
    if _may_wrap(a, expr.dtype):
        return None
    quotient, remainder = a.divide(b.const)
    return remainder if expr.op.endswith("mod") else quotient


@dataclass(frozen=True)
class Span:
    """The integers from `base`, which depends only on fixed variables, to `base + extent - 1`."""

    base: Affine
    extent: int

    @property
    def last(self) -> Affine:
        return self.base + (self.extent - 1)


def span(index: Affine, running: Collection[Var]) -> Span | None:
    """The span that `index` covers while the `running` variables run, or None if that is unknown.

    `i*8 + j`, with `j` running over 8, covers the 8 integers from `i*8`.
    """
    base, extent = Affine((), index.const), 1
    for atom, factor in index.terms:
        part = _atom_span(atom, running)
        if part is None:
            return None
        base += (part.base if factor > 0 else part.last) * factor
        extent += abs(factor) * (part.extent - 1)
    return Span(base, extent)


def _atom_span(atom: Expr, running: Collection[Var]) -> Span | None:
    if isinstance(atom, Var):
        if atom not in running:
            return Span(Affine(((atom, 1),)), 1)
        return None if atom.varies else Span(Affine(), atom.extent)
    if not isinstance(atom, Apply):
        return None
    used = free_vars(atom)
    if used and not any(var in running for var in used) and not loads(atom):
        return Span(Affine(((atom, 1),)), 1)
    if atom.op in ("floordiv", "floormod") and isinstance(atom.args[1], Const):
        return _division_span(atom, int(atom.args[1].value), running)
    if atom.op in ("min", "max"):
        a, b = (Affine.of(arg).limits() for arg in atom.args)
        if a and b:
            pick = min if atom.op == "min" else max
            return _between(pick(a[0], b[0]), pick(a[1], b[1]))
    return None


def _division_span(atom: Apply, divisor: int, running: Collection[Var]) -> Span | None:
    if divisor <= 0:
        return None
    inner = span(Affine.of(atom.args[0]), running)
    if inner is None:
        return _between(0, divisor - 1) if atom.op == "floormod" else None
    step = gcd(divisor, *(factor for _, factor in inner.base.terms))
    reach = divisor - step + inner.base.const % step + inner.extent - 1
    quotient, remainder = inner.base.divide(divisor)
    if atom.op == "floordiv":
        return Span(quotient, reach // divisor + 1)
    return Span(remainder, inner.extent) if reach < divisor else _between(0, divisor - 1)


def _between(low: int, high: int) -> Span:
    return Span(Affine((), low), high - low + 1)


def cover(spans: Iterable[Span | None], size: int) -> Span:
    """One span that holds all of `spans`, as far as they lie in a dimension of `size`."""
    whole = _between(0, size - 1)
    parts = list(spans)
    known = [part for part in parts if part is not None]
    if not known or len(known) < len(parts):
        return whole
    first = known[0].base
    if any((part.base - first).terms for part in known):
        return whole
    low = min(part.base.const for part in known)
    high = max(part.last.const for part in known)
    if not first.terms:
        low = min(max(low, 0), size - 1)
        return _between(low, max(min(high, size - 1), low))
    return whole if high - low + 1 >= size else Span(Affine(first.terms, low), high - low + 1)


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Apply) and condition.op == "and":
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [condition]


def slack_of(condition: Expr) -> Affine | None:
    """The sum that is not negative exactly when a comparison of indices holds."""
    if not isinstance(condition, Apply) or condition.op not in ("lt", "le", "gt", "ge"):
        return None
    if condition.args[0].dtype not in WIDE_INTEGERS or loads(condition):
        return None
    low, high = map(Affine.of, condition.args[:: 1 if condition.op[0] == "l" else -1])
    return high - low - int(condition.op[1] == "t")
