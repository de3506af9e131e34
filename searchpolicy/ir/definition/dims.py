"""Dim: a whole number that follows from the sizes that vary at run time, such as `B*T`.

Arithmetic on one gives a Dim, or a plain int if the sizes cancel. It is no int, so code that
needs a fixed number fails, and never takes the wrong one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from math import gcd, prod
from typing import NoReturn, TypeAlias, TypeVar

import numpy as np

from searchpolicy.support.errors import DefinitionError

from .affine import Affine
from .expr import Apply, Const, Expr, Size, Tensor, Var, index_op, is_sized

Number = TypeVar("Number")
_MOST_ENUMERATED = 1 << 16  # Up to this many combinations of sizes, limits are found by trying all.
_ON_ARRAYS = {"floordiv": np.floor_divide, "min": np.minimum, "max": np.maximum}


class NotFixed(DefinitionError):
    """Something needs one answer, and it changes with a size."""


@dataclass(frozen=True)
class Call:
    """A `floordiv`, `min` or `max` that cannot be multiplied out."""

    op: str
    left: Extent
    right: Extent

    @cached_property
    def name(self) -> str:
        if self.op != "floordiv":
            return f"{self.op}({self.left}, {self.right})"
        left, right = (
            text if text.isidentifier() or text.isdigit() else f"({text})"
            for text in map(str, (self.left, self.right))
        )
        return f"({left}//{right})"


# A Size stands for its whole value here. Any other Var is a loop's, as in an index.
Atom: TypeAlias = Var | Call
Monomial: TypeAlias = tuple[Atom, ...]


def _monomial(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: (atom.name, id(atom))))


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return -len(monomial), [atom.name for atom in monomial]


def terms_of(value: Extent) -> Mapping[Monomial, int]:
    """Each product of atoms with its factor. The constant is that of the empty product."""
    return value.terms if isinstance(value, Dim) else {(): int(value)} if value else {}


def _total(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = {monomial: sums[monomial] for monomial in sorted(sums, key=_rank) if sums[monomial]}
    return Dim(kept) if any(kept) else kept.get((), 0)


def _is_extent(value: object) -> bool:
    return isinstance(value, Dim | int | np.integer)


class Dim:
    """A polynomial in sizes.

    `==` asks whether two are the same formula, so `dim == 1` is false even if it may be 1.
    `<` and the like raise NotFixed unless the answer holds all over the sizes' ranges.
    """

    __array_ufunc__ = None  # So that `np.int64(2) * dim` comes here.

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms

    @staticmethod
    def of_atom(atom: Atom) -> Dim:
        return Dim({(atom,): 1})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        words = []
        for monomial, factor in self.terms.items():
            scale = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            words += ["-" if factor < 0 else "+", "*".join([*scale, *(a.name for a in monomial)])]
        return " ".join(words[1:] if words[0] == "+" else words)

    def __index__(self) -> NoReturn:
        raise NotFixed(f"it needs a fixed size, and {self} varies")

    def __add__(self, other: Extent) -> Extent:
        if not _is_extent(other):
            return NotImplemented
        return _total([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Extent) -> Extent:
        if not _is_extent(other):
            return NotImplemented
        if not isinstance(other, Dim):
            return Dim({m: n * int(other) for m, n in self.terms.items()}) if other else 0
        pairs = ((a, b) for a in self.terms.items() for b in terms_of(other).items())
        return _total((_monomial(a[0] + b[0]), a[1] * b[1]) for a, b in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other if _is_extent(other) else NotImplemented

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _quotient(self, other) if _is_extent(other) else NotImplemented

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _quotient(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other

    def __rmod__(self, other: Extent) -> Extent:
        return other - other // self * self

    def __ge__(self, other: Extent) -> bool:
        return _decided(self - other, f"{self} >= {other}")

    def __gt__(self, other: Extent) -> bool:
        return _decided(self - other - 1, f"{self} > {other}")

    def __le__(self, other: Extent) -> bool:
        return _decided(other - self, f"{self} <= {other}")

    def __lt__(self, other: Extent) -> bool:
        return _decided(other - self - 1, f"{self} < {other}")

    @cached_property
    def variables(self) -> frozenset[Var]:
        atoms = {atom for monomial in self.terms for atom in monomial}
        parts = (part for a in atoms if isinstance(a, Call) for part in (a.left, a.right))
        inner = (var for part in parts if isinstance(part, Dim) for var in part.variables)
        return frozenset([*(atom for atom in atoms if isinstance(atom, Var)), *inner])

    @cached_property
    def limits(self) -> tuple[int, int]:
        """A value that it is never below, and one that it is never above."""
        return _limits(self)


Extent: TypeAlias = int | Dim


@lru_cache(maxsize=4096)
def _limits(dim: Dim) -> tuple[int, int]:
    variables = [*dim.variables]
    has_calls = any(isinstance(atom, Call) for monomial in dim.terms for atom in monomial)
    if has_calls and prod(var.extent for var in variables) <= _MOST_ENUMERATED:
        grid = np.ix_(*(np.arange(low, high + 1) for low, high in map(_ends, variables)))
        values = on_arrays(dim, dict(zip(variables, grid, strict=True)))
        return int(values.min()), int(values.max())
    low, high = _interval(dim)
    for part, cap in _capped_sums(dim):
        high = min(high, limits(dim - part)[1] + cap)
    for part, cap in _capped_sums(-dim):
        low = max(low, limits(dim + part)[0] - cap)
    return low, high


def _decided(slack: Extent, question: str) -> bool:
    low, high = limits(slack)
    if low < 0 <= high:
        raise NotFixed(f"it depends on whether {question}, which changes within the ranges")
    return low >= 0


def limits(value: Extent) -> tuple[int, int]:
    return value.limits if isinstance(value, Dim) else (value, value)


def largest(value: Extent) -> int:
    return limits(value)[1]


def _ends(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Var):
        start = atom.start if isinstance(atom, Size) else 0
        return start, start + atom.extent - 1
    corners = [_ON_ARRAYS[atom.op](a, b) for a in limits(atom.left) for b in limits(atom.right)]
    return int(min(corners)), int(max(corners))


def _interval(dim: Dim) -> tuple[int, int]:
    """Limits by intervals. Each atom counts from its least value, which shows `B*T - T >= 0`."""
    ends = {atom: _ends(atom) for monomial in dim.terms for atom in monomial}
    shifted = sum(
        factor * prod(Dim.of_atom(atom) + ends[atom][0] for atom in monomial)
        for monomial, factor in dim.terms.items()
    )
    terms = terms_of(shifted)
    reach = [f * prod(ends[a][1] - ends[a][0] for a in m) for m, f in terms.items() if m]
    base = terms.get((), 0)
    return base + sum(n for n in reach if n < 0), base + sum(n for n in reach if n > 0)


def _capped_sums(value: Extent) -> Iterable[tuple[Extent, int]]:
    """The parts of `value` that are multiples of a sum with a stated top, each with its top."""
    linear = {m[0]: f for m, f in terms_of(value).items() if len(m) == 1 and f > 0}
    sizes = {atom.name: atom for atom in linear if isinstance(atom, Size)}
    for names, cap in {cap for size in sizes.values() for cap in size.caps}:
        if names <= sizes.keys():
            factor = min(linear[sizes[name]] for name in names)
            yield factor * sum(Dim.of_atom(sizes[name]) for name in names), factor * cap


def long_division(value: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """A quotient and a rest, of which no term is a multiple of the divisor's first."""
    (head, scale), *_ = terms_of(divisor).items()
    quotient: Extent = 0
    while True:
        for monomial, factor in terms_of(value).items():
            if factor % scale == 0 and all(monomial.count(a) >= head.count(a) for a in head):
                left = [*monomial]
                for atom in head:
                    left.remove(atom)
                step = _total([(tuple(left), factor // scale)])
                quotient, value = quotient + step, value - step * divisor
                break
        else:
            return quotient, value


def _call(op: str, left: Extent, right: Extent) -> Extent:
    dim = Dim.of_atom(Call(op, left, right))
    low, high = _ends(Call(op, left, right))
    return low if low == high else dim


def _quotient(value: Extent, divisor: Extent) -> Extent:
    if largest(divisor) < 0:
        return -value // -divisor
    if limits(divisor)[0] < 1:
        raise NotFixed(f"it divides by {divisor}, which may be 0")
    whole, rest = long_division(value, divisor)
    if isinstance(divisor, Dim):
        return _call("floordiv", value, divisor) if rest else whole
    for monomial, factor in terms_of(rest).items():
        inner = monomial[0] if len(monomial) == 1 and factor == 1 else None
        if isinstance(inner, Call) and inner.op == "floordiv" and isinstance(inner.right, int):
            # One division for two, so that strides of 2 and 2 give the formula of a stride of 4.
            others = (rest - Dim.of_atom(inner)) * inner.right
            return whole + (inner.left + others) // (inner.right * divisor)
    carry, const = divmod(terms_of(rest).get((), 0), divisor)
    varying = {monomial: factor for monomial, factor in terms_of(rest).items() if monomial}
    common = gcd(divisor, *varying.values())
    rest = _total((monomial, factor // common) for monomial, factor in varying.items())
    return whole + carry + _call("floordiv", rest + const // common, divisor // common)


def product(factors: Iterable[Extent]) -> Extent:
    """`math.prod`, with the types that it has here."""
    return reduce(operator.mul, factors, 1)


def fixed(value: Extent) -> int:
    """The value as an int. Raises NotFixed if it varies."""
    return operator.index(value)


def least(a: Extent, b: Extent) -> Extent:
    """`min(a, b)`, even where either may be the smaller."""
    low, high = limits(b - a)
    return a if low >= 0 else b if high <= 0 else _call("min", *sorted((a, b), key=str))


def most(a: Extent, b: Extent) -> Extent:
    """`max(a, b)`, even where either may be the larger."""
    low, high = limits(b - a)
    return b if low >= 0 else a if high <= 0 else _call("max", *sorted((a, b), key=str))


def always_equal(a: Extent, b: Extent) -> bool:
    """Whether they can be shown to be equal, even if their formulas differ."""
    return limits(a - b) == (0, 0)


ON_EXTENTS: Mapping[str, Callable[[Extent, Extent], Extent]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": least, "max": most,
    "floordiv": operator.floordiv, "floormod": operator.mod,
}  # fmt: skip


def folded(
    value: Extent,
    number: Callable[[int], Number],
    variable: Callable[[Var], Number],
    apply: Callable[[str, Number, Number], Number],
) -> Number:
    """Write a formula in other terms, such as TVM's or C's. `apply` gets an operator's name."""

    def atom(of: Atom) -> Number:
        if isinstance(of, Var):
            return variable(of)
        left, right = (folded(part, number, variable, apply) for part in (of.left, of.right))
        return apply(of.op, left, right)

    def term(monomial: Monomial, factor: int) -> Number:
        factors = [*map(atom, monomial), *([number(factor)] if factor != 1 or not monomial else [])]
        return reduce(lambda a, b: apply("mul", a, b), factors)

    terms = [term(*pair) for pair in terms_of(value).items()] or [number(0)]
    return reduce(lambda a, b: apply("add", a, b), terms)


def on_arrays(value: Extent, values: Mapping[Var, np.ndarray]) -> np.ndarray:
    """The formula at many points at once."""
    operators = {"add": np.add, "mul": np.multiply, **_ON_ARRAYS}
    return folded(value, np.asarray, values.__getitem__, lambda op, a, b: operators[op](a, b))


def substituted(value: Extent, by_name: Mapping[str, Extent]) -> Extent:
    """The formula with other values for the sizes that are named."""

    def variable(var: Var) -> Extent:
        is_named = isinstance(var, Size) and var.name in by_name
        return by_name[var.name] if is_named else Dim.of_atom(var)

    if not isinstance(value, Dim):
        return value
    return folded(value, lambda n: n, variable, lambda op, a, b: ON_EXTENTS[op](a, b))


def value_at(value: Extent, point: Mapping[str, int]) -> int:
    """The formula's value at a point that gives each of its sizes by name."""
    return operator.index(substituted(value, point))


def shape_at(shape: Sequence[Extent], point: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(value_at(extent, point) for extent in shape)


@lru_cache(maxsize=4096)
def as_extent(expr: Expr) -> Extent:
    """An index expression as a formula. Raises NotFixed if it is anything more."""
    if isinstance(expr, Var):
        return Dim.of_atom(expr) - (expr.start if isinstance(expr, Size) else 0)
    if isinstance(expr, Const) and isinstance(expr.value, int):
        return expr.value
    if isinstance(expr, Apply) and expr.dtype in ("int32", "int64"):
        args = [*map(as_extent, expr.args)]
        if expr.op == "cast":
            return args[0]
        floors = expr.op in ("div", "mod") and min(limits(arg)[0] for arg in args) >= 0
        if (op := f"floor{expr.op}" if floors else expr.op) in ON_EXTENTS:
            return ON_EXTENTS[op](*args)
    raise NotFixed("it may only add, multiply, divide and take the least or most of sizes")


def as_expr(value: Extent) -> Expr:
    def variable(var: Var) -> Expr:
        return index_op("add", var, Const(var.start)) if isinstance(var, Size) else var

    return Affine.of(folded(value, Const, variable, index_op)).expr()


def dim_of(axis: Var) -> Extent:
    """How far an axis runs."""
    return as_extent(axis.bound) if axis.bound else axis.extent


def dims_of(tensor: Tensor) -> tuple[Extent, ...]:
    """A tensor's shape, with formulas where it varies."""
    if not tensor.bounds:
        return tensor.shape
    pairs = zip(tensor.shape, tensor.bounds, strict=True)
    return tuple(as_extent(bound) if bound else size for size, bound in pairs)


def varies(tensor: Tensor) -> bool:
    return is_sized(*tensor.bounds)


def axis_over(name: str, extent: Extent) -> Var:
    return Var(name, largest(extent), bound=as_expr(extent) if isinstance(extent, Dim) else None)


def tensor_of(name: str, shape: Sequence[Extent], dtype: str) -> Tensor:
    bounds = tuple(as_expr(extent) if isinstance(extent, Dim) else None for extent in shape)
    return Tensor(name, tuple(map(largest, shape)), dtype, bounds=bounds if any(bounds) else ())
