"""The loop program that a schedule describes, in plain Python."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..definition.expr import Expr, Load, Tensor, Var
from ..schedule.loops import PLAIN


@dataclass(frozen=True)
class Store:
    """Evaluates all `values`, then writes them. It becomes one block called `name`."""

    name: str
    targets: tuple[Load, ...]
    values: tuple[Expr, ...]
    reducing: frozenset[Var] = frozenset()


@dataclass(frozen=True)
class For:
    """One loop over the product of `pieces`, which may end early, at `stop`."""

    pieces: tuple[Var, ...]
    body: Statement
    annotation: int = PLAIN
    stop: Expr | None = None
    max_unroll: int = 0


@dataclass(frozen=True)
class If:
    condition: Expr
    then: Statement
    otherwise: Statement | None = None


@dataclass(frozen=True)
class Scope:
    """Statements in order, and the buffers that live as long as they run."""

    body: tuple[Statement, ...]
    buffers: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Address:
    """Of an element, for an intrinsic that reads or writes from there on."""

    element: Load
    writes: bool = False


@dataclass(frozen=True)
class Intrinsic:
    """A call for its effect. A Tensor among `args` is a buffer of tensor-core fragments."""

    name: str
    args: tuple[Expr | Tensor | Address, ...]


Statement = Store | For | If | Scope | Intrinsic


def stores(statement: Statement | None) -> Iterator[Store]:
    if isinstance(statement, Store):
        yield statement
    elif isinstance(statement, For):
        yield from stores(statement.body)
    elif isinstance(statement, If | Scope):
        inner = (
            statement.body
            if isinstance(statement, Scope)
            else (statement.then, statement.otherwise)
        )
        for part in inner:
            yield from stores(part)
