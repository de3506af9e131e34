"""Matrix products and Einstein sums."""

from __future__ import annotations

from collections import Counter
from functools import reduce
from itertools import chain
from operator import mul

from tvm import relax, te, tirx

from searchpolicy.graph.frontends.ops.stages import (
    Index,
    broadcast_read,
    broadcast_shapes,
    reduce_axis,
)
from searchpolicy.graph.frontends.ops.values import Value, stage
from searchpolicy.ir.definition.dims import Extent

from .node import Converters, Node, widening

converts = Converters(MatMul=lambda node: node[0] @ node[1])


@converts("Gemm")
def general_product(node: Node) -> Value:
    a, b = node[0], node[1].transposed([1, 0]) if node.get("transB") else node[1]
    if node.get("transA") and a.rank > 1:
        a = a.transposed([*range(a.rank - 2), a.rank - 1, a.rank - 2])
    terms = [(a @ b, node.get("alpha"))]
    if (bias := node.optional(2)) and node.get("beta"):
        terms.append((bias.widened(), node.get("beta")))
    if not a.is_float and any(factor % 1 for _, factor in terms):
        terms = [(term.cast("float64"), factor) for term, factor in terms]
    return reduce(Value.__add__, (term if factor == 1 else term * factor for term, factor in terms))


def _labels(term: str, rank: int) -> list[str]:
    """A label for each axis. Those under an ellipsis are numbered from its end, to broadcast."""
    first, dots, last = term.partition("...")
    hidden = range(rank - len(first) - len(last) if dots else 0, 0, -1)
    return [*first, *(f".{n}" for n in hidden), *last]


@converts("Einsum", via=widening)
def _einstein_sum(node: Node) -> Value:
    terms, arrow, result = node.get("equation").replace(" ", "").partition("->")
    operands = node.tensors
    labels = [_labels(term, x.rank) for term, x in zip(terms.split(","), operands, strict=True)]
    sizes: dict[str, Extent] = {}
    for names, x in zip(labels, operands, strict=True):
        for name, size in zip(names, x.shape, strict=True):
            (sizes[name],) = broadcast_shapes([sizes.get(name, 1)], [size])
    if not arrow:
        uses = Counter(terms.replace(".", "").replace(",", ""))
        result = "..." + "".join(sorted(name for name in uses if uses[name] == 1))
    hidden = sum(name.startswith(".") for name in sizes)
    kept = _labels(result, hidden + len(result.replace("...", "")))
    # What only one operand has is summed before any product, which saves work.
    lone = [n for n, count in Counter(chain(*labels)).items() if count == 1 and n not in kept]
    for n, names in enumerate(labels):
        axes = [axis for axis, name in enumerate(names) if name in lone]
        operands[n] = operands[n].reduced(relax.op.sum, axes)

    def element(at: Index, *tensors: te.Tensor) -> tirx.Expr:
        summed = {n: reduce_axis(size) for n, size in sizes.items() if n not in kept + lone}
        index = dict(zip(kept, at, strict=True)) | summed
        reads = zip(tensors, labels, strict=True)
        term = reduce(mul, (broadcast_read(x, [index.get(n) for n in ns]).expr for x, ns in reads))
        return te.sum(term, [*summed.values()]) if summed else term

    return stage("einsum", [sizes[name] for name in kept], element, *operands)
