"""Tests for loops whose tiles may overhang, each as far out and as cheap as it can be.

A *slack* is a sum of loop variables that is negative just where an iteration is past an edge.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from searchpolicy.ir.definition.affine import Affine, Span, conjuncts, slack_of, span
from searchpolicy.ir.definition.expr import (
    ONE,
    ZERO,
    Apply,
    Const,
    Expr,
    Var,
    all_of,
    compare,
    index_op,
    is_sized,
    loads,
    rewrite,
)
from searchpolicy.ir.schedule.loops import PARALLEL, PLAIN, VECTORIZE

from .statements import For, If, Statement, Store


def holds(slacks: Sequence[Affine]) -> Expr:
    """The condition that no slack is negative."""
    return all_of([compare("le", ZERO, slack.expr()) for slack in slacks])


def guarded(slacks: Sequence[Affine], body: Statement) -> Statement:
    return If(holds(slacks), body) if slacks else body


def or_zero(slacks: Sequence[Affine], value: Expr) -> Expr:
    """`value` where no slack is negative. Elsewhere it is not evaluated, and 0 takes its place."""
    if not slacks:
        return value
    return Apply("if_then_else", (holds(slacks), value, Const(0, value.dtype)), value.dtype)


def _span(slack: Affine, inner: set[Var]) -> Span | None:
    """The slack's span. Data that it reads count as fixed, unless the `inner` loops pick them."""
    data = Affine(tuple(term for term in slack.terms if loads(term[0])))
    part = None if data.variables() & inner else span(slack - data, inner)
    return part and Span(part.base + data, part.extent)


def possible(slacks: Sequence[Affine], inner: set[Var]) -> list[Affine]:
    """What must hold for any iteration of the `inner` loops to be real."""
    spans = (_span(slack, inner) for slack in slacks)
    return [part.last for part in spans if part and not part.last.never_negative()]


def certain(slacks: Sequence[Affine], inner: set[Var]) -> list[Affine]:
    """What suffices for every iteration of the `inner` loops to be real."""
    spans = (_span(slack, inner) for slack in slacks)
    return [part.base if part else Affine((), -1) for part in spans]


def guarded_loop(loop: For, slacks: Sequence[Affine], inner: set[Var]) -> Statement:
    """`loop`, less the iterations in which no run of the `inner` loops meets `slacks`."""
    pieces = set(loop.pieces)
    needed = possible([slack for slack in slacks if slack.variables() & pieces], inner)
    if not needed:
        return loop
    if loop.annotation == PARALLEL or (len(loop.pieces) > 1 and loop.annotation == PLAIN):
        # Threads share out a loop by its length, so that must not count the tiles past a size.
        loop = replace(loop, stops=tuple(run_time_stops(loop.pieces, needed).items()))
    if len(loop.pieces) > 1 or loop.masks or loop.annotation not in (PLAIN, VECTORIZE):
        return replace(loop, body=guarded(needed, loop.body))
    (var,) = loop.pieces
    stop: Expr = loop.stop or Const(var.extent)
    tested = []
    for slack in needed:
        if slack.is_linear_in(var) and slack.factor(var) < 0:
            last = slack.at(var, 0).divide(-slack.factor(var))[0]
            stop = index_op("min", stop, (last + 1).expr())
        else:
            tested.append(slack)
    partial = replace(loop, body=guarded(tested, loop.body), annotation=PLAIN, stop=stop)
    return If(holds(certain(needed, pieces)), loop, partial) if loop.annotation else partial


def run_time_stops(pieces: Sequence[Var], slacks: Sequence[Affine]) -> dict[Var, Expr]:
    """How far each piece has to run, where the sizes of a call cut it short."""
    stops: dict[Var, Expr] = {}
    for slack in (slack for slack in slacks if is_sized(slack.expr())):
        for piece in pieces:
            for relaxed in possible([slack], set(pieces) - {piece}):
                if relaxed.is_linear_in(piece) and relaxed.factor(piece) < 0:
                    count = (relaxed.at(piece, 0).divide(-relaxed.factor(piece))[0] + 1).expr()
                    stops[piece] = index_op("min", count, stops.get(piece, Const(piece.extent)))
    return {piece: index_op("max", stop, ONE) for piece, stop in stops.items()}


def guarded_nest(loops: Sequence[For], slacks: Sequence[Affine], body: Statement) -> Statement:
    """`body` inside `loops`, which are given outermost first, wherever `slacks` allow."""
    inner: set[Var] = set()
    for loop in reversed(loops):
        body = guarded_loop(replace(loop, body=body), slacks, inner)
        inner = inner | set(loop.pieces)
    return body


def specialised(loop: For) -> Statement:
    """Give a vector loop a fast version for when no lane is clamped or takes a padding branch.

    Without it, a clamped index loads lane by lane and a branch on the index is not vectorised.
    """
    store = loop.body
    if loop.annotation != VECTORIZE or len(loop.pieces) != 1 or not isinstance(store, Store):
        return loop
    (lane,) = loop.pieces
    assumed: list[Affine] = []

    def assume(slack: Affine | None) -> bool:
        if slack is None or not slack.factor(lane) or not slack.is_linear_in(lane):
            return False
        assumed.append(slack)
        return True

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Apply):
            return node
        if node.op in ("min", "max") and (
            isinstance(node.args[1], Const) or is_sized(node.args[1])
        ):
            keeps_first = compare("le" if node.op == "min" else "ge", *node.args)
            return node.args[0] if assume(slack_of(keeps_first)) else node
        if node.op == "if_then_else":
            rest = [part for part in conjuncts(node.args[0]) if not assume(slack_of(part))]
            return replace(node, args=(all_of(rest), *node.args[1:])) if rest else node.args[1]
        return node

    fast = replace(loop, body=replace(store, values=tuple(rewrite(v, rule) for v in store.values)))
    tests = [slack for slack in certain(assumed, {lane}) if not slack.never_negative()]
    if not tests:
        return fast
    return If(holds(list(dict.fromkeys(tests))), fast, replace(loop, annotation=PLAIN))
