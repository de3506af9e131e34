"""RNN, GRU and LSTM, unrolled.

One product takes the inputs of all steps. Each step is told its number as data, and not as an
offset in its definition, so all of them share their kernels and are tuned once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tvm import te, tirx

from searchpolicy.graph.frontends.ops.scalars import Formula, Scalar, select
from searchpolicy.graph.frontends.ops.spans import Span
from searchpolicy.graph.frontends.ops.stages import Index
from searchpolicy.graph.frontends.ops.values import Value, concatenated, mapped, stage, zeros
from searchpolicy.ir.definition.dims import Dim, Extent, NotFixed, fixed
from searchpolicy.support.errors import DefinitionError

from .activations import activation, clipped
from .indexing import within
from .movement import pieces, stacked
from .node import Converters, Node, widening

converts = Converters()
MOST_STEPS = 2048
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Reads the element that is being computed, of the gate with this number.
Gates = Callable[[int], Scalar]


class StepCount:
    """Counts the steps of a model's recurrent layers, to refuse too many before unrolling them."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, node: Node) -> None:
        if node.op in _GATES:
            if isinstance(steps := node[0].shape[node.get("layout", 0)], Dim):
                raise NotFixed(f"it is unrolled, so its number of steps, {steps}, must be fixed")
            self._count += steps * fixed(node[1].shape[0])
            if self._count > MOST_STEPS:
                raise DefinitionError(
                    f"a model may have {MOST_STEPS} recurrent steps, over all layers and "
                    "directions. Run a longer sequence in parts, and pass the state on"
                )


@dataclass(frozen=True)
class _Direction:
    """One pass over the sequence.

    `inputs` is [steps, batch, gates * size], and has the biases. `weights` is [size, gates * size].
    """

    node: Node
    inputs: Value
    weights: Value
    activations: Sequence[Formula]
    lengths: Value | None

    @cached_property
    def parts(self) -> list[Value]:
        """A GRU's weights: those of its two gates, and those of its candidate."""
        size = self.weights.shape[0]
        return pieces(self.weights, 1, [2 * size, size])

    def gate(self, which: int, x: Scalar) -> Scalar:
        """Apply the activation with this number."""
        limit = self.node.get("clip")
        return self.activations[which](x if limit is None else clipped(x, -limit, limit))

    def at_step(
        self, t: int, formula: Callable[..., Scalar], *operands: Value, old: Value | None = None
    ) -> Value:
        """A [batch, size] tensor of `formula(inputs, *operands)`, each of which is given as Gates.

        It keeps the `old` value in rows whose sequence does not reach the step.
        """
        (steps, batch, _), size = self.inputs.shape, self.weights.shape[0]
        kept = [self.lengths, old] if self.lengths and old else []

        def element(at: Index, step: te.Tensor, inputs: te.Tensor, *rest: te.Tensor) -> tirx.Expr:
            def gates(x: te.Tensor, *first: tirx.Expr) -> Gates:
                rows = (*first, at[0]) if x.ndim > 1 else ()
                return lambda n: Scalar(x(*rows, n * size + at[1]))

            now = tirx.max(tirx.min(step[0], steps - 1), 0)  # This shows that it is in range.
            new = formula(gates(inputs, now), *map(gates, rest[len(kept) :]))
            if not kept:
                return new.expr
            return select(Scalar(step[0] < rest[0][at[0]]), new, Scalar(rest[1](*at))).expr

        step = Value(np.array([t, t], "int64"))  # A single number would be folded into the formula.
        name = self.node.op.lower()
        return stage(name, [batch, size], element, step, self.inputs, *kept, *operands)


def _plain_step(run: _Direction, t: int, hidden: Value) -> list[Value]:
    product = hidden @ run.weights
    return [run.at_step(t, lambda x, r: run.gate(0, x(0) + r(0)), product, old=hidden)]


def _gated_step(run: _Direction, bias: Value, t: int, hidden: Value) -> list[Value]:
    """A GRU's step. `bias` is the candidate's recurrent one."""

    def mixed(x: Gates, r: Gates, old: Gates, recurrent: Scalar) -> Scalar:
        update = run.gate(0, x(0) + r(0))
        return (1 - update) * run.gate(1, x(2) + recurrent) + update * old(0)

    def reset(x: Gates, r: Gates, what: Scalar) -> Scalar:
        return run.gate(0, x(1) + r(1)) * what

    def reset_last(x: Gates, r: Gates, old: Gates, b: Gates) -> Scalar:
        return mixed(x, r, old, reset(x, r, r(2) + b(0)))

    def reset_first(x: Gates, r: Gates, old: Gates, b: Gates, second: Gates) -> Scalar:
        return mixed(x, r, old, second(0) + b(0))

    if run.node.get("linear_before_reset"):
        return [run.at_step(t, reset_last, hidden @ run.weights, hidden, bias, old=hidden)]
    product = hidden @ run.parts[0]
    kept = run.at_step(t, lambda x, r, old: reset(x, r, old(0)), product, hidden)
    return [run.at_step(t, reset_first, product, hidden, bias, kept @ run.parts[1], old=hidden)]


