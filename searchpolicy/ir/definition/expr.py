"""Scalar expressions, in plain Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import prod
from typing import TypeGuard

INDEX = "int32"
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
BRANCHES = frozenset({"select", "if_then_else"})
DIVISIONS = frozenset({"div", "mod", "floordiv", "floormod"})
# `checked_index(i, size)` is `i`, and makes the call fail unless `0 <= i < size`.
CHECKED_INDEX = "checked_index"
DECAY = "tirx.decay"  # What lowering makes of an exp whose argument is not positive.
_POLYNOMIAL = frozenset({DECAY, *(f"tirx.{n}" for n in ("exp", "log", "tanh", "erf", "sigmoid"))})


@dataclass(frozen=True, eq=False)
class Tensor:
    """A dense array in row-major order. Two tensors are equal only if identical."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    scope: str = "global"
    # For each dimension, its `Var.bound`. Empty if none has one.
    bounds: tuple[Expr | None, ...] = field(default=(), kw_only=True)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))


class SevenBits(Tensor):
    """An int8 constant of a model, which was found to hold nothing larger than `MOST` in size.

    Two of its products with bytes then add up within int16. Quantisers offer that as a "reduced
    range", for x86 without VNNI.
    """

    MOST = 64


@dataclass(frozen=True, eq=False)
class View(Tensor):
    """A tensor with its last dimensions merged. `base` is the argument that it shows, if any."""

    base: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Var:
    """A variable that runs over `range(extent)`. Two variables are equal only if identical."""

    name: str
    extent: int = 0
    dtype: str = INDEX
    start: int = 0  # Where te's range began. It is only printed: the readers add it to each use.
    size: Expr | None = None  # The extent as a formula, while it depends on holes.
    varies: bool = False  # Its op says how far it runs, and `extent` is only a typical length.
    # Its extent in terms of the definition's Sizes, if they decide it. `extent` is the largest.
    bound: Expr | None = None


@dataclass(frozen=True, eq=False)
class Size(Var):
    """A size that varies at run time, less its lowest value, `start`. No loop runs over it."""

    # The sums of sizes that it is in, by their names, and the most that each can be.
    caps: tuple[tuple[frozenset[str], int], ...] = ()


@dataclass(frozen=True)
class Const:
    value: int | float | str
    dtype: str = INDEX


@dataclass(frozen=True)
class Hole:
    """A split length that the search has yet to fill."""

    step: int
    level: int
    dtype: str = INDEX


@dataclass(frozen=True)
class Load:
    """`tensor[indices]`."""

    tensor: Tensor
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> str:
        return self.tensor.dtype


@dataclass(frozen=True)
class Apply:
    """An operator such as `add`, or an intrinsic under TVM's dotted name, such as `tirx.exp`."""

    op: str
    args: tuple[Expr, ...]
    dtype: str = INDEX

    @property
    def is_call(self) -> bool:
        return "." in self.op


Expr = Var | Const | Hole | Load | Apply
ZERO, ONE = Const(0), Const(1)


def tensor_over(name: str, axes: Sequence[Var], dtype: str) -> Tensor:
    """A tensor with a dimension for each axis."""
    shape, bounds = tuple(a.extent for a in axes), tuple(a.bound for a in axes)
    return Tensor(name, shape, dtype, bounds=bounds if any(bounds) else ())


def is_op(expr: Expr | None, *ops: str) -> TypeGuard[Apply]:
    """Whether `expr` applies one of these operators."""
    return isinstance(expr, Apply) and expr.op in ops


def is_float(dtype: str) -> bool:
    return "float" in dtype


def has_polynomial(node: Expr) -> bool:
    """Whether the `vector_math` step changes how this node is computed."""
    narrow = node.dtype in ("float32", "float16", "bfloat16")
    return narrow and isinstance(node, Apply) and node.op in _POLYNOMIAL


def itemsize(dtype: str) -> int:
    bits = "".join(filter(str.isdigit, dtype))
    return int(bits) // 8 if bits else 1


