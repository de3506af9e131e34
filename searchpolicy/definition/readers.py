"""Read a Definition from te tensors or from a PrimFunc."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import s_tir, te, tirx

from ..errors import DefinitionError
from .expr import (
    Apply,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    free_vars,
    loads,
    replace_loads,
)
from .graph import Definition, Op, Reducer, in_stage_order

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
DTYPES = (
    "float16", "bfloat16", "float32", "float64", "bool",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
)  # fmt: skip
MOST_OPS = 256


def tensor_key(tensor: Any) -> Any:
    """Something to compare a te tensor or a buffer by: `==` raises for tensors of rank 0."""
    return (tensor.op, int(tensor.value_index)) if isinstance(tensor, te.Tensor) else tensor


class _Reader:
    """Converts expressions. `known` maps TVM's tensors and variables to ours."""

    def __init__(self) -> None:
        self.known: dict[Any, Any] = {}
        self.stage = ""

    def refuse(self, what: str) -> DefinitionError:
        return DefinitionError(f"Stage {self.stage!r} cannot be tuned: {what}.")

    def constant(self, size: Any) -> int:
        if not isinstance(size, tirx.IntImm):
            size = tvm.sym.Analyzer().simplify(size)
        if not isinstance(size, tirx.IntImm):
            raise self.refuse(
                f"the size {size} is not a constant. Give it a fixed value; "
                "a reduction can run to its longest and skip terms with where="
            )
        return int(size.value)

    def extent(self, size: Any) -> int:
        extent = self.constant(size)
        if extent < 1:
            raise self.refuse(f"it has a dimension of size {extent}, and sizes must be at least 1")
        return extent

    def tensor(self, source: Any, name: str) -> Tensor:
        if str(source.dtype) not in DTYPES:
            raise self.refuse(f"its type {source.dtype} is not one of {', '.join(DTYPES)}")
        tensor = Tensor(name, tuple(map(self.extent, source.shape)), str(source.dtype))
        self.known[tensor_key(source)] = tensor
        return tensor

    def axis(self, source: Any, name: str) -> Var:
        start, dtype = self.constant(source.dom.min), str(source.var.ty.dtype)
        axis = Var(name, self.extent(source.dom.extent), dtype, start)
        self.known[source.var] = Apply("add", (axis, Const(start, dtype)), dtype) if start else axis
        return axis

    def exprs(self, nodes: Sequence[Any]) -> tuple[Expr, ...]:
        return tuple(self.expr(node) for node in nodes)

    def expr(self, node: Any) -> Expr:
        if isinstance(node, tvm.ir.StringImm):
            return Const(str(node.value), "handle")
        if isinstance(node, tirx.Var):
            if node not in self.known:
                raise self.refuse(f"it uses the free variable {node.name}. Give it a fixed value")
            value: Expr = self.known[node]
            return value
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
            return Apply(name.replace("prim.if_then_else", "if_then_else"), self.exprs(args), dtype)
        if isinstance(node, tirx.Cast):
            return Apply("cast", (self.expr(node.value),), dtype)
        if isinstance(node, tirx.Select):
            branches = (node.condition, node.true_value, node.false_value)
            return Apply("select", self.exprs(branches), dtype)
        if isinstance(node, tirx.Let):
            self.known[node.var] = self.expr(node.value)
            return self.expr(node.body)
        if type(node) not in _OPERATORS:
            raise self.refuse(f"it uses {type(node).__name__}, which is not supported")
        name = _OPERATORS[type(node)]
        return Apply(name, self.exprs([node.a] if name in UNARY_NODES else [node.a, node.b]), dtype)

    def load(self, source: Any, indices: Sequence[Any]) -> Load:
        if tensor_key(source) not in self.known:
            raise self.refuse(f"it reads {source.name}, which is neither an argument nor computed")
        return Load(self.known[tensor_key(source)], self.exprs(indices))


def _plain(attrs: Any) -> dict[str, Any]:
    """Attributes as Python values; a tensor becomes its name."""

    def convert(value: Any) -> Any:
        if isinstance(value, str):
            return str(value)
        if isinstance(value, Sequence):
            return [convert(item) for item in value]
        if isinstance(value, int | float):
            return value
        return str(value.name) if hasattr(value, "name") else getattr(value, "value", None)

    return {str(key): convert(value) for key, value in attrs.items()}


def read_tensors(tensors: Sequence[te.Tensor]) -> tuple[Definition, list[te.Operation]]:
    """The definition, and the te op behind each of its ops."""
    reader = _Reader()
    ops: dict[te.Operation, Op] = {}
    seen: set[te.Operation] = set()

    def visit(source: te.Operation) -> None:
        if source not in seen:
            seen.add(source)
            _check_count(len(seen))
            for tensor in source.input_tensors:
                visit(tensor.op)
            ops[source] = _read_te_op(reader, source)

    for tensor in tensors:
        visit(tensor.op)
    arguments = tuple(reader.known[tensor_key(tensor)] for tensor in tensors)
    definition = _finish(list(ops.values()), arguments)
    source_of = {op: source for source, op in ops.items()}
    return definition, [source_of[op] for op in definition.ops]