def _memory_step(
    run: _Direction, peepholes: Sequence[Value], t: int, hidden: Value, cell: Value
) -> list[Value]:
    """An LSTM's step. Its gates are in the order input, output, forget, candidate."""

    def opened(n: int, x: Gates, r: Gates, c: Gates, *holes: Gates) -> Scalar:
        total = x(n) + r(n)
        return run.gate(0, total + holes[0](n) * c(0) if holes else total)

    def new_cell(x: Gates, r: Gates, c: Gates, *holes: Gates) -> Scalar:
        admitted = opened(0, x, r, c, *holes)
        kept = 1 - admitted if run.node.get("input_forget") else opened(2, x, r, c, *holes)
        return kept * c(0) + admitted * run.gate(1, x(3) + r(3))

    def new_hidden(x: Gates, r: Gates, c: Gates, *holes: Gates) -> Scalar:
        return opened(1, x, r, c, *holes) * run.activations[2](c(0))

    product = hidden @ run.weights
    cell = run.at_step(t, new_cell, product, cell, *peepholes, old=cell)
    return [run.at_step(t, new_hidden, product, cell, *peepholes, old=hidden), cell]


def _activations(node: Node, directions: int) -> list[list[Formula]]:
    count = len(_USUAL[node.op])
    names = [name.decode() for name in node.get("activations", ())] or _USUAL[node.op] * directions
    if len(names) < count * directions:
        raise DefinitionError(f"it has {len(names)} activations, and needs {count * directions}")
    alphas, betas = (iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta"))
    formulas = [activation(name, alphas, betas) for name in names]
    return [formulas[n * count : (n + 1) * count] for n in range(directions)]


def _operands(node: Node, directions: int, batch: Extent) -> dict[int, list[Value]]:
    """By position, each direction's part of the weights and the states. Missing ones are zeros."""
    size = node.get("hidden_size", node[2].shape[-1])
    width = _GATES[node.op] * size
    shapes = {1: [width, node[0].shape[2]], 2: [width, size], 3: [2 * width], 5: [batch, size]}
    shapes |= {6: [batch, size], 7: [3 * size]} if node.op == "LSTM" else {}
    found = {}
    for position, shape in shapes.items():
        axis = node.get("layout", 0) if position in (5, 6) else 0
        whole = (*shape[:axis], directions, *shape[axis:])
        x = node.optional(position) or zeros(whole, node[0].dtype)
        node.require_shape(position, whole)
        found[position] = [part.reshape(shape) for part in pieces(x, axis, [1] * directions)]
    return found


def _unrolled(
    run: _Direction, operands: dict[int, Value], is_backwards: bool
) -> tuple[list[Value], list[Value]]:
    """The hidden state at each step, and the states at the end."""
    node, steps = run.node, range(fixed(run.inputs.shape[0]))
    size, states, hidden = run.weights.shape[0], [operands[n] for n in (5, 6) if n in operands], {}
    last_bias = operands[3].sliced({0: Span(operands[3].size - size, size)})
    for t in reversed(steps) if is_backwards else steps:
        if node.op == "LSTM":
            states = _memory_step(run, [operands[7]] if node.optional(7) else [], t, *states)
        elif node.op == "GRU":
            states = _gated_step(run, last_bias, t, *states)
        else:
            states = _plain_step(run, t, *states)
        hidden[t] = states[0]
    return [hidden[t] for t in steps], states


def _input_bias(node: Node, both: Value) -> Value:
    """The sum of the two biases, less what a GRU's reset gate may have to scale."""
    first, second = pieces(both, 0, [both.size // 2] * 2)
    if node.op == "GRU":
        gates, candidate = pieces(second, 0, [second.size // 3 * 2, second.size // 3])
        second = concatenated([gates, zeros(candidate.shape, both.dtype)], 0)
    return first + second


def _zero_from(ends: Value, positions: Value, x: Value) -> Value:
    return mapped("mask", lambda end, at, x: select(at < end, x, 0), ends, positions, x)


@converts(*_GATES, via=widening)
def _recurrent(node: Node) -> tuple[Value | None, ...]:
    is_batch_first = node.get("layout", 0)
    x = node[0].transposed([1, 0, 2]) if is_batch_first else node[0]
    if (ways := _BACKWARDS.get(node.get("direction"))) is None:
        raise DefinitionError(f"its direction {node.get('direction')!r:.80} is unknown")
    steps, batch, _ = x.shape
    node.require_shape(4, (batch,))
    lengths = within(node[4], 0, steps) if node.optional(4) else None
    operands, activations = _operands(node, len(ways), batch), _activations(node, len(ways))
    passes = []
    for n, is_backwards in enumerate(ways):
        given = {position: parts[n] for position, parts in operands.items()}
        inputs = x @ given[1].transposed([1, 0]) + _input_bias(node, given[3])
        run = _Direction(node, inputs, given[2].transposed([1, 0]), activations[n], lengths)
        passes.append(_unrolled(run, given, is_backwards))
    y = stacked([stacked(hidden) for hidden, _ in passes], 1) if node.wants(0) else None
    finals = [*map(stacked, zip(*(states for _, states in passes), strict=True))]
    if lengths:  # As in ONNX Runtime, a sequence of no steps ends in zeros, not in its first state.
        ends = lengths.along(0, 2)
        y = y and _zero_from(ends, ends.like(np.arange(fixed(steps))).along(0, 4), y)
        finals = [_zero_from(ends, ends.like(0), state) for state in finals]
    if is_batch_first:
        return y and y.transposed([2, 0, 1, 3]), *(state.transposed([1, 0, 2]) for state in finals)
    return y, *finals
