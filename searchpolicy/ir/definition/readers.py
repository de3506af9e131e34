"""What reading te and reading a PrimFunc share: tensors, axes and expressions."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import TypeVar

import tvm
import tvm_ffi
from tvm import te, tirx

from searchpolicy.support.errors import DefinitionError
from searchpolicy.support.units import DTYPES

from .affine import Affine, longest_run
from .dims import NotFixed, as_extent, limits
from .expr import CHECKED_INDEX, Apply, Const, Expr, Load, Tensor, Var, cast, free_vars, loads
from .graph import Definition, Op, in_stage_order
from .sizing import Sizing

# Our operator names, and TVM's classes for them.
BINARY_NODES = {
    "add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "div": tirx.Div, "mod": tirx.Mod,
    "floordiv": tirx.FloorDiv, "floormod": tirx.FloorMod, "min": tirx.Min, "max": tirx.Max,
    "eq": tirx.EQ, "ne": tirx.NE, "lt": tirx.LT, "le": tirx.LE, "gt": tirx.GT, "ge": tirx.GE,
    "and": tirx.And, "or": tirx.Or, "shl": tirx.LShift, "shr": tirx.RShift,
    "bitand": tirx.BitwiseAnd, "bitor": tirx.BitwiseOr, "bitxor": tirx.BitwiseXor,
}  # fmt: skip
UNARY_NODES = {"not": tirx.Not, "bitnot": tirx.BitwiseNot}
_OPERATORS = {node: name for name, node in (BINARY_NODES | UNARY_NODES).items()}
# Operations that TVM lacks, by the name under which `tirx.call_pure_extern` calls them.
_NAMED_CALLS = {"expm1": "tirx.expm1", "expm1f": "tirx.expm1", CHECKED_INDEX: CHECKED_INDEX}
MOST_OPS = 256
MOST_ELEMENTS = 2**40
MOST_NODES, DEEPEST_NODE = 50_000, 300  # Of one stage's expressions.
# What walks an expression recurses, by several frames for a level.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 12 * DEEPEST_NODE))
_UNKNOWN_LENGTH = 64
_Node = TypeVar("_Node")


class Unreadable(DefinitionError):
    """A stage that may be sound, but cannot be analysed."""


def tensor_key(tensor: te.Tensor | tirx.Buffer) -> object:
    """Something to compare a te tensor or a buffer by: `==` raises for tensors of rank 0."""
    return (tensor.op, int(tensor.value_index)) if isinstance(tensor, te.Tensor) else tensor


def constant_of(size: tirx.Expr) -> int | None:
    """The value of a TVM expression, if it simplifies to a whole number."""
    size = size if isinstance(size, tirx.IntImm) else tvm.sym.Analyzer().simplify(size)
    return int(size.value) if isinstance(size, tirx.IntImm) else None


def nodes_of(root: tvm.ir.Node, *kinds: type[_Node]) -> list[_Node]:
    """The nodes of these classes in a TVM expression or statement."""
    found: list[_Node] = []
    tvm_ffi.structural_walk(root, (kinds, found.append))
    return found


class Reader:
    """Converts TVM's tensors, axes and expressions to ours, and remembers which is which."""

    def __init__(self, sizing: Sizing | None = None) -> None:
        self.tensors: dict[object, Tensor] = {}  # By `tensor_key`.
        self.values: dict[tirx.Var, Expr] = {}
        self.sizing = sizing
        self.begin("")

    def begin(self, stage: str) -> None:
        """Start on a stage: errors name it, and the limits on expressions count from zero."""
        self.stage, self._nodes, self._depth = stage, 0, 0

    def refuse(self, what: str, kind: type[DefinitionError] = Unreadable) -> DefinitionError:
        return kind(f"Stage {self.stage!r} cannot be tuned: {what}.")

    def is_sized(self, size: tirx.Expr) -> bool:
        """Whether `size` depends on sizes that vary at run time, and on nothing else."""
        found = nodes_of(size, tirx.Var, tvm.ir.TensorLoad) if self.sizing else ()
        return bool(found) and constant_of(size) is None and all(map(self._is_size, found))

    def _is_size(self, node: tirx.Expr) -> bool:
        is_free = (
            isinstance(node, tirx.Var) and node not in self.values and node not in self.tensors
        )
        return is_free and self.sizing is not None and str(node.name) in self.sizing.dims

    def is_fixed(self, start: tirx.Expr, length: tirx.Expr) -> bool:
        """Whether a range is the same all through one call."""
        return constant_of(start) is not None and (
            constant_of(length) is not None or self.is_sized(length)
        )

    def bound(self, size: tirx.Expr) -> Expr | None:
        """`size` as a formula of the sizes that vary at run time, or None if it is fixed."""
        return Affine.of(self.expr(size)).expr() if self.is_sized(size) else None

    def constant(self, size: tirx.Expr) -> int:
        if (value := constant_of(size)) is None:
            names = " and ".join(dict.fromkeys(str(var.name) for var in nodes_of(size, tirx.Var)))
            raise self.refuse(
                f"one of its sizes depends on {names or size}, and sizes must be fixed. "
                f"Put a number in place of {names or size}: make it an argument of the workload, "
                "for --shape or args= to give, or call specialize on a PrimFunc. "
                "Sizes may vary at run time, through sizes= or --size"
            )
        return value

    def extent(self, size: tirx.Expr) -> int:
        """The value of `size`, or its largest value if it varies at run time."""
        if self.sizing and (bound := self.bound(size)):
            try:
                low, high = limits(as_extent(bound))
            except NotFixed as error:
                raise self.refuse(f"its size is {size}, and {error}", DefinitionError) from None
            if low < (0 if self.sizing.may_be_empty else 1):
                raise self.refuse(
                    f"its size {size} must be at least 1, and may be {low}", DefinitionError
                )
            return high
        extent = self.constant(size)
        if extent < 1:
            raise self.refuse(f"it has a dimension of size {extent}, and sizes must be at least 1")
        return extent

    def tensor(self, source: te.Tensor | tirx.Buffer, name: str) -> Tensor:
        if str(source.dtype) not in DTYPES:
            raise self.refuse(f"its type {source.dtype} is not one of {', '.join(DTYPES)}")
        shape, bounds = tuple(map(self.extent, source.shape)), tuple(map(self.bound, source.shape))
        tensor = Tensor(name, shape, str(source.dtype), bounds=bounds if any(bounds) else ())
        if tensor.size > MOST_ELEMENTS:
            raise self.refuse(f"it has {tensor.size} elements, and the limit is {MOST_ELEMENTS}")
        self.tensors[tensor_key(source)] = tensor
        return tensor

    def axis(self, source: tirx.IterVar, name: str) -> Var:
        start, dtype = self.constant(source.dom.min), str(source.var.ty.dtype)
        length = source.dom.extent
        axis = Var(name, self.extent(length), dtype, start, bound=self.bound(length))
        self.values[source.var] = (
            Apply("add", (axis, Const(start, dtype)), dtype) if start else axis
        )
        return axis

    def varying_axis(
        self, var: tirx.Var, name: str, start: tirx.Expr, length: tirx.Expr
    ) -> tuple[Var, Expr]:
        """A reduce axis whose range depends on other axes or on data, and its length."""
        dtype, first = str(var.ty.dtype), self.expr(start)
        axis = Var(name, 2, dtype, varies=True)
        is_zero = isinstance(first, Const) and not first.value
        self.values[var] = axis if is_zero else Apply("add", (axis, cast(first, dtype)), dtype)
        return axis, cast(self.expr(length), dtype)

    def exprs(self, nodes: Sequence[tirx.Expr]) -> tuple[Expr, ...]:
        return tuple(map(self.expr, nodes))

    def expr(self, node: tirx.Expr) -> Expr:
        self._nodes, self._depth = self._nodes + 1, self._depth + 1
        try:
            if self._nodes > MOST_NODES or self._depth > DEEPEST_NODE:
                raise RecursionError
            return self._expr(node)
        except RecursionError:
            raise self.refuse(
                f"its expression has over {MOST_NODES} parts, or is over {DEEPEST_NODE} deep. "
                "Cut it into stages",
                DefinitionError,
            ) from None
        finally:
            self._depth -= 1

    def _expr(self, node: tirx.Expr) -> Expr:
        if isinstance(node, tvm.ir.StringImm):
            return Const(str(node.value), "handle")
        if isinstance(node, tirx.Var):
            if self.sizing and self._is_size(node):
                return self.sizing.value(str(node.name), str(node.ty.dtype))
            if node not in self.values:
                raise self.refuse(f"it uses the free variable {node.name}. Give it a fixed value")
            return self.values[node]
        if isinstance(node, tirx.Reduce):
            raise self.refuse("a reduction must be the whole body of its stage")
        dtype = str(node.ty.dtype)
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return Const(node.value, dtype)
        if isinstance(node, tvm.ir.TensorLoad):
            return self.load(node.source, node.indices)
        if isinstance(node, tvm.ir.Call):
            name, args = node.op.name, list(node.args)
            if name == "te.tensor_load":
                return self.load(args[0], args[1:])
            if name == "tirx.call_pure_extern" and str(args[0].value) in _NAMED_CALLS:
                return Apply(_NAMED_CALLS[str(args[0].value)], self.exprs(args[1:]), dtype)
            return Apply(name.replace("prim.if_then_else", "if_then_else"), self.exprs(args), dtype)
        if isinstance(node, tirx.Cast):
            return Apply("cast", (self.expr(node.value),), dtype)
        if isinstance(node, tirx.Select):
            branches = (node.condition, node.true_value, node.false_value)
            return Apply("select", self.exprs(branches), dtype)
        if isinstance(node, tirx.Let):
            self.values[node.var] = self.expr(node.value)
            return self.expr(node.body)
        if type(node) not in _OPERATORS:
            raise self.refuse(f"it uses {type(node).__name__}, which is not supported")
        name = _OPERATORS[type(node)]
        return Apply(name, self.exprs([node.a] if name in UNARY_NODES else [node.a, node.b]), dtype)

    def load(self, source: te.Tensor | tirx.Buffer, indices: Sequence[tirx.Expr]) -> Load:
        if tensor_key(source) not in self.tensors:
            raise self.refuse(f"it reads {source.name}, which is neither an argument nor computed")
        return Load(self.tensors[tensor_key(source)], self.exprs(indices))


