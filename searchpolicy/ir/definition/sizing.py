"""The sizes that may vary at run time: their ranges, and a definition at other ones."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from searchpolicy.support.errors import DefinitionError, UsageError, suggestion

from .dims import Dim, Extent, NotFixed, as_expr, as_extent, dims_of, folded, largest, substituted
from .expr import (
    Apply,
    Const,
    Expr,
    Load,
    Size,
    Tensor,
    Var,
    cast,
    free_vars,
    walk,
)
from .graph import Definition, Op
from .intervals import Intervals

LARGEST_SIZE = 2**30
MOST_SIZES = 16
Point = Mapping[str, int]  # A value for each size, by its name.


def point_text(point: Point) -> str:
    return ", ".join(f"{name} = {value}" for name, value in point.items())


@dataclass(frozen=True)
class SizeRange:
    """The range of the size `name`, from `low` to `high`. If those are equal it is a constant."""

    name: str
    low: int
    high: int

    @property
    def requirement(self) -> str:
        return f"{self.name} must be from {self.low} to {self.high}"


def _range_of(name: str, ends: object, lowest: int) -> SizeRange:
    if isinstance(ends, numbers.Integral):
        ends = ends, ends
    if not (
        isinstance(ends, list | tuple)
        and len(ends) == 2
        and all(isinstance(end, numbers.Integral) for end in ends)
    ):
        raise UsageError(
            f"A size's range is two whole numbers, such as {{'T': (1, 4096)}}, not {ends!r:.80}."
        )
    if not lowest <= ends[0] <= ends[1] <= LARGEST_SIZE:
        raise UsageError(
            f"The range of {name} must rise, and lie from {lowest} to {LARGEST_SIZE}, "
            f"unlike {ends}."
        )
    return SizeRange(name, int(ends[0]), int(ends[1]))


@dataclass(frozen=True)
class Sizing:
    """Named sizes with their ranges. `caps` have the most that some of them may add up to.

    A tensor may have a dimension of 0 only if they `may_be_empty`.
    """

    ranges: tuple[SizeRange, ...]
    caps: tuple[tuple[frozenset[str], int], ...] = ()
    may_be_empty: bool = False

    @staticmethod
    def of(sizes: object, may_be_empty: bool = False) -> Sizing:
        """Read a user's `sizes`, such as `{'P': (0, 99), 'T': (1, 8), 'P + T': (1, 100)}`."""
        if not isinstance(sizes, Mapping) or not 0 < len(sizes) <= MOST_SIZES:
            raise UsageError(
                f"sizes gives the ranges of 1 to {MOST_SIZES} sizes, such as {{'T': (1, 4096)}}, "
                f"not {sizes!r:.80}."
            )
        lowest = 0 if may_be_empty else 1
        given = [_range_of(str(getattr(k, "name", k)), ends, lowest) for k, ends in sizes.items()]
        ranges = {each.name: each for each in given if "+" not in each.name}
        caps = []
        for total in (each for each in given if "+" in each.name):
            names = [word.strip() for word in total.name.split("+")]
            for name in names:
                if name not in ranges or names.count(name) > 1:
                    raise UsageError(
                        f"{total.name!r:.80} must be a sum of distinct sizes that have ranges. "
                        f"{suggestion(name, ranges)}"
                    )
            low = sum(ranges[name].low for name in names)
            if not total.low <= low <= total.high:
                raise UsageError(f"The range of {total.name} must take in {low}, its least value.")
            for name in names:
                room = total.high - low + ranges[name].low
                ranges[name] = replace(ranges[name], high=min(ranges[name].high, room))
            caps.append((frozenset(names), total.high))
        return Sizing(tuple(ranges.values()), tuple(caps), may_be_empty)

    def __getitem__(self, name: str) -> SizeRange:
        return next(each for each in self.ranges if each.name == name)

    def between(self, name: str, low: int, high: int) -> Sizing:
        """The same sizes, with another range for one."""
        ranges = (SizeRange(name, low, high) if r.name == name else r for r in self.ranges)
        return replace(self, ranges=tuple(ranges))

    def at(self, point: Point) -> Sizing:
        """The same sizes as constants."""
        ranges = (SizeRange(r.name, point[r.name], point[r.name]) for r in self.ranges)
        return replace(self, ranges=tuple(ranges))

    def admits(self, point: Point) -> bool:
        is_inside = all(each.low <= point[each.name] <= each.high for each in self.ranges)
        return is_inside and all(sum(point[n] for n in names) <= cap for names, cap in self.caps)

    @cached_property
    def sizes(self) -> dict[str, Size]:
        """The variable of each size that is not a constant."""
        fixed = {each.name: each.low for each in self.ranges if each.low == each.high}
        caps = tuple(
            (names.difference(fixed), cap - sum(fixed.get(name, 0) for name in names))
            for names, cap in self.caps
        )
        return {
            name: Size(name, high - low + 1, start=low, caps=tuple(c for c in caps if name in c[0]))
            for name, low, high in ((each.name, each.low, each.high) for each in self.ranges)
            if name not in fixed
        }

    @cached_property
    def dims(self) -> dict[str, Extent]:
        """Each size as a formula, or as a number if it is a constant."""
        varying = {name: Dim.of_atom(size) for name, size in self.sizes.items()}
        return {each.name: varying.get(each.name, each.low) for each in self.ranges}

    def value(self, name: str, dtype: str = "int32") -> Expr:
        if name not in self.sizes:
            return Const(self[name].low, dtype)
        return cast(Apply("add", (self.sizes[name], Const(self[name].low))), dtype)

    def as_given(self) -> dict[str, tuple[int, int]]:
        """The `sizes` that `of` reads as this."""
        given = {each.name: (each.low, each.high) for each in self.ranges}
        for names, cap in self.caps:
            terms = [each for each in self.ranges if each.name in names]
            given[" + ".join(each.name for each in terms)] = sum(each.low for each in terms), cap
        return given


