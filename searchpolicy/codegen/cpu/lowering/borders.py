"""A version of a register tile's straight code for when no read falls in the padding.

unroll x.1: T += (A[x + r - 1] if 1 <= x + r < 57 else 0)    ->    if all of x.1 pass:
                                                                     unroll x.1: T += A[x + r - 1]
                                                                   else: as before
"""

from __future__ import annotations

from collections.abc import Sequence

from searchpolicy.codegen.lowering.guards import certain, holds
from searchpolicy.codegen.lowering.statements import If, Statement
from searchpolicy.ir.definition.affine import conjuncts, slack_of
from searchpolicy.ir.definition.expr import Expr, Var, free_vars, is_op, rewrite, substitute
from searchpolicy.ir.schedule.bounds import StageBounds

from .peeling import at


def with_interior(
    body: Statement,
    tests: Sequence[Expr],
    bounds: StageBounds,
    values: dict[Var, Expr],
    straight: set[Var],
) -> Statement:
    """`body` in two versions. It makes the `tests` at `values`, in the loops over `straight`."""
    placed = {substitute(test, values) for test in tests}

    def passed(node: Expr) -> Expr:
        return node.args[1] if is_op(node, "if_then_else") and node.args[0] in placed else node

    parts = (part for test in tests for part in conjuncts(substitute(test, bounds.values)))
    slacks = [slack for slack in map(slack_of, parts) if slack]
    # Where an overhanging row repeats the last real one, it is tested at that one's index.
    tested = free_vars(*placed)
    slacks += [g.slack for g in bounds.guards if g.spatial and g.slack.variables() & tested]
    needed = [s for s in dict.fromkeys(certain(slacks, straight)) if not s.never_negative()]
    if any(not slack.terms for slack in needed):
        return body
    inside = at(body, {}, lambda expr: rewrite(expr, passed))
    return If(holds(needed), inside, body) if needed else inside