def plain_attrs(attrs: Mapping[str, object]) -> dict[str, object]:
    """Attributes as Python values; a tensor becomes its name."""

    def convert(value: object) -> object:
        if isinstance(value, str):
            return str(value)
        if isinstance(value, Sequence):
            return [convert(item) for item in value]
        if isinstance(value, int | float):
            return value
        return str(value.name) if hasattr(value, "name") else getattr(value, "value", None)

    return {str(key): convert(value) for key, value in attrs.items()}


def with_typical_lengths(op: Op) -> Op:
    """Give each axis that varies the extent that cost models and the choice of test data go by."""
    for axis, length in op.length_of.items():
        longest = longest_run(op.reads, axis) or _UNKNOWN_LENGTH
        ends = Affine.of(length).limits()
        # Rows that start where data say share the array that they run along.
        starts = [i for read in op.reads for i in read.indices if axis in free_vars(i)]
        rows = prod(var.extent for var in free_vars(length)) if loads(*starts) else 2
        typical = (max(ends[0], 0) + ends[1]) // 2 if ends else longest // rows
        new = replace(axis, extent=max(typical, 2))
        op = replace(
            op.substituted({axis: new}),
            reduce_axes=tuple(new if other is axis else other for other in op.reduce_axes),
        )
    return op


def check_count(ops: int) -> None:
    if ops > MOST_OPS:
        raise DefinitionError(f"The definition has more than {MOST_OPS} stages. Tune it in parts.")


def finish(ops: list[Op], arguments: tuple[Tensor, ...]) -> Definition:
    """Put the ops in stage order, and check that the arguments are those of a kernel."""
    if repeated := [tensor for tensor in arguments if arguments.count(tensor) > 1]:
        raise DefinitionError(f"The tensor {repeated[0].name!r} is in the argument list twice.")
    definition = in_stage_order(ops, arguments)
    if not definition.outputs:
        raise DefinitionError("No argument is computed. List the outputs after the inputs.")
    if all(op.is_placeholder for op in definition.ops):
        raise DefinitionError(
            "No stage can be tuned: scans and extern stages are left as they are."
        )
    consumed = {tensor for op in definition.ops for tensor in op.input_tensors}
    for tensor in consumed - set(arguments):
        if not definition.is_output(tensor):
            raise DefinitionError(f"The input {tensor.name!r} is missing from the argument list.")
    return definition