def children(expr: Expr) -> tuple[Expr, ...]:
    if isinstance(expr, Apply):
        return expr.args
    return expr.indices if isinstance(expr, Load) else ()


def walk(*exprs: Expr) -> Iterator[Expr]:
    """Every node, parents first, left to right. A shared subtree is visited once."""
    seen: set[int] = set()
    stack = list(reversed(exprs))
    while stack:
        node = stack.pop()
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            if isinstance(node, Apply):
                stack += node.args[::-1]
            elif isinstance(node, Load):
                stack += node.indices[::-1]


def unconditional_loads(*exprs: Expr) -> list[Load]:
    """The loads that no branch can skip."""
    branches = [n for n in walk(*exprs) if isinstance(n, Apply) and n.op in BRANCHES]
    conditional = loads(*(arg for branch in branches for arg in branch.args[1:]))
    return [load for load in loads(*exprs) if load not in conditional]


def free_vars(*exprs: Expr) -> set[Var]:
    return {node for node in walk(*exprs) if isinstance(node, Var)}


def is_sized(*exprs: Expr | None) -> bool:
    """Whether any of these depends on a size that varies at run time."""
    return any(isinstance(node, Size) for node in walk(*filter(None, exprs)))


def loads(*exprs: Expr) -> list[Load]:
    """The distinct loads, in order of appearance."""
    return list(dict.fromkeys(node for node in walk(*exprs) if isinstance(node, Load)))


def rewrite(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, children first."""
    done: dict[int, Expr] = {}

    def visit(node: Expr) -> Expr:
        if id(node) not in done:
            new = node
            if isinstance(node, Apply):
                new = Apply(node.op, tuple(map(visit, node.args)), node.dtype)
            elif isinstance(node, Load):
                new = Load(node.tensor, tuple(map(visit, node.indices)))
            done[id(node)] = rule(new)
        return done[id(node)]

    return visit(expr)


def rewrite_loads(expr: Expr, rule: Callable[[Load], Expr]) -> Expr:
    """Apply `rule` to every load, those in its indices first."""
    return rewrite(expr, lambda node: rule(node) if isinstance(node, Load) else node)


def replace_loads(expr: Expr, replacements: Mapping[Load, Expr]) -> Expr:
    """Swap whole loads, outermost first, so that a load with a load in its index still matches."""
    if isinstance(expr, Load):
        if expr in replacements:
            return replacements[expr]
        return Load(expr.tensor, tuple(replace_loads(i, replacements) for i in expr.indices))
    if isinstance(expr, Apply):
        return Apply(expr.op, tuple(replace_loads(a, replacements) for a in expr.args), expr.dtype)
    return expr


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """Replace variables by values, each cast to the type of its variable."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, Var) and node in values:
            return cast(values[node], node.dtype)
        return node

    return rewrite(expr, rule)


def cast(expr: Expr, dtype: str) -> Expr:
    return expr if expr.dtype == dtype else Apply("cast", (expr,), dtype)


def compare(op: str, a: Expr, b: Expr) -> Expr:
    return Apply(op, (a, b), "bool")


def all_of(conditions: list[Expr]) -> Expr:
    return reduce(lambda a, b: Apply("and", (a, b), "bool"), conditions)


_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "floordiv": lambda a, b: a // b,
    "floormod": lambda a, b: a % b,
    "ceildiv": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
}


def index_op(op: str, a: Expr, b: Expr) -> Expr:
    """Build `op(a, b)` on indices, with constants and identities folded."""
    if isinstance(a, Const) and isinstance(b, Const):
        return Const(_FOLDS[op](int(a.value), int(b.value)))
    if op == "mul" and ONE in (a, b):
        return b if a == ONE else a
    if op == "add" and ZERO in (a, b):
        return b if a == ZERO else a
    if op in ("floordiv", "ceildiv") and b == ONE:
        return a
    return Apply(op, (a, b))
