"""Turn a loop program into a PrimFunc made of blocks."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod

import tvm
from tvm import s_tir, tirx

from measure.compiler import SPELT_OUT
from searchpolicy.ir.definition.affine import element_step
from searchpolicy.ir.definition.expr import (
    ONE,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    View,
    free_vars,
    is_sized,
    loads,
    walk,
)
from searchpolicy.ir.schedule.loops import (
    PARALLEL,
    PLAIN,
    UNROLL,
    VECTORIZE,
    product,
)

from .arithmetic import Dialect, Node
from .embedding import keeping_nan, with_buffers
from .expressions import ExpressionWriter, integer
from .statements import (
    Address,
    Embedded,
    For,
    If,
    Intrinsic,
    Scope,
    Statement,
    Store,
    stores,
)
from .storage import is_on_stack
from .temporaries import Temporary, with_temporaries

_LOOP_KINDS = {
    PLAIN: tirx.ForKind.SERIAL,
    UNROLL: tirx.ForKind.UNROLLED,
    VECTORIZE: tirx.ForKind.VECTORIZED,
    PARALLEL: tirx.ForKind.PARALLEL,
}
_ANY_LENGTH = 2**31 - 1


class TirWriter:
    """Writes a loop program as TIR. A subclass adds the statements that only its device has."""

    def __init__(self, dialect: Dialect, wide: bool, spelt_out: bool = False) -> None:
        self.dialect, self.index_type = dialect, "int64" if wide else "int32"
        self.spelt_out = spelt_out  # See `measure.compiler.SPELT_OUT`.
        self.lanes: tuple[Var, ...] = ()  # Of the vector loop that is being written.
        self.buffers: dict[Tensor, tirx.Buffer] = {}
        self.values: dict[Var, Node] = {}
        self.dimensions: dict[Expr, tirx.Var] = {}  # Bounds that TVM reads from a call's shapes.
        self.names: Counter[str] = Counter()
        self.read: dict[Tensor, None] = {}
        self.written: dict[Tensor, None] = {}
        self.expressions = ExpressionWriter(self)
        self.index, self.expr = self.expressions.index, self.expressions.value

    def prim_func(self, program: Scope, arguments: Sequence[Tensor]) -> tirx.PrimFunc:
        return self.function(self.parameters(arguments), self.program(program, "root"))

    def function(self, params: list[tirx.Buffer], body: tirx.Stmt) -> tirx.PrimFunc:
        attrs = {"global_symbol": "main", "s_tir": True, "tirx.noalias": True}
        if self.spelt_out:
            attrs[SPELT_OUT] = True
        return tirx.PrimFunc(params, body, attrs=tvm.ir.make_node("ir.DictAttrs", **attrs))

    def parameters(self, arguments: Sequence[Tensor]) -> list[tirx.Buffer]:
        return [self.declare(t, self.dialect.alignment(t.dtype)) for t in arguments]

    def integer(self, value: int) -> Node:
        return integer(self.index_type, value)

    def declare(self, tensor: Tensor, alignment: int = 64) -> tirx.Buffer:
        shape = [self.integer(size) for size in _declared_shape(tensor)]
        for dim, bound in enumerate(tensor.bounds if is_sized(*tensor.bounds) else ()):
            if bound and bound in self.dimensions:
                shape[dim] = self.dimensions[bound]
            elif bound:
                shape[dim] = tvm.sym.Analyzer().simplify(self.index(bound))
        name = identifier(tensor.name)
        self.buffers[tensor] = tirx.decl_buffer(
            shape, tensor.dtype, name, scope=tensor.scope, data_alignment=alignment
        )
        return self.buffers[tensor]

    def block_name(self, name: str) -> str:
        self.names[name] += 1
        return name if self.names[name] == 1 else f"{name}_{self.names[name]}"

    def statement(self, stmt: Statement) -> tirx.Stmt:
        if isinstance(stmt, Store):
            return self.store(stmt)
        if isinstance(stmt, For):
            return self.loop(stmt)
        if isinstance(stmt, Intrinsic):
            return self.intrinsic(stmt)
        if isinstance(stmt, Embedded):
            buffers = [self.buffers[tensor] for tensor in stmt.inputs + stmt.outputs]
            body = keeping_nan(self.embedded(stmt, buffers), self.dialect)
            return self.opaque_block(stmt.name, body, list(stmt.inputs), list(stmt.outputs))
        if isinstance(stmt, If):
            otherwise = self.statement(stmt.otherwise) if stmt.otherwise else None
            return tirx.IfThenElse(self.expr(stmt.condition), self.statement(stmt.then), otherwise)
        assert isinstance(stmt, Scope)
        if stmt.buffers:
            return self.scope(stmt, f"{stmt.buffers[0].name}_scope")
        return _sequence(map(self.statement, stmt.body))

    def embedded(self, code: Embedded, buffers: list[tirx.Buffer]) -> tirx.Stmt:
        return with_buffers(code.func, buffers)

    def program(self, program: Scope, name: str) -> tirx.Stmt:
        return self.scope(replace(program, body=tuple(map(with_temporaries, program.body))), name)

    def scope(self, scope: Scope, name: str) -> tirx.Stmt:
        declared = {tensor: self.declare(tensor) for tensor in scope.buffers}
        buffers, allocations = list(declared.values()), []
        # In a block, TVM would move each buffer as far in as it can.
        if self.spelt_out or any(isinstance(t, Temporary) for t in declared):
            buffers, allocations = [], [_allocation(*pair) for pair in declared.items()]
        # TVM widens a bfloat16 buffer whose address is not taken, and misses our reads of it.
        allocations += [
            tirx.Evaluate(buffer.data)
            for tensor, buffer in declared.items()
            if tensor.dtype == "bfloat16" and self.dialect.widens_bfloat16
        ]
        outer_read, outer_written = self.read, self.written
        self.read, self.written = {}, {}
        name = self.block_name(name)
        body = _sequence([*allocations, *map(self.statement, scope.body)])
        reads, writes = (
            [self.whole(t) for t in used if t not in scope.buffers and name != "root"]
            for used in (self.read, self.written)
        )
        for tensor in scope.buffers:
            self.read.pop(tensor, None)
            self.written.pop(tensor, None)
        self.read, self.written = outer_read | self.read, outer_written | self.written
        block = s_tir.SBlock([], reads, writes, name, body, alloc_buffers=buffers)
        return s_tir.SBlockRealize([], True, block)

    def counter(self, loop: For) -> tirx.Var:
        return tirx.Var(identifier("_".join(piece.name for piece in loop.pieces)), self.index_type)

    def enter(self, loop: For, var: tirx.Var) -> Node:
        """Give the loop's pieces their values in terms of `var`. Returns the loop's length."""
        extents = [dict(loop.stops).get(piece, Const(piece.extent)) for piece in loop.pieces]
        stop = self.index(loop.stop or product(extents))
        for n, piece in enumerate(loop.pieces):
            below = product(extents[n + 1 :])
            digit = var if below == ONE else var // self.index(below)
            self.values[piece] = digit % self.index(extents[n]) if n else digit
        return stop

    def loop(self, loop: For) -> tirx.Stmt:
        var = self.counter(loop)
        stop = self.enter(loop, var)
        annotations = None
        if loop.max_unroll:
            annotations = {
                "pragma_auto_unroll_max_step": tirx.IntImm("int32", loop.max_unroll),
                "pragma_unroll_explicit": tirx.IntImm(
                    "int32", int(self.dialect.unrolls_explicitly)
                ),
            }
        outer_lanes = self.lanes
        self.lanes = loop.pieces if loop.annotation == VECTORIZE else outer_lanes
        body, self.lanes = self.statement(loop.body), outer_lanes
        kind = loop.annotation
        if kind == VECTORIZE and not _has_vector_form(loop):
            kind = PLAIN
        return tirx.For(var, self.integer(0), stop, _LOOP_KINDS[kind], body, None, annotations)

    def intrinsic(self, call: Intrinsic) -> tirx.Stmt:
        args, used = [], []
        for arg in call.args:
            if isinstance(arg, Tensor):
                used.append(arg)
                args.append(self.buffers[arg].data)
            elif isinstance(arg, Address):
                tensor = arg.element.tensor
                used.append(tensor)
                indices = map(self.index, arg.element.indices)
                offset = sum(map(operator.mul, indices, self.strides(tensor)))
                buffer = self.buffers[tensor]
                if tensor.dtype == "bfloat16" and self.dialect.widens_bfloat16:
                    # TVM would give the pointer and its buffer different types.
                    args.append(tirx.handle_add_byte_offset(buffer.data, offset * 2))
                else:
                    args.append(buffer.access_ptr("w" if arg.writes else "r", offset=offset))
            else:
                args.append(self.expr(arg))
        body = tirx.Evaluate(tirx.call_intrin("void", f"tirx.{call.name}", *args))
        return self.opaque_block(call.name, body, used, used)

    def strides(self, tensor: Tensor) -> Sequence[Node | int]:
        if not is_sized(*tensor.bounds):
            return tensor.strides
        shape = [*self.buffers[tensor].shape]
        return [prod(shape[dim + 1 :]) for dim in range(len(shape))]

    def opaque_block(
        self, name: str, body: tirx.Stmt, read: list[Tensor], written: list[Tensor]
    ) -> tirx.Stmt:
        self.read |= dict.fromkeys(read)
        self.written |= dict.fromkeys(written)
        reads, writes = (list(map(self.whole, dict.fromkeys(ts))) for ts in (read, written))
        block = s_tir.SBlock([], reads, writes, self.block_name(name), body)
        return s_tir.SBlockRealize([], True, block)

    def store(self, store: Store) -> tirx.Stmt:
        used = free_vars(*store.targets, *store.values)
        outer = self.values
        pieces = [piece for piece in outer if piece in used]
        self.values = {p: tirx.Var(f"v_{identifier(p.name)}", self.index_type) for p in pieces}
        iter_vars = [
            tirx.IterVar(
                _from_zero(self.index_type, _ANY_LENGTH if piece.varies else piece.extent),
                var,
                tirx.IterVar.CommReduce if piece in store.reducing else tirx.IterVar.DataPar,
            )
            for piece, var in self.values.items()
        ]
        pairs = zip(store.values, store.targets, strict=True)
        body, values = [], [self.expressions.stored(value, at.tensor) for value, at in pairs]
        if len(values) > 1:
            names = [tirx.Var(f"result{n}", value.dtype) for n, value in enumerate(store.values)]
            body, values = list(map(tirx.Bind, names, values)), names
        for target, value in zip(store.targets, values, strict=True):
            self.written[target.tensor] = None
            body.append(tirx.BufferStore(self.buffers[target.tensor], value, self.indices(target)))
        reads = [self.point(load) for load in loads(*store.values)]
        writes = [self.point(target) for target in store.targets]
        block = s_tir.SBlock(iter_vars, reads, writes, self.block_name(store.name), _sequence(body))
        self.values = outer
        return s_tir.SBlockRealize([outer[piece] for piece in pieces], True, block)

    def range(self, start: Node, extent: int) -> tvm.ir.Range:
        return tvm.ir.Range.from_min_extent(start, self.integer(extent))

    def whole(self, tensor: Tensor) -> tvm.ir.TensorRegion:
        shape = self.buffers[tensor].shape
        ranges = [tvm.ir.Range.from_min_extent(self.integer(0), size) for size in shape]
        return tirx.BufferRegion(self.buffers[tensor], ranges)

    def point(self, load: Load) -> tvm.ir.TensorRegion:
        is_data = any(map(self.expressions.is_data, load.indices))
        if is_data or _declared_shape(load.tensor) != load.tensor.shape:
            return self.whole(load.tensor)
        ranges = [self.range(index, 1) for index in self.indices(load)]
        return tirx.BufferRegion(self.buffers[load.tensor], ranges)

    def indices(self, load: Load) -> list[Node]:
        """A load's indices. A view's last one runs on past the end of its argument's rows."""
        indices = [self.index(index) for index in load.indices]
        merged = len(_declared_shape(load.tensor)) - len(indices)
        return [*indices[:-1], *[self.integer(0)] * merged, *indices[-1:]]

    def load(self, load: Load) -> Node:
        self.read[load.tensor] = None
        return tirx.BufferLoad(self.buffers[load.tensor], self.indices(load))


