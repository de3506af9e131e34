"""An operator's definition: a list of ops, each of which defines tensors element by element."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from .expr import Apply, Expr, Load, Tensor, Var, loads, substitute

_REORDERABLE = frozenset({"add", "mul", "min", "max", "and", "or", "bitand", "bitor", "bitxor"})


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
        if len(self.results) > 1 or not isinstance(result, Apply) or result.op not in _REORDERABLE:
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
class Op:
    """`outputs[axes] = body`, or the reduction of `body` over `reduce_axes`. No body: an input."""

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

    @property
    def is_placeholder(self) -> bool:
        return not self.body

    @property
    def keeps_order(self) -> bool:
        """Whether the result depends on the order in which terms are reduced."""
        return self.reducer is not None and self.reducer.kind is None

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.body + ((self.where,) if self.where else ()) + self.init

    @cached_property
    def reads(self) -> list[Load]:
        return loads(*self.expressions)

    @property
    def input_tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(read.tensor for read in self.reads))

    # te's spellings, so that custom rules can treat inserted stages like the others.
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
            where=self.where and change(self.where),
            init=tuple(map(change, self.init)),
        )

    def value_at(self, load: Load) -> Expr:
        """The element that `load` reads from this op, which must not reduce."""
        body = self.body[self.outputs.index(load.tensor)]
        return substitute(body, dict(zip(self.axes, load.indices, strict=True)))


@dataclass(frozen=True, eq=False)
class Definition:
    """The ops in stage order, and the kernel's parameters in call order."""

    ops: tuple[Op, ...]
    arguments: tuple[Tensor, ...]
    original: Definition | None = None  # As the user gave it, if its axes have been merged since.

    @cached_property
    def producer(self) -> dict[Tensor, Op]:
        return {tensor: op for op in self.ops for tensor in op.outputs}

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self.producer and not self.producer[tensor].is_placeholder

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
    computed = [producer[t] for t in arguments if not producer[t].is_placeholder]
    for op in sorted(computed, key=lambda op: op in read):
        visit(op)
    return Definition(tuple(ordered), arguments)
