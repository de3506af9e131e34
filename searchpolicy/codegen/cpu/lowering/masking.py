"""Turn the tests inside a vector loop into masks of its lanes.

TVM would run such a loop lane by lane. Here its loads and its store become masked moves to and
from registers, and what is left between them is plain arithmetic, which TVM vectorises.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from searchpolicy.codegen.lowering.guards import certain, holds, or_zero, specialised
from searchpolicy.codegen.lowering.statements import (
    NOTHING,
    For,
    If,
    Move,
    Registers,
    Scope,
    Statement,
    Store,
    stores,
    with_parts,
)
from searchpolicy.ir.definition.affine import (
    WIDE_INTEGERS,
    Affine,
    conjuncts,
    element_step,
    slack_of,
)
from searchpolicy.ir.definition.expr import (
    COMPARISONS,
    DIVISIONS,
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    all_of,
    compare,
    free_vars,
    index_op,
    is_float,
    itemsize,
    loads,
    rewrite,
    walk,
)
from searchpolicy.ir.schedule.loops import PLAIN, VECTORIZE

from .peeling import TRUE, at, tests_in
from .prefetching import prefetches

# Registers this wide come with masks that cost nothing. Narrower ones use them only at edges.
FREE_MASK_BYTES = 64
_UNMASKED_TYPES = ("bool", "bfloat16")


def vector_loop(lane: Var, body: Statement) -> For:
    return For((lane,), body, VECTORIZE, masks=True)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def tolerates_idle_lanes(*exprs: Expr) -> bool:
    """Whether lanes that hold zeros in place of real data can neither trap nor stray."""
    for node in walk(*exprs):
        if isinstance(node, Load) and (node.dtype in _UNMASKED_TYPES or loads(*node.indices)):
            return False
        if isinstance(node, Apply) and node.op in DIVISIONS and not is_float(node.dtype):
            if not isinstance(node.args[1], Const):
                return False
    return True


def zero_unless(
    slacks: Sequence[Affine], expr: Expr, lane: Var, spared: Sequence[Tensor] = ()
) -> Expr:
    """`expr`, with each load that moves with `lane` giving 0 where a slack is negative."""

    def rule(node: Expr) -> Expr:
        moves = isinstance(node, Load) and node.tensor not in spared and lane in free_vars(node)
        return or_zero(slacks, node) if moves else node

    return rewrite(expr, rule) if slacks else expr


def _is_index_test(condition: Expr, lane: Var) -> bool:
    if isinstance(condition, Apply) and condition.op in ("and", "or", "not"):
        return all(_is_index_test(part, lane) for part in condition.args)
    return (
        isinstance(condition, Apply)
        and condition.op in COMPARISONS
        and condition.args[0].dtype in WIDE_INTEGERS
        and not loads(condition)
        and all(Affine.of(side).is_linear_in(lane) for side in condition.args)
    )


def held_inside(load: Load) -> Load:
    """`load`, with each index that could leave the tensor clamped to it."""
    indices = []
    for index, size, bound in zip_longest(load.indices, load.tensor.shape, load.tensor.bounds):
        last = Affine.of(bound or Const(size)) - 1
        held = index if Affine.of(index).never_negative() else index_op("max", index, ZERO)
        fits = (last - Affine.of(index)).never_negative()
        indices.append(held if fits else index_op("min", held, last.expr()))
    return Load(load.tensor, tuple(indices))


class _Unmaskable(Exception):
    """The loop cannot be masked, and must run lane by lane."""

    pass


class _Masker:
    """Rewrites one vector loop."""

    def __init__(self, lane: Var, arguments: Sequence[Tensor]) -> None:
        self._lane, self._arguments = lane, arguments
        self._registers: dict[tuple[Load, tuple[Expr, ...]], Tensor] = {}
        self._before: list[Statement] = []

    def _step(self, load: Load) -> int | None:
        """The load's stride across lanes. In a temporary, TVM lets only the last index move."""
        if load.tensor not in self._arguments and self._lane in free_vars(*load.indices[:-1]):
            return None
        return element_step(load, self._lane)

    def _register(self, like: Load) -> Tensor:
        return Tensor(f"{like.tensor.name}.lanes", (self._lane.extent,), like.dtype, "local")

    def _load(self, load: Load, tests: tuple[Expr, ...]) -> Expr:
        step = self._step(load)
        if isinstance(load.tensor, Registers) or (not tests and step != 2):
            return load
        if step not in (1, 2) and held_inside(load) == load:
            return load
        if (load, tests) not in self._registers:
            register = self._registers[load, tests] = self._register(load)
            if step in (1, 2):
                mask = all_of(list(tests)) if tests else None
                self._before.append(Move(register, load, self._lane, mask, stores=False))
            else:
                # Inside the test, TVM would drop the clamps as needless, and then load all lanes.
                element = Load(register, (self._lane,))
                gather = Store(register.name, (element,), (held_inside(load),))
                self._before.append(For((self._lane,), gather, VECTORIZE))
        return Load(self._registers[load, tests], (self._lane,))

    def _value(self, expr: Expr, tests: tuple[Expr, ...], done: dict[int, Expr]) -> Expr:
        if isinstance(expr, Load):
            return self._load(expr, tests)
        if not isinstance(expr, Apply):
            return expr
        if id(expr) in done:
            return done[id(expr)]
        if expr.op == "if_then_else" and _is_index_test(expr.args[0], self._lane):
            test, then, otherwise = expr.args
            taken = self._value(then, tuple(dict.fromkeys((*tests, test))), {})
            other = self._value(otherwise, (*tests, Apply("not", (test,), "bool")), {})
            new = Apply("select", (test, taken, other), expr.dtype)
        elif expr.op == "if_then_else" and not {*loads(*expr.args[1:])} <= {*loads(expr.args[0])}:
            raise _Unmaskable  # The condition may be all that keeps those loads in range.
        else:
            op = "select" if expr.op == "if_then_else" else expr.op
            new = Apply(op, tuple(self._value(arg, tests, done) for arg in expr.args), expr.dtype)
        done[id(expr)] = new
        return new

    def loop(self, body: Statement) -> Statement:
        lane, tests = self._lane, []
        while isinstance(body, If) and not body.otherwise and _is_index_test(body.condition, lane):
            tests.append(body.condition)
            body = body.then
        if not isinstance(body, Store) or len(body.targets) > 1:
            raise _Unmaskable
        target, value = body.targets[0], body.values[0]
        if not tolerates_idle_lanes(target, value) or (tests and self._step(target) != 1):
            raise _Unmaskable
        value, after = self._value(value, tuple(tests), {}), []
        if tests and isinstance(target.tensor, Registers):
            value = Apply("select", (all_of(tests), value, target), value.dtype)
        elif tests:
            after.append(Move(self._register(target), target, lane, all_of(tests), stores=True))
            target = Load(after[0].register, (lane,))
        compute = For((lane,), replace(body, targets=(target,), values=(value,)), VECTORIZE)
        registers = (*self._registers.values(), *(move.register for move in after))
        return Scope((*self._before, compute, *after), registers)