def telling_dims(definition: Definition, sizing: Sizing) -> dict[Size, Dim]:
    """For each size in turn, an argument's dimension: a multiple of it, plus earlier sizes."""
    dims = [d for tensor in definition.arguments for d in dims_of(tensor) if isinstance(d, Dim)]
    found: dict[Size, Dim] = {}

    def tells(dim: Dim, size: Size) -> bool:
        rest = dim - dim.terms.get((size,), 0) * Dim.of_atom(size)
        return rest != dim and (not isinstance(rest, Dim) or rest.variables <= found.keys())

    # Of those that can be told next, a size that is a dimension by itself comes first.
    while pairs := [(s, d) for d in dims for s in definition.sizes - {*found} if tells(d, s)]:
        size, dim = min(pairs, key=lambda pair: pair[1] != Dim.of_atom(pair[0]))
        found[size] = dim
    if untold := [name for name in sizing.sizes if all(name != size.name for size in found)]:
        raise DefinitionError(
            f"No argument has a dimension of the size {untold[0]}, or of a sum or a multiple that "
            f"tells it. Put te.var({untold[0]!r}) in a shape, or give a function that takes it."
        )
    return found


def _formula(expr: Expr) -> Extent | None:
    """`expr` as a formula, if it depends on sizes and on nothing else."""
    variables = free_vars(expr)
    if not variables or not all(isinstance(var, Size) for var in variables):
        return None
    try:
        return as_extent(expr)
    except NotFixed:
        return None


def _written(formula: Extent, dtype: str) -> Expr:
    """The formula as a value of this type. Indices are 32 bits wide, which some steps outgrow."""
    if not isinstance(formula, Dim):
        return Const(formula, dtype)
    if dtype == "int32" or not any(map(Intervals().may_wrap, walk(as_expr(formula)))):
        return cast(as_expr(formula), dtype)

    def variable(var: Var) -> Expr:
        return cast(as_expr(Dim.of_atom(var)), dtype)

    return folded(
        formula, lambda n: Const(n, dtype), variable, lambda op, a, b: Apply(op, (a, b), dtype)
    )


def with_formulas(expr: Expr, change: Callable[[Extent], Extent]) -> Expr:
    """`expr`, with each largest part that follows from the sizes changed."""
    if (formula := _formula(expr)) is not None:
        return _written(change(formula), expr.dtype)
    if isinstance(expr, Apply):
        return replace(expr, args=tuple(with_formulas(arg, change) for arg in expr.args))
    if isinstance(expr, Load):
        return Load(expr.tensor, tuple(with_formulas(index, change) for index in expr.indices))
    return expr


def resized(definition: Definition, change: Callable[[Extent], Extent]) -> Definition:
    """The definition with each formula of its sizes changed, in shapes and in expressions.

    A dimension that becomes a constant keeps its bound, which tells a search that it may vary.
    """

    def tensor(old: Tensor) -> Tensor:
        if not old.bounds:
            return old
        new = [change(as_extent(bound)) if bound else None for bound in old.bounds]
        shape = (n if dim is None else largest(dim) for n, dim in zip(old.shape, new, strict=True))
        bounds = tuple(None if dim is None else as_expr(dim) for dim in new)
        return replace(old, shape=tuple(shape), bounds=bounds)

    def axis(old: Var) -> Var:
        if not old.bound:
            return old
        dim = change(as_extent(old.bound))
        return replace(old, extent=largest(dim), bound=as_expr(dim))

    def stage(op: Op) -> Op:
        outputs = tuple(tensors[output] for output in op.outputs)
        if op.opaque:
            return op
        axes = {old: axis(old) for old in op.all_axes}
        op = op.with_expressions(lambda expr: with_formulas(expr, change))
        return replace(
            op.substituted(axes).with_inputs(tensors),
            outputs=outputs,
            axes=tuple(axes[old] for old in op.axes),
            reduce_axes=tuple(axes[old] for old in op.reduce_axes),
        )

    tensors = {old: tensor(old) for old in (*definition.producer, *definition.arguments)}
    return replace(
        definition,
        ops=tuple(map(stage, definition.ops)),
        arguments=tuple(tensors[old] for old in definition.arguments),
    )


def with_sizing(definition: Definition, sizing: Sizing) -> Definition:
    """The definition over other ranges of its sizes, or at one point."""
    return resized(definition, lambda formula: substituted(formula, sizing.dims))