def _read_te_op(reader: _Reader, source: te.Operation) -> Op:
    reader.stage = name = str(source.name)
    if not isinstance(source, te.PlaceholderOp | te.ComputeOp):
        raise reader.refuse("only te.placeholder and te.compute are supported")
    count = source.num_outputs
    outputs = tuple(
        reader.tensor(source.output(n), name if count == 1 else f"{name}.v{n}")
        for n in range(count)
    )
    if isinstance(source, te.PlaceholderOp):
        return Op(name, outputs)
    axes = tuple(reader.axis(axis, str(axis.var.name)) for axis in source.axis)
    reduce_axes = tuple(reader.axis(axis, str(axis.var.name)) for axis in source.reduce_axis)
    names = [axis.name for axis in axes + reduce_axes]
    if repeated := [axis for axis in names if names.count(axis) > 1]:
        raise reader.refuse(f"two of its axes are named {repeated[0]!r}. Name them differently")
    attrs, tag, first = _plain(source.attrs), str(source.tag), source.body[0]
    if not isinstance(first, tirx.Reduce):
        return Op(name, outputs, axes, body=reader.exprs(source.body), attrs=attrs, tag=tag)

    combiner = first.combiner
    for var in (*combiner.lhs, *combiner.rhs):
        reader.known[var] = Var(str(var.name), dtype=str(var.ty.dtype))
    reducer = Reducer(
        tuple(reader.known[var] for var in combiner.lhs),
        tuple(reader.known[var] for var in combiner.rhs),
        reader.exprs(combiner.result),
        reader.exprs(combiner.identity_element),
    )
    condition = reader.expr(first.condition)
    where = None if isinstance(condition, Const) and condition.value else condition
    body, init = reader.exprs(first.source), reader.exprs(first.init)
    return Op(name, outputs, axes, reduce_axes, body, reducer, where, init, attrs, tag)


def read_prim_func(func: tirx.PrimFunc) -> Definition:
    """Read an unscheduled function: one nest of serial loops for each block."""
    reader = _Reader()
    reader.stage = "root"
    if not isinstance(func.body, s_tir.SBlockRealize):
        raise reader.refuse("the function is not made of blocks")
    root = func.body.block
    for buffer in (*func.params, *root.alloc_buffers):
        reader.stage = str(buffer.name)
        if not tirx.is_buffer_var(buffer) or len(buffer.strides):
            raise reader.refuse("every parameter must be a compact buffer")
        reader.tensor(buffer, str(buffer.name))
    arguments = tuple(reader.known[buffer] for buffer in func.params)

    ops: list[Op] = []
    written: set[Tensor] = set()
    for loops, realize in _blocks(reader, root.body if root.name_hint == "root" else func.body, ()):
        op = _read_block(reader, loops, realize)
        touched = written.union(*(earlier.input_tensors for earlier in [*ops, op]))
        if touched.intersection(op.outputs):
            raise reader.refuse("it overwrites a buffer that is read or written before it")
        written.update(op.outputs)
        ops.append(op)
        _check_count(len(ops))
    unwritten = dict.fromkeys([*arguments, *(t for op in ops for t in op.input_tensors)])
    inputs = [Op(tensor.name, (tensor,)) for tensor in unwritten if tensor not in written]
    return _finish(inputs + ops, arguments)