@lru_cache(maxsize=1024)
def _from_zero(dtype: str, extent: int) -> tvm.ir.Range:
    return tvm.ir.Range.from_min_extent(integer(dtype, 0), integer(dtype, extent))


def _allocation(tensor: Tensor, buffer: tirx.Buffer) -> tirx.Stmt:
    """Allocate on the stack what fits. TVM would take even a register tile from its heap."""
    on_stack = tirx.IntImm("bool", is_on_stack(tensor))
    return tirx.AllocBuffer(buffer, annotations={"disable_lower_builtin": on_stack})


def _declared_shape(tensor: Tensor) -> tuple[int, ...]:
    return tensor.base.shape if isinstance(tensor, View) and tensor.base else tensor.shape


def _has_vector_form(loop: For) -> bool:
    """Whether TVM can compile the loop as a vector. If not, LLVM may still vectorise it."""
    if any(_may_broadcast_bfloat16(store, loop) for store in stores(loop)):
        return False
    for node in walk(*(e for store in stores(loop) for e in (*store.targets, *store.values))):
        if isinstance(node, Load) and (
            node.dtype == "bool" or (node.dtype == "bfloat16" and len(loop.pieces) > 1)
        ):
            return False
    return True


def _may_broadcast_bfloat16(store: Store, loop: For) -> bool:
    """Whether all lanes may get one value."""
    target = store.targets[0]
    if target.dtype != "bfloat16":
        return False
    if isinstance(value := store.values[0], Const) and value.value == 0:
        return element_step(target, loop.pieces[-1]) != 1
    return not free_vars(*loads(*store.values)).intersection(loop.pieces)


def _sequence(statements: Iterable[tirx.Stmt]) -> tirx.Stmt:
    flat = [part for stmt in statements for part in tirx.stmt_list(stmt)]
    if not flat:
        return tirx.Evaluate(0)
    return tirx.SeqStmt(flat) if len(flat) > 1 else flat[0]


def identifier(name: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else "_" for c in name).rstrip("_") or "unit"
