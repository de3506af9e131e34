"""An operator's definition: a list of ops, each of which defines tensors element by element."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Protocol

from .expr import (
    Apply,
    Expr,
    Load,
    Size,
    Tensor,
    Var,
    children,
    free_vars,
    is_op,
    is_sized,
    loads,
    replace_loads,
    rewrite,
    rewrite_loads,
    substitute,
    tensor_over,
)
from .index_checks import IndexCheck, index_checks, recomputed

if TYPE_CHECKING:
    from tvm import tirx

_REORDERABLE = frozenset({"add", "mul", "min", "max", "and", "or", "bitand", "bitor", "bitxor"})
_MOST_READS = 64


@dataclass(frozen=True)
class Reducer:
    """How a running result (`totals`) takes in the next `terms`."""

    totals: tuple[Var, ...]
    terms: tuple[Var, ...]
    results: tuple[Expr, ...]
    identity: tuple[Expr, ...]

    @property
    def kind(self) -> str | None:
        """The operator's name if terms may be combined in any order, else None."""
        result = self.results[0]
        if len(self.results) > 1 or not is_op(result, *_REORDERABLE):
            return None
        if set(result.args) != {self.totals[0], self.terms[0]}:
            return None
        # A sum that starts from 5 cannot be cut into partial sums that each start from 5.
        neutral = {"add": 0, "bitxor": 0, "mul": 1}.get(result.op)
        start = getattr(self.identity[0], "value", None)
        return result.op if start is not None and neutral in (None, start) else None

    def combine(self, totals: tuple[Expr, ...], terms: tuple[Expr, ...]) -> tuple[Expr, ...]:
        values = dict(zip(self.totals + self.terms, totals + terms, strict=True))
        return tuple(substitute(result, values) for result in self.results)


@dataclass(frozen=True, eq=False)
class Extern:
    """Code that cannot be analysed: a PrimFunc that takes `inputs`, and then its op's outputs."""

    inputs: tuple[Tensor, ...]
    func: tirx.PrimFunc
    digest: str


@dataclass(frozen=True, eq=False)
class Scan:
    """A recurrence: its op's outputs begin with the rows of `firsts`, and `cell` makes the rest.

    The first axis of the cell's ops is time. They read earlier rows of the outputs, and `updates`
    are the tensors that give the new ones.
    """

    inputs: tuple[Tensor, ...]
    firsts: tuple[Tensor, ...]
    cell: tuple[Op, ...]
    updates: tuple[Tensor, ...]


@dataclass(frozen=True)
class Live:
    """Where `slack`, a sum of an op's axes, is negative, its points are dead and may be skipped.

    A dead result is one that nothing depends on, and a dead term adds nothing. If it `is_strict`
    the terms must be skipped, as with `where`. The slack may read whole tensors, its `guards`.
    """

    slack: Expr
    is_strict: bool = False


