"""Peel the iterations at the edges off a loop of vectors, so that the others need no tests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

from searchpolicy.codegen.lowering.statements import (
    NOTHING,
    Address,
    Dot,
    For,
    If,
    Intrinsic,
    Scope,
    Statement,
    Store,
    with_parts,
)
from searchpolicy.ir.definition.affine import Affine, conjuncts, slack_of
from searchpolicy.ir.definition.expr import Apply, Const, Expr, Load, Var, rewrite, substitute, walk
from searchpolicy.ir.schedule.loops import PLAIN, UNROLL

TRUE, FALSE = Const(1, "bool"), Const(0, "bool")
_MOST_PEELED = 2  # At each end of a loop that is not unrolled anyway.
_MOST_STRETCHES = 64


def decided(
    expr: Expr, limits_of: Callable[[Affine], tuple[int, int] | None] = Affine.limits
) -> Expr:
    """`expr`, less the tests of indices whose outcome the loops' extents decide."""

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Apply):
            return node
        if (slack := slack_of(node)) and (limits := limits_of(slack)):
            return TRUE if limits[0] >= 0 else FALSE if limits[1] < 0 else node
        if node.op == "and" and (known := [a for a in node.args if isinstance(a, Const)]):
            return node.args[node.args[0] is known[0]] if known[0].value else FALSE
        if node.op == "if_then_else" and isinstance(node.args[0], Const):
            return node.args[1 if node.args[0].value else 2]
        return node

    return rewrite(expr, rule)


def at(
    statement: Statement, values: Mapping[Var, Expr], simplify: Callable[[Expr], Expr] = decided
) -> Statement:
    """Straight code, with `values` in place of its variables."""

    def change(expr: Expr) -> Expr:
        return simplify(substitute(expr, values))

    def moved(load: Load) -> Load:
        return Load(load.tensor, tuple(map(change, load.indices)))

    if isinstance(statement, Store):
        return replace(
            statement,
            targets=tuple(map(moved, statement.targets)),
            values=tuple(map(change, statement.values)),
            ahead=tuple(replace(a, element=moved(a.element)) for a in statement.ahead),
        )
    if isinstance(statement, Dot):
        return replace(statement, target=moved(statement.target), vector=moved(statement.vector))
    if isinstance(statement, Intrinsic):
        args = (
            replace(arg, element=moved(arg.element)) if isinstance(arg, Address) else arg
            for arg in statement.args
        )
        return replace(statement, args=tuple(args))
    inner = with_parts(statement, lambda part: at(part, values, simplify))
    if isinstance(inner, For):
        stops = tuple((piece, change(stop)) for piece, stop in inner.stops)
        return replace(inner, stop=change(inner.stop) if inner.stop else None, stops=stops)
    if not isinstance(inner, If):
        return inner
    condition = change(inner.condition)
    if isinstance(condition, Const):
        return inner.then if condition.value else inner.otherwise or NOTHING
    return replace(inner, condition=condition)


def tests_in(statement: Statement) -> Iterator[Affine]:
    """The comparisons of indices that a store, or the usual value of a branch, depends on."""
    conditions: list[Expr] = []
    while isinstance(statement, If):
        conditions.append(statement.condition)
        statement = statement.then
    if isinstance(statement, Store):
        nodes = walk(*statement.values)
        conditions += [n.args[0] for n in nodes if isinstance(n, Apply) and n.op == "if_then_else"]
    slacks = (slack_of(part) for condition in conditions for part in conjuncts(condition))
    return (slack for slack in slacks if slack)


def _vector_loop(statement: Statement) -> For | None:
    """The vector loop, if only unrolled loops and tests lie between it and `statement`."""
    if isinstance(statement, If) and not statement.otherwise:
        return _vector_loop(statement.then)
    if isinstance(statement, For) and statement.masks:
        return statement
    if isinstance(statement, For) and statement.annotation == UNROLL:
        return _vector_loop(statement.body)
    return None


def _stretches(var: Var, vector: For) -> list[tuple[range, bool]]:
    """The values of `var`, cut where a test of lanes changes, and whether a part needs its tests.

    In one that does not, each such test passes or fails whatever the other loops' values are.
    """
    mixed = []
    for slack in tests_in(vector.body):
        step = slack.factor(var)
        if step and slack.factor(vector.pieces[0]) and slack.is_linear_in(var):
            if limits := slack.at(var, 0).limits():
                low, high = limits
                if step > 0:
                    mixed.append(range(-(high // step), -(low // step)))
                else:
                    mixed.append(range(low // -step + 1, high // -step + 1))
    ends = {min(max(end, 0), var.extent) for part in mixed for end in (part.start, part.stop)}
    parts = (range(*pair) for pair in pairwise(sorted({0, *ends, var.extent})))
    return [(part, any(part.start in each for each in mixed)) for part in parts]


def peeled(statement: Statement) -> Statement:
    """`statement`, with the iterations whose lanes need tests taken out of their loops.

    for j.0 (5): vectorize j.1: if j < 70      ->    for j.0 (4): vectorize j.1
                                                     vectorize j.1: if j.1 < 6

    So a concatenation gets a loop for each of its sources.
    """
    loop, vector = statement, None
    if isinstance(loop, For) and loop.annotation in (PLAIN, UNROLL) and not loop.stop:
        vector = _vector_loop(loop.body)
    if not isinstance(loop, For) or vector is None or len(loop.pieces) != 1:
        return with_parts(statement, peeled)
    (var,) = loop.pieces
    stretches = _stretches(var, vector)
    tested = [len(part) for part, is_mixed in stretches if is_mixed]
    is_long = loop.annotation == PLAIN and max(tested, default=0) > _MOST_PEELED
    if is_long or (len(stretches) == 1 and not tested) or len(stretches) > _MOST_STRETCHES:
        return with_parts(statement, peeled)
    parts: list[Statement] = []
    for part, is_mixed in stretches:
        if is_mixed:
            parts += [peeled(at(loop.body, {var: Const(n)})) for n in part]
        else:
            rest = Var(var.name, len(part))
            body = at(loop.body, {var: (Affine.of(rest) + part.start).expr()})
            parts.append(replace(loop, pieces=(rest,), body=peeled(body)))
    return Scope(tuple(parts))