def _blocks(
    reader: _Reader, stmt: Any, loops: tuple[Any, ...]
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(stmt, s_tir.SBlockRealize):
        yield loops, stmt
    elif isinstance(stmt, tirx.For):
        yield from _blocks(reader, stmt.body, (*loops, stmt))
    elif isinstance(stmt, tirx.SeqStmt) and not loops:
        for item in stmt.seq:
            yield from _blocks(reader, item, ())
    else:
        reader.stage = "root"
        raise reader.refuse("each block needs a loop nest of its own, with nothing else in it")


def _read_block(reader: _Reader, loops: tuple[Any, ...], realize: Any) -> Op:
    block = realize.block
    reader.stage = name = str(block.name_hint)
    order = {loop.loop_var: n for n, loop in enumerate(loops)}
    unbound = {loop.loop_var: loop for loop in loops}
    spatial: list[Var] = []
    reducing: dict[int, Var] = {}
    for var, value in zip(block.iter_vars, realize.iter_values, strict=True):
        loop = unbound.pop(value, None)
        axis = reader.axis(var, str(loop.loop_var.name) if loop else str(var.var.name))
        covered = (reader.constant(loop.min), reader.extent(loop.extent)) if loop else (0, 1)
        if covered != (axis.start, axis.extent) or not (loop or isinstance(value, tirx.IntImm)):
            raise reader.refuse("it is already scheduled. Pass the function as it was defined")
        if var.iter_type == tirx.IterVar.CommReduce:
            reducing[order.get(value, -1 - len(reducing))] = axis
        else:
            spatial.append(axis)
    if any(reader.extent(loop.extent) > 1 for loop in unbound.values()):
        raise reader.refuse("one of its loops is not an axis of the block")
    if not isinstance(realize.predicate, tirx.IntImm) or not realize.predicate.value:
        raise reader.refuse("it has a predicate")

    written = {index for store in _stores(reader, block.body) for index in store.indices}
    for var in block.iter_vars:
        axis = reader.known[var.var]
        if axis in spatial and axis.extent == 1 and axis not in written:
            reader.known[var.var] = Const(0, axis.dtype)
    stores = _stores(reader, block.body)
    indices = next(iter(stores)).indices
    axes = _output_axes(reader, list(stores), spatial)
    outputs, attrs = tuple(store.tensor for store in stores), _plain(block.annotations)
    if not reducing:
        return Op(name, outputs, axes, body=tuple(stores.values()), attrs=attrs)
    reduce_axes = tuple(reducing[position] for position in sorted(reducing))
    starts = _stores(reader, block.init) if block.init else {}
    if set(starts) != set(stores):
        raise reader.refuse("a reduction needs an init for each of its outputs")
    totals: dict[Load, Var] = {Load(t, indices): Var("total", dtype=t.dtype) for t in outputs}
    terms: dict[Expr, Var] = {}
    results = tuple(
        _lift_terms(reader, replace_loads(value, totals), set(totals.values()), terms)
        for value in stores.values()
    )
    start = tuple(starts[store] for store in stores)
    constant = all(isinstance(value, Const) for value in start)
    if not terms:
        raise reader.refuse("its reduction takes in no terms")
    reducer = Reducer(tuple(totals.values()), tuple(terms.values()), results, start)
    init = () if constant else start
    return Op(name, outputs, axes, reduce_axes, tuple(terms), reducer, None, init, attrs)


def _stores(reader: _Reader, body: Any) -> dict[Load, Expr]:
    stores: dict[Load, Expr] = {}
    for stmt in tirx.stmt_list(body):
        if isinstance(stmt, tirx.Bind) and not stores:
            reader.known[stmt.var] = reader.expr(stmt.value)
        elif isinstance(stmt, tirx.BufferStore):
            value = reader.expr(stmt.value)
            if not isinstance(stmt.value, tirx.Var) and stores.keys() & loads(value):
                raise reader.refuse("one of its stores reads the result of another")
            stores[reader.load(stmt.buffer, stmt.indices)] = value
        else:
            raise reader.refuse(f"its body has a {type(stmt).__name__} statement")
    return stores


def _output_axes(reader: _Reader, stores: list[Load], spatial: list[Var]) -> tuple[Var, ...]:
    first = stores[0]
    axes = tuple(
        index if isinstance(index, Var) else Var(f"ax{dim}", int(getattr(index, "value", 1) == 0))
        for dim, index in enumerate(first.indices)
    )
    if (
        len(set(axes)) < len(axes)
        or any(axis.extent > 1 for axis in set(axes) ^ set(spatial))
        or any(store.indices != first.indices for store in stores)
        or any(store.tensor.shape != tuple(axis.extent for axis in axes) for store in stores)
    ):
        raise reader.refuse("it must write each element of its output once, at its own axes")
    return axes


def _lift_terms(reader: _Reader, update: Expr, totals: set[Var], terms: dict[Expr, Var]) -> Expr:
    """Replace the largest parts of `update` that do not use the running totals by variables."""
    if not free_vars(update) & totals:
        return terms.setdefault(update, Var("term", dtype=update.dtype))
    if isinstance(update, Load):
        raise reader.refuse("it uses its own running result as an index")
    if not isinstance(update, Apply):
        return update
    args = tuple(_lift_terms(reader, arg, totals, terms) for arg in update.args)
    return Apply(update.op, args, update.dtype)


def _check_count(ops: int) -> None:
    if ops > MOST_OPS:
        raise DefinitionError(f"The definition has more than {MOST_OPS} stages. Tune it in parts.")


def _finish(ops: list[Op], arguments: tuple[Tensor, ...]) -> Definition:
    if repeated := [tensor for tensor in arguments if arguments.count(tensor) > 1]:
        raise DefinitionError(f"The tensor {repeated[0].name!r} is in the argument list twice.")
    definition = in_stage_order(ops, arguments)
    if not definition.outputs:
        raise DefinitionError("No argument is computed. List the outputs after the inputs.")
    consumed = {tensor for op in definition.ops for tensor in op.input_tensors}
    for tensor in consumed - set(arguments):
        if not definition.is_output(tensor):
            raise DefinitionError(f"The input {tensor.name!r} is missing from the argument list.")
    return definition
