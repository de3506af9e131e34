"""Settle the sizes that a program leaves open: each is fixed, or varies within what it allows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import sympy

from searchpolicy.ir.definition.dims import Dim, Extent, always_equal, limits, substituted
from searchpolicy.ir.definition.sizing import LARGEST_SIZE, MOST_SIZES, SizeRange, Sizing
from searchpolicy.support.errors import DefinitionError, UsageError, suggestion

from .captured import Captured, Declared
from .formulas import as_extent

Shapes = Mapping[str, Sequence[Extent]]


def _described(name: str, dimension: int) -> str:
    return f"size of {name!r} in dimension {dimension}"


def _text(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "a scalar"


class Sizes:
    """The values of a program's symbols, as far as they have been given."""

    def __init__(self, program: Captured, sizing: Sizing | None) -> None:
        self.sizing, self._ranges, self._given_names = sizing, program.ranges, program.names
        self._shapes = {n: x.shape for n, x in program.passed.items() if isinstance(x, Declared)}
        self._values: dict[sympy.Symbol, Extent] = {}
        self._fixed_by: dict[sympy.Symbol, str] = {}
        self._waiting: list[tuple[sympy.Expr, Extent, str]] = []
        self._names = dict(program.names)
        for name, dimension, formula in self._dimensions():
            if formula.is_Symbol:
                self._names.setdefault(formula, f"{name}.{dimension}")

    def _dimensions(self) -> Iterator[tuple[str, int, sympy.Expr]]:
        return ((name, n, f) for name, shape in self._shapes.items() for n, f in enumerate(shape))

    def is_open(self, formula: sympy.Expr) -> bool:
        return not formula.free_symbols <= self._values.keys()

    def value(self, formula: sympy.Expr) -> Extent:
        return as_extent(formula, self._values)

    def _worded(self, formula: sympy.Expr) -> str:
        if not self.is_open(formula):
            return str(self.value(formula))
        return str(formula.xreplace({s: sympy.Symbol(name) for s, name in self._names.items()}))

    def fix(self, formula: sympy.Expr, given: Extent, what: str) -> None:
        """Solve for the symbol of a size that was `given`. Errors call the size `what`."""
        self._require_range(formula, given, what)
        if not self.is_open(formula):
            if not always_equal(found := self.value(formula), given):
                others = " and ".join(sorted({self._fixed_by[s] for s in formula.free_symbols}))
                why = f" to go with the {others}" if others else " for this program"
                raise UsageError(f"The {what} must be {found}{why}, not {given}.")
            return
        symbol, *others = formula.free_symbols - self._values.keys()
        scale = formula.coeff(symbol)
        if others or symbol in (rest := formula - scale * symbol).free_symbols:
            self._waiting.append((formula, given, what))
            return
        multiple = given - self.value(rest)
        if (root := multiple // self.value(scale)) * self.value(scale) != multiple:
            name = self._names.get(symbol, "n")
            pattern = formula.xreplace({symbol: sympy.Symbol(name)})
            raise UsageError(
                f"The {what} was exported as {pattern} for a whole {name}, not {given}."
            )
        self._values[symbol], self._fixed_by[symbol] = root, what
        waiting, self._waiting = self._waiting, []
        for earlier in waiting:
            self.fix(*earlier)

    def _require_range(self, formula: sympy.Expr, value: Extent, what: str) -> None:
        if formula not in self._ranges:
            return
        (low, high), (least, most) = self._ranges[formula], limits(value)
        # Export writes "from 2 up" for a size that was given no range, and torch runs that below 2.
        is_unstated = high is None or (formula.is_Symbol and formula not in self._given_names)
        if least < (0 if low == 2 and is_unstated else low) or (high is not None and most > high):
            span = f"{low} or more" if high is None else f"{low} to {high}"
            given = f"{least} to {most}" if isinstance(value, Dim) else value
            raise UsageError(f"The {what} was exported for {span}, not {given}.")

    def take_shapes(self, shapes: Shapes, only_open: bool = False) -> None:
        """A shape also fixes the symbols that it shares with others."""
        for name, shape in shapes.items():
            if name not in self._shapes:
                hint = suggestion(name, self._shapes)
                raise UsageError(f"The model has no input {name!r:.80}. {hint}")
            pairs = [*zip(self._shapes[name], shape, strict=False)]
            differs = any(f.is_Integer and isinstance(n, int) and f != n for f, n in pairs)
            if differs or len(shape) != len(self._shapes[name]):
                declared = _text([*map(self._worded, self._shapes[name])])
                raise UsageError(f"The input {name!r} is {declared}, not {_text(shape)}.")
            for dimension, (formula, size) in enumerate(pairs):
                if self.is_open(formula) or not only_open:
                    self.fix(formula, size, _described(name, dimension))

    def take_ranges(self, shapes: Shapes, numbers: Sequence[sympy.Expr]) -> None:
        """Find the sizes that the user gave ranges for, among the tensors' and in `numbers`."""
        if not self.sizing:
            return
        formulas = {f"{name}.{n}": formula for name, n, formula in self._dimensions()}
        symbols = {s for formula in (*formulas.values(), *numbers) for s in formula.free_symbols}
        formulas |= {str(symbol): symbol for symbol in symbols}
        formulas |= {name: symbol for symbol, name in self._names.items()}
        dims = (n for shape in shapes.values() for n in shape if isinstance(n, Dim))
        used = {size.name for dim in dims for size in dim.variables}
        for name, extent in self.sizing.dims.items():
            if name in formulas and name not in used:
                self.fix(formulas[name], extent, f"size {name}")
            elif name not in used and (isinstance(extent, Dim) or not shapes):
                known = ", ".join(sorted(self._names.get(s, str(s)) for s in symbols))
                raise UsageError(
                    f"The program has no size {name!r:.80}. "
                    + (f"Its sizes are {known:.300}." if known else "All of its sizes are fixed.")
                )

    def take_own_ranges(self, lowest: int) -> None:
        """Let each size that is still open vary as the program allows, and check them all."""
        own: dict[sympy.Symbol, SizeRange] = {}
        for name, _, formula in self._dimensions():
            for symbol in sorted(formula.free_symbols - self._values.keys(), key=str):
                low, high = self._ranges.get(symbol, (0, None))
                word = self._names.get(symbol, str(symbol))
                if high is None or high > LARGEST_SIZE:
                    shape = _text([*map(self._worded, self._shapes[name])])
                    raise DefinitionError(
                        f"The input {name!r} has the open shape {shape:.200}, and {word} has no "
                        f"upper limit. Give it a range, as with sizes={{{word!r}: (1, 512)}} or "
                        f"--size {word}=1:512, or fix it with shapes= or with sample inputs."
                    )
                own[symbol] = SizeRange(word, min(max(low, lowest), high), high)
        if own:
            old = self.sizing or Sizing((), may_be_empty=True)
            self.sizing = sizing = replace(old, ranges=(*old.ranges, *own.values()))
            if len(sizing.dims) != len(sizing.ranges) or len(sizing.ranges) > MOST_SIZES:
                raise UsageError(f"A model may have {MOST_SIZES} sizes, each with its own name.")
            self._values = {s: substituted(value, sizing.dims) for s, value in self._values.items()}
            for symbol, each in own.items():
                self._values[symbol] = sizing.dims[each.name]
                self._fixed_by[symbol] = f"size {each.name}"
            for formula, given, what in self._waiting:
                self.fix(formula, substituted(given, sizing.dims), what)
        for name, dimension, formula in self._dimensions():
            if not (value := self.value(formula)):
                advice = (
                    "Its sizes must be from 1 up" if formula.free_symbols else "Export without it"
                )
                raise DefinitionError(f"The input {name!r} is an empty tensor. {advice}.")
            self._require_range(formula, value, _described(name, dimension))
        if self.sizing and not self.sizing.sizes:
            self.sizing = None
