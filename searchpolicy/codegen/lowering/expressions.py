"""Turn expressions into TIR."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Protocol

import ml_dtypes
import tvm
from tvm import tirx

from searchpolicy.ir.definition.affine import WIDE_INTEGERS
from searchpolicy.ir.definition.expr import (
    BRANCHES,
    CHECKED_INDEX,
    COMPARISONS,
    DIVISIONS,
    Apply,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    is_float,
    itemsize,
    loads,
    walk,
)
from searchpolicy.ir.definition.intervals import Intervals, is_within
from searchpolicy.ir.definition.readers import BINARY_NODES, UNARY_NODES

from . import arithmetic
from .arithmetic import Dialect, Formula, Node, as_type, opaque, type_of

_RING = ("add", "sub", "mul")
_UNROUNDED = frozenset({*BRANCHES, "min", "max", "tirx.fabs"})


class Context(Protocol):
    """What the writer of statements knows."""

    dialect: Dialect
    index_type: str
    lanes: tuple[Var, ...]  # Of the vector loop that is being written.
    values: dict[Var, Node]

    def load(self, load: Load) -> Node: ...


@lru_cache(maxsize=1024)
def integer(dtype: str, value: int) -> Node:
    """A constant. Equal ones share a node, which halves the IR that is sent to a builder."""
    return tirx.IntImm(dtype, value)


def _is_exact(expr: Expr, value: float) -> bool:
    return isinstance(expr, Const) and expr.value == value


def _may_become_zero(expr: Expr) -> bool:
    """Whether TVM could find it to be the constant 0, as in one copy of an unrolled loop."""
    if isinstance(expr, Const):
        return expr.value == 0
    if not isinstance(expr, Apply):
        return isinstance(expr, Var)
    if not is_float(expr.dtype):  # Such as `x * 0` or `x < x`, which are right to fold.
        return True
    if expr.op in BRANCHES:
        return any(isinstance(a, Const) or _may_become_zero(a) for a in expr.args[1:])
    return all(isinstance(arg, Const) or _may_become_zero(arg) for arg in expr.args)


def _compares_floats(expr: Expr) -> bool:
    tests = (node for node in walk(expr) if isinstance(node, Apply) and node.dtype == "bool")
    return any(is_float(test.args[0].dtype) for test in tests)


class ExpressionWriter:
    """Writes expressions as TIR, in the context's dialect."""

    def __init__(self, context: Context) -> None:
        self._context, self._intervals = context, Intervals()
        self._formula = Formula(context.dialect)
        self._totals: tuple[Tensor, ...] = ()
        self._is_in_load = False

    def value(self, expr: Expr) -> Node:
        return self._alone(lambda: self._typed(expr))

    def stored(self, expr: Expr, target: Tensor) -> Node:
        """The value for a store. Only a product that is added to `target` may be fused."""
        self._totals = (target,)
        try:
            if self._held_as(expr.dtype) == expr.dtype:
                return self.value(expr)
            if isinstance(expr, Load):
                return self._alone(lambda: self._load(expr))
            return arithmetic.as_bfloat16(self.value(expr))
        finally:
            self._totals = ()

    def index(self, expr: Expr) -> Node:
        """An index, all in one type, whatever widths the definition mixed."""
        context = self._context
        if isinstance(expr, Var):
            return context.values[expr]
        if isinstance(expr, Const):
            return integer(context.index_type, int(expr.value))
        if isinstance(expr, Apply) and expr.dtype in WIDE_INTEGERS:
            if expr.op == "cast" and expr.args[0].dtype in WIDE_INTEGERS:
                return self.index(expr.args[0])
            if expr.op in _RING:
                return BINARY_NODES[expr.op](*map(self.index, expr.args))
            if expr.op in ("floordiv", "floormod", "min", "max") and not self.is_data(expr):
                return BINARY_NODES[expr.op](*map(self.index, expr.args))
        if self._is_in_load and isinstance(expr, Apply) and self.is_data(expr):
            # TVM changes the types of whatever is inside an index.
            return as_type(self._formula.name(self._node(expr)), context.index_type)
        return as_type(self._alone(lambda: self._node(expr)), context.index_type)

    def _load(self, load: Load) -> Node:
        was_in_load, self._is_in_load = self._is_in_load, True
        node, self._is_in_load = self._context.load(load), was_in_load
        return node

    def _alone(self, write: Callable[[], Node]) -> Node:
        """An expression with names of its own, so that no part is computed unless all is."""
        outer, self._formula = self._formula, Formula(self._context.dialect)
        result = write()
        result, self._formula = self._formula.giving(result), outer
        return result

    def _held_as(self, dtype: str) -> str:
        return "float32" if dtype == "bfloat16" and self._context.dialect.widens_bfloat16 else dtype

    def _held(self, node: Node) -> Node:
        is_kept = self._held_as(type_of(node)) == type_of(node)
        return node if is_kept else arithmetic.from_bfloat16(node)

    def _typed(self, expr: Expr) -> Node:
        node = self._node(expr)
        return node if expr.dtype == "handle" else as_type(node, self._held_as(expr.dtype))

    def is_data(self, expr: Expr) -> bool:
        """Whether it reads data or may wrap, so that it is no plain index arithmetic."""
        is_wide = self._context.index_type == "int64"
        for node in walk(expr):
            if isinstance(node, Load) or is_float(node.dtype):
                return True
            if isinstance(node, Apply) and node.op in ("mul", "cast", "shl"):
                # Wide indices are all computed in 64 bits.
                if not (is_wide and node.dtype == "int32") and self._intervals.may_wrap(node):
                    return True
        return False

    def _node(self, expr: Expr) -> Node:
        if isinstance(expr, Var):
            return self._context.values[expr]
        if isinstance(expr, Const):
            return self._constant(expr)
        if isinstance(expr, Load):
            return self._held(self._load(expr))
        assert isinstance(expr, Apply)
        result = self._operation(expr)
        if self._held_as(expr.dtype) != expr.dtype and expr.op not in _UNROUNDED:
            return self._formula.rounded_to_bfloat16(result)
        return result

    def _constant(self, const: Const) -> Node:
        value, dtype = const.value, const.dtype
        if isinstance(value, str):
            return tvm.ir.StringImm(value)
        if self._held_as(dtype) != dtype:
            return tirx.const(float(ml_dtypes.bfloat16(value)), "float32")
        if dtype == "bfloat16" and not math.isfinite(value):  # TVM would print it as `inff`.
            return self._context.dialect.wrapped_to(tirx.const(value, "float32"), dtype)
        return tirx.const(value, dtype if dtype != "int32" or abs(value) <= 2**31 else "int64")

    def _operation(self, expr: Apply) -> Node:
        op, args = expr.op, expr.args
        if op == "cast":
            return self._cast(expr)
        if op in BRANCHES:
            branch = tirx.Select if op == "select" else tirx.if_then_else
            return branch(self._typed(args[0]), *map(self.value, args[1:]))
        if op == "not" and _compares_floats(args[0]):
            return arithmetic.negation(self._typed(args[0]))
        if op in UNARY_NODES:
            return UNARY_NODES[op](self._typed(args[0]))
        if op in BINARY_NODES:
            return self._of_floats(expr) if is_float(args[0].dtype) else self._of_integers(expr)
        return self._call(expr)

    def _cast(self, expr: Apply) -> Node:
        (source,), dtype = expr.args, self._held_as(expr.dtype)
        value = self._node(source)
        if is_float(source.dtype) and dtype == "bool":
            return arithmetic.float_comparison("ne", value, tirx.const(0, type_of(value)))
        if is_float(dtype) or dtype == "bool":
            # TVM would fold a constant without rounding it.
            is_constant = dtype == "float16" and not loads(source)
            return as_type(
                opaque(value) if is_constant and source.dtype != "bool" else value, dtype
            )
        if is_float(source.dtype):
            return self._context.dialect.float_as_integer(value, dtype)
        if self._intervals.may_wrap(expr) and self.is_data(expr):
            return self._context.dialect.wrapped_to(value, dtype)
        return as_type(value, dtype)

    def _of_integers(self, expr: Apply) -> Node:
        op, (a, b) = expr.op, map(self._node, expr.args)
        if type_of(a) == "bool" and op not in ("and", "or"):  # TVM would take them for floats.
            return as_type(BINARY_NODES[op](as_type(a, "int32"), as_type(b, "int32")), expr.dtype)
        if type_of(a) != type_of(b):  # A loop variable is wider or narrower than the definition's.
            a, b = as_type(a, "int64"), as_type(b, "int64")
        if op in (*COMPARISONS, "min", "max") and type_of(a).startswith("u"):
            # TVM compares by subtracting, and fails if it has folded the sides to 0 and to more.
            a, b = (self._context.dialect.wrapped_to(n, type_of(n)) for n in (a, b))
        if expr.dtype == "bool" or not self._intervals.may_wrap(expr) or not self.is_data(expr):
            return BINARY_NODES[op](a, b)
        a, b = as_type(a, expr.dtype), as_type(b, expr.dtype)
        if op in _RING:
            return self._context.dialect.wrapping(op, a, b)
        if op in DIVISIONS:
            return self._formula.integer_division(op, a, b)
        if op in ("shl", "shr"):
            if is_within(self._intervals.of(expr.args[1]), (0, 8 * itemsize(expr.dtype) - 1)):
                return self._context.dialect.wrapped_to(BINARY_NODES[op](a, b), expr.dtype)
            return self._formula.shift(op, a, b)
        return BINARY_NODES[op](a, b)

    def _operands(self, expr: Apply) -> list[Node]:
        """Two floats, hidden if TVM would fold them: `x * 0`, `0 / x`, `x + 0` or constants."""
        is_constant = all(isinstance(arg, Const) for arg in expr.args)
        nodes = map(self._typed, expr.args)
        return [
            opaque(node) if is_constant or _may_become_zero(arg) else node
            for arg, node in zip(expr.args, nodes, strict=True)
        ]

    def _term(self, expr: Expr) -> Node:
        """An operand of a sum or a difference."""
        if isinstance(expr, Apply) and expr.op == "mul":
            if self._held_as(expr.dtype) == expr.dtype:
                a, b = self._operands(expr)
                return self._context.dialect.unfused_product(a, b)
        node = self._typed(expr)
        return opaque(node) if _may_become_zero(expr) else node

    def _of_floats(self, expr: Apply) -> Node:
        op, (left, right) = expr.op, expr.args
        if op == "add":
            if isinstance(left, Load) and left.tensor in self._totals:
                return tirx.Add(self._typed(left), self._typed(right))
            return tirx.Add(self._term(left), self._term(right))
        if op == "sub":
            if _is_exact(right, 0):
                return self._typed(left)
            a, b = self._term(left), self._term(right)
            is_apart = isinstance(left, Load) and all(
                r.tensor is not left.tensor for r in loads(right)
            )
            return tirx.Sub(a if is_apart else opaque(a), b)
        if op in ("mul", "div"):
            return BINARY_NODES[op](*self._operands(expr))
        a, b = self._typed(left), self._typed(right)
        if op in COMPARISONS:
            return arithmetic.float_comparison(op, a, b)
        if op in ("min", "max"):
            return self._formula.extremum(op, *((b, a) if isinstance(left, Const) else (a, b)))
        if op == "floormod":
            return self._formula.float_remainder(a, b)
        if op == "mod":
            return arithmetic.float_function("tirx.fmod", [a, b], type_of(a))
        quotient = tirx.Div(opaque(a), opaque(b))
        return arithmetic.float_function("tirx.floor", [quotient], type_of(a))

    def _call(self, expr: Apply) -> Node:
        op, context, dtype = expr.op, self._context, self._held_as(expr.dtype)
        args = list(map(self._typed, expr.args))
        if op == CHECKED_INDEX:  # It is tested before it is used. A GPU makes no such test.
            last = as_type(args[1], dtype) - tirx.const(1, dtype)
            return tirx.Max(tirx.Min(args[0], last), tirx.const(0, dtype))
        if op == "tirx.isnan":
            value = self._formula.name(args[0])
            return arithmetic.float_comparison("ne", value, value)
        if op == "tirx.reinterpret":
            is_held = self._held_as(expr.args[0].dtype) != expr.args[0].dtype
            source = arithmetic.as_bfloat16(args[0]) if is_held else args[0]
            return self._held(arithmetic.reinterpreted(source, expr.dtype))
        special = context.dialect.special_call(self._formula, expr, args, context.lanes)
        if special is not None:
            return special
        if is_float(dtype) and "call_" not in op:
            return arithmetic.float_function(op, args, dtype)
        return tirx.call_intrin(dtype, op, *args)