@dataclass(frozen=True, eq=False)
class Op:
    """One stage's maths: `outputs[axes] = body`, or the reduction of `body` over `reduce_axes`.

    A reduction starts from `init`, if it has one, and takes only the terms for which `where` holds.
    `lengths` says how far each reduce axis that varies runs, in the order of those axes.
    An op with no body has nothing to schedule: it is an input, or `opaque` code that is left alone.
    """

    name: str
    outputs: tuple[Tensor, ...]
    axes: tuple[Var, ...] = ()
    reduce_axes: tuple[Var, ...] = ()
    body: tuple[Expr, ...] = ()
    reducer: Reducer | None = None
    where: Expr | None = None
    init: tuple[Expr, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    tag: str = ""
    lengths: tuple[Expr, ...] = ()
    opaque: Extern | Scan | None = None
    live: tuple[Live, ...] = ()
    # The axis that its last can change places with. One half is then copied from the other.
    mirror: int | None = None

    @staticmethod
    def input(tensor: Tensor) -> Op:
        return Op(tensor.name, (tensor,))

    @staticmethod
    def compute(
        name: str,
        axes: Sequence[Var],
        body: Expr,
        over: Sequence[Var] = (),
        reducer: Reducer | None = None,
        tag: str = "",
    ) -> Op:
        """An op with a new output, as `te.compute` makes one."""
        output = tensor_over(name, axes, body.dtype)
        return Op(name, (output,), tuple(axes), tuple(over), (body,), reducer, tag=tag)

    @property
    def all_axes(self) -> tuple[Var, ...]:
        return self.axes + self.reduce_axes

    @property
    def reduction_size(self) -> int:
        """How many terms each output element takes in: 1 if the op does not reduce."""
        return prod(axis.extent for axis in self.reduce_axes)

    @property
    def reducer_kind(self) -> str | None:
        return self.reducer.kind if self.reducer else None

    @property
    def is_input(self) -> bool:
        return not self.body and not self.opaque

    @property
    def length_of(self) -> dict[Var, Expr]:
        return dict(zip((a for a in self.reduce_axes if a.varies), self.lengths, strict=True))

    @property
    def length_axes(self) -> set[Var]:
        """The axes that some length depends on."""
        return free_vars(*self.lengths)

    @property
    def early_reads(self) -> list[Load]:
        """The reads that are made before the reduction's loops."""
        return loads(*self.init, *self.lengths)

    @property
    def is_placeholder(self) -> bool:
        """Whether it has no loops to schedule: it is an input, or opaque."""
        return not self.body

    @property
    def keeps_order(self) -> bool:
        """Whether the result depends on the order in which terms are reduced."""
        return self.reducer is not None and self.reducer.kind is None

    @property
    def factors(self) -> tuple[Expr, ...]:
        """`(a, b)` if the op is `sum(a * b)` with no `where`, and otherwise empty."""
        if self.reducer_kind == "add" and not self.where and is_op(term := self.body[0], "mul"):
            return term.args
        return ()

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.body + ((self.where,) if self.where else ()) + self.init + self.lengths

    @cached_property
    def reads(self) -> list[Load]:
        """The distinct loads. A position in this list is a step's `read_id`."""
        return loads(*self.expressions)

    @property
    def input_tensors(self) -> list[Tensor]:
        read = self.opaque.inputs if self.opaque else (read.tensor for read in self.reads)
        return list(dict.fromkeys(read))

    @property
    def guards(self) -> list[Tensor]:
        return [read.tensor for read in loads(*(live.slack for live in self.live))]

    @cached_property
    def is_sized(self) -> bool:
        """Whether its axes or its expressions depend on a size that varies at run time."""
        return is_sized(*(axis.bound for axis in self.all_axes), *self.expressions)

    @cached_property
    def uses(self) -> Counter[Tensor]:
        """How often each tensor is named, when the op is written out in full."""
        found: Counter[Tensor] = Counter()
        stack = list(self.expressions)
        while stack:
            node = stack.pop()
            stack += children(node)
            if isinstance(node, Load):
                found[node.tensor] += 1
        return found

    @cached_property
    def depth(self) -> int:
        """The longest chain of operations in its expressions."""
        level, depth = {id(expr): expr for expr in self.expressions}, 0
        while level := {id(a): a for e in level.values() if isinstance(e, Apply) for a in e.args}:
            depth += 1
        return depth

    # te's names, so that custom rules can treat inserted stages like the others.
    @property
    def axis(self) -> tuple[Var, ...]:
        return self.axes

    @property
    def reduce_axis(self) -> tuple[Var, ...]:
        return self.reduce_axes

    def output(self, index: int) -> Tensor:
        return self.outputs[index]

    def with_expressions(self, change: Callable[[Expr], Expr]) -> Op:
        return replace(
            self,
            body=tuple(map(change, self.body)),
            where=change(self.where) if self.where else None,
            init=tuple(map(change, self.init)),
            lengths=tuple(map(change, self.lengths)),
            live=tuple(replace(live, slack=change(live.slack)) for live in self.live),
        )

    def rewritten(self, rule: Callable[[Expr], Expr]) -> Op:
        return self.with_expressions(lambda expr: rewrite(expr, rule))

    def substituted(self, values: Mapping[Var, Expr]) -> Op:
        return self.with_expressions(lambda expr: substitute(expr, values))

    def with_reads(self, replacements: Mapping[Load, Expr]) -> Op:
        """The op with these reads replaced, each as a whole."""
        return self.with_expressions(lambda expr: replace_loads(expr, replacements))

    def with_loads(self, rule: Callable[[Load], Expr]) -> Op:
        return self.with_expressions(lambda expr: rewrite_loads(expr, rule))

    def with_inputs(self, tensors: Mapping[Tensor, Tensor]) -> Op:
        """The op reading other tensors, at the same indices."""
        return self.with_loads(lambda old: Load(tensors.get(old.tensor, old.tensor), old.indices))

    def value_at(self, load: Load) -> Expr:
        """The element that `load` reads from this op, which must not reduce."""
        body = self.body[self.outputs.index(load.tensor)]
        return substitute(body, dict(zip(self.axes, load.indices, strict=True)))


class Interface(Protocol):
    """What the caller of an operator or of a program has to know."""

    @property
    def arguments(self) -> tuple[Tensor, ...]: ...

    def is_output(self, tensor: Tensor) -> bool: ...


@dataclass(frozen=True, eq=False)
class Definition:
    """The ops in stage order, and the kernel's parameters in call order."""

    ops: tuple[Op, ...]
    arguments: tuple[Tensor, ...]
    original: Definition | None = None  # As the user gave it, if a step has rewritten it since.

    @cached_property
    def producer(self) -> dict[Tensor, Op]:
        return {tensor: op for op in self.ops for tensor in op.outputs}

    @cached_property
    def elementwise(self) -> dict[Tensor, Op]:
        return {t: op for t, op in self.producer.items() if op.body and not op.reducer}

    @cached_property
    def _short(self) -> dict[Tensor, Op]:
        """The elementwise stages with few reads when written out. Along a chain, those multiply."""
        reads: dict[Tensor, int] = {}
        for tensor, op in self.elementwise.items():
            count = sum(uses * reads.get(source, 1) for source, uses in op.uses.items())
            if count <= _MOST_READS:
                reads[tensor] = max(count, 1)
        return {tensor: self.elementwise[tensor] for tensor in reads}

    def written_out(self, expr: Expr) -> Expr:
        """`expr` with the bodies of short elementwise stages in place of their reads."""
        return recomputed(expr, self._short)

    @cached_property
    def whole(self) -> frozenset[Tensor]:
        """Tensors needed in full: arguments, mirrored ones, and what opaque code or tests read."""
        read = (tensor for op in self.ops if op.opaque for tensor in op.input_tensors)
        tested = (tensor for check in self.index_checks for tensor in check.tensors)
        guards = (tensor for op in self.ops for tensor in op.guards)
        mirrored = (op.outputs[0] for op in self.ops if op.mirror is not None)
        return frozenset((*self.arguments, *read, *tested, *guards, *mirrored))

    @cached_property
    def sizes(self) -> frozenset[Size]:
        """The sizes that vary at run time, which the arguments' shapes tell."""
        bounds = (bound for tensor in self.arguments for bound in tensor.bounds if bound)
        return frozenset(var for var in free_vars(*bounds) if isinstance(var, Size))

    @cached_property
    def index_checks(self) -> tuple[IndexCheck, ...]:
        return index_checks(self)

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self.producer and not self.producer[tensor].is_input

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.arguments if not self.is_output(tensor)]

    @property
    def outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.arguments if self.is_output(tensor)]


def in_stage_order(ops: list[Op], arguments: tuple[Tensor, ...]) -> Definition:
    """Order `ops` as Ansor does: depth first from the outputs, each op after its inputs."""
    producer = {tensor: op for op in ops for tensor in op.outputs}
    ordered: dict[Op, None] = {}

    def visit(op: Op) -> None:
        if op not in ordered:
            for tensor in op.input_tensors:
                visit(producer[tensor])
            ordered[op] = None

    read = {producer[tensor] for op in ops for tensor in op.input_tensors}
    computed = [producer[t] for t in arguments if not producer[t].is_input]
    for op in sorted(computed, key=lambda op: op in read):
        visit(op)
    return Definition(tuple(ordered), arguments)