def _assuming(slacks: Sequence[Affine], body: Statement) -> Statement:
    """`body`, less the tests of these slacks."""

    def change(expr: Expr) -> Expr:
        return rewrite(expr, lambda node: TRUE if slack_of(node) in slacks else node)

    def visit(statement: Statement) -> Statement:
        if isinstance(statement, Store):
            return replace(statement, values=tuple(map(change, statement.values)))
        inner = with_parts(statement, visit)
        return replace(inner, condition=change(inner.condition)) if isinstance(inner, If) else inner

    return at(visit(body), {})


def _shortened(loop: For) -> For:
    """The loop, cut to its first lanes if a fixed number of those are all that store."""
    (lane,), body = loop.pieces, loop.body
    slacks = map(slack_of, conjuncts(body.condition) if isinstance(body, If) else [])
    lasts = [slack.const for slack in slacks if slack and slack.terms == ((lane, -1),)]
    if min(lasts, default=0) < 1:
        return loop
    shorter = Var(lane.name, min(lasts) + 1)
    return replace(loop, pieces=(shorter,), body=at(body, {lane: shorter}))


def _widened(loop: For, in_register: int) -> For:
    """The loop, as a power of two or whole registers. LLVM moves any other size in pieces."""
    (lane,) = loop.pieces
    whole = -(-lane.extent // in_register) * in_register
    wider = Var(lane.name, min(power_of_two(lane.extent), whole))
    if wider.extent == lane.extent:
        return loop
    real = compare("lt", wider, Const(lane.extent))
    return vector_loop(wider, If(real, at(loop.body, {lane: wider})))


def _needs_moves(lane: Var, body: Statement) -> bool:
    conditions = []
    while isinstance(body, If):
        conditions.append(body.condition)
        body = body.then
    values = body.values if isinstance(body, Store) else ()
    branches = (n for n in walk(*values) if isinstance(n, Apply) and n.op == "if_then_else")
    conditions += [branch.args[0] for branch in branches]
    return lane in free_vars(*conditions) or any(element_step(v, lane) == 2 for v in loads(*values))


def _with_masks(loop: For, arguments: Sequence[Tensor]) -> Statement | None:
    if not _needs_moves(loop.pieces[0], loop.body):
        return specialised(loop)
    try:
        return _Masker(loop.pieces[0], arguments).loop(loop.body)
    except _Unmaskable:
        return None


def masked(statement: Statement, register_bytes: int, arguments: Sequence[Tensor]) -> Statement:
    """`statement`, with the tests in its vector loops turned into masks wherever they can be."""
    if not (isinstance(statement, For) and statement.masks):
        return with_parts(statement, lambda part: masked(part, register_bytes, arguments))
    loop = replace(statement, body=at(statement.body, {}))
    store = next(stores(loop), None)
    if store is None:
        return NOTHING
    fitted = _fitted(loop, store, register_bytes, arguments)
    return Scope((*prefetches(store.ahead, loop.pieces[0]), fitted))


def _fitted(loop: For, store: Store, register_bytes: int, arguments: Sequence[Tensor]) -> Statement:
    """A vector loop with masks: throughout if they are free, or else in a version for edges."""
    if register_bytes >= FREE_MASK_BYTES:
        in_register = register_bytes // itemsize(store.targets[0].dtype)
        in_tile = any(isinstance(v.tensor, Registers) for v in loads(*store.targets, *store.values))
        fitted = loop if in_tile else _widened(_shortened(loop), in_register)
        if done := _with_masks(fitted, arguments):
            return done
    loop = loop if isinstance(store.targets[0].tensor, Registers) else _shortened(loop)
    (lane,) = loop.pieces
    edge = _with_masks(loop, arguments) or replace(loop, annotation=PLAIN)
    slacks = [s for s in dict.fromkeys(tests_in(loop.body)) if s.is_linear_in(lane)]
    whole = certain(slacks, {lane})
    if not any(s.factor(lane) for s in slacks) or any(not s.terms and s.const < 0 for s in whole):
        return edge
    inside = replace(loop, body=_assuming(slacks, loop.body))
    return If(holds(whole), _with_masks(inside, arguments) or specialised(inside), edge)
