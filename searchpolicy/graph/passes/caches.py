"""Make a decoder add to its keys and values in place.

The cache has its positions outermost, so the new rows lie straight after the old ones. The layer
that computes them writes there, and attention reads the whole. Nothing old is ever copied.

    present[b, h, s, d] = concat(past, new)   ->   rows[t, b, h, d] = new[b, h, t, d]
                                                   present[b, h, s, d] = whole[s, b, h, d]
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from searchpolicy.graph.graph import Cache, Graph, Layer
from searchpolicy.ir.definition.affine import slack_of
from searchpolicy.ir.definition.dims import Dim, Extent, as_extent, axis_over, dims_of, tensor_of
from searchpolicy.ir.definition.expr import BRANCHES, Load, Tensor, is_op, loads
from searchpolicy.ir.definition.graph import Op, in_stage_order
from searchpolicy.tasks.compute_dag import ComputeDAG


def only_op(layer: Layer) -> Op | None:
    ops = [op for op in layer.dag.written.ops if not op.is_input]
    return ops[0] if len(ops) == 1 and len(ops[0].body) == 1 and not ops[0].reducer else None


def offsets_of(op: Op, read: object) -> list[Extent] | None:
    """How far each of a read's indices lies behind the op's axis, if it is a plain read."""
    if not isinstance(read, Load) or loads(*read.indices) or len(read.indices) != len(op.axes):
        return None
    pairs = zip(op.axes, read.indices, strict=True)
    return [Dim.of_atom(a) - as_extent(index) if a.extent > 1 else 0 for a, index in pairs]


def is_copy(layer: Layer) -> bool:
    op = only_op(layer)
    if not op or offsets_of(op, op.body[0]) != [0] * len(op.axes):
        return False
    return dims_of(layer.inputs[0]) == dims_of(layer.outputs[0])


def _appended_axis(layer: Layer) -> int | None:
    """The axis along which the layer joins its second input to a first whose length varies."""
    if not (op := only_op(layer)) or len(layer.inputs) != 2 or not is_op(op.body[0], *BRANCHES):
        return None
    (test, then, otherwise), (first, second) = op.body[0].args, layer.dag.written.inputs
    if (slack := slack_of(test)) is None or not isinstance(then, Load):
        return None
    old, new = (then, otherwise) if then.tensor is first else (otherwise, then)
    if [getattr(read, "tensor", None) for read in (old, new)] != [first, second]:
        return None
    for n, (axis, length) in enumerate(zip(op.axes, dims_of(first), strict=False)):
        shift = [length if other is axis else 0 for other in op.axes]
        if isinstance(length, Dim) and offsets_of(op, new) == shift:
            beyond = Dim.of_atom(axis) - length
            is_split = as_extent(slack.expr()) == (beyond if new is then else -beyond - 1)
            is_whole = dims_of(op.outputs[0])[n] == length + dims_of(second)[n]
            if is_split and is_whole and offsets_of(op, old) == [0] * len(op.axes):
                return n
    return None


def transposed(name: str, source: Tensor, result: Tensor, order: Sequence[int]) -> Layer:
    """A layer whose result has, as its n-th dimension, the source's `order[n]`-th."""
    x, y = replace(source), replace(result)
    axes = tuple(axis_over(f"i{n}", size) for n, size in enumerate(dims_of(y)))
    read = Load(x, tuple(axes[order.index(n)] for n in range(len(order))))
    ops = [Op.input(x), Op(name, (y,), axes, body=(read,))]
    return Layer(name, ComputeDAG(in_stage_order(ops, (x, y))), (source, result))


def with_caches(graph: Graph) -> Graph:
    """A graph of operators in which each input that comes back longer is a Cache."""
    if not graph.sizing:
        return graph
    readers = Counter(tensor for layer in graph.layers for tensor in layer.inputs)
    returned = {
        layer.inputs[0]: layer
        for layer in graph.layers
        if layer.outputs[0] in graph.arguments and is_copy(layer)
    }
    replaced: dict[Layer, list[Layer]] = {}
    caches, inputs = [], set(graph.inputs)
    for layer in (layer for layer in graph.layers if layer.outputs[0] in returned):
        if (axis := _appended_axis(layer)) is None:
            continue
        (past, new), (joined,) = layer.inputs, layer.outputs
        if past not in inputs or readers[past] > 1:
            continue
        order = [axis, *(n for n in range(len(past.shape)) if n != axis)]
        whole, rows = (
            tensor_of(past.name, [dims_of(tensor)[n] for n in order], past.dtype)
            for tensor in (joined, new)
        )
        present = returned[joined].outputs[0]
        caches.append(Cache(whole, rows, past, present, axis, graph.arguments.index(present)))
        back = [*map(order.index, range(len(order)))]
        replaced[returned[joined]] = []
        replaced[layer] = [
            transposed("append", new, rows, order),
            transposed("cache", whole, joined, back),
        ]
    wholes, presents = {c.past: c.whole for c in caches}, {c.present for c in caches}
    return replace(
        graph,
        layers=tuple(new for old in graph.layers for new in replaced.get(old, [old])),
        arguments=tuple(wholes.get(t, t) for t in graph.arguments if t not in presents),
        caches=tuple(caches),
    )
