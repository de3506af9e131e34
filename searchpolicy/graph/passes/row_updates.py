"""Make a model write a few rows of its state in place, as into a static cache.

The layer that made a new tensor of the old one and the rows is dropped. The driver puts the rows
where they belong, and what read that layer's result reads the state.

    new[b, s, d] = rows[b, k, d] if s == index[k] else old[b, s, d]   ->   RowUpdate
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from searchpolicy.graph.graph import Graph, Layer, RowUpdate
from searchpolicy.ir.definition.affine import slack_of
from searchpolicy.ir.definition.dims import Dim, Extent, as_extent, dims_of, limits
from searchpolicy.ir.definition.expr import BRANCHES, Expr, Load, Size, Tensor, is_op, loads
from searchpolicy.ir.definition.graph import Op

from .caches import is_copy, offsets_of, only_op, transposed

PUT_ROWS = (
    "put_rows"  # The last stage of a layer of (old, index, rows). The later of two rows wins.
)


def _branches(op: Op, old: Tensor, rows: Tensor) -> tuple[Expr, Load] | None:
    """The test and the read of `rows`, if the op is `rows[...] if test else old[axes]`."""
    if op.reducer or len(op.body) != 1 or not is_op(op.body[0], *BRANCHES):
        return None
    test, then, otherwise = op.body[0].args
    if not (isinstance(then, Load) and isinstance(otherwise, Load)):
        return None
    keeps_the_rest = otherwise.tensor is old and offsets_of(op, otherwise) == [0] * len(op.axes)
    return (test, then) if keeps_the_rest and then.tensor is rows else None


def _indexed_axis(layer: Layer) -> int | None:
    """The axis along which a `put_rows` layer places its rows."""
    definition = layer.dag.written
    op = definition.producer[definition.outputs[0]]
    if op.name != PUT_ROWS or len(definition.inputs) != 3:
        return None
    old, index, rows = definition.inputs
    if index.dtype != "int64" or not (branches := _branches(op, old, rows)):
        return None
    # The test reads a table of each place's row. Only its index tells the axis if there is one row.
    tested = {at for read in loads(branches[0]) for at in read.indices}
    return next((n for n, axis in enumerate(op.axes) if tested == {axis}), None)


def _conjuncts(test: Expr) -> list[Expr]:
    return [part for arg in test.args for part in _conjuncts(arg)] if is_op(test, "and") else [test]


def _slice_place(layer: Layer) -> tuple[int, Extent] | None:
    """The axis and the start, if the layer puts its second input into a slice of its first."""
    op, inputs = only_op(layer), layer.dag.written.inputs
    if not op or len(inputs) != 2 or not (branches := _branches(op, *inputs)):
        return None
    whole, part = map(dims_of, inputs)
    shorter = [n for n, pair in enumerate(zip(whole, part, strict=False)) if pair[0] != pair[1]]
    slacks = [*map(slack_of, _conjuncts(branches[0]))]
    if len(shorter) != 1 or None in slacks or not (offsets := offsets_of(op, branches[1])):
        return None
    (axis,) = shorter
    start, offsets[axis] = offsets[axis], 0
    if any(offsets) or not all(isinstance(v, Size) for v in getattr(start, "variables", ())):
        return None
    place = Dim.of_atom(op.axes[axis]) - start
    wanted, found = {place, part[axis] - 1 - place}, {as_extent(s.expr()) for s in slacks if s}
    is_same_test = all(limits(slack)[0] >= 0 for slack in wanted ^ found)
    fits = limits(start)[0] >= 0 and limits(whole[axis] - start - part[axis])[0] >= 0
    return (axis, start) if is_same_test and fits else None


def with_row_updates(graph: Graph) -> Graph:
    """A graph of operators in which a state whose only change is to some rows has a RowUpdate.

    Either the old value or the new one may be read, but not both, as only one exists at a time.
    """
    readers = Counter(tensor for layer in graph.layers for tensor in layer.inputs)
    replaced: dict[Layer, list[Layer]] = {}
    renamed, copies, updates = dict[Tensor, Tensor](), dict[Tensor, Tensor](), []
    found = {}
    for old, new in graph.effects.updates.items():
        returning = graph.producer[new]
        layer = graph.producer.get(returning.inputs[0]) if is_copy(returning) else None
        if not layer or layer in found or layer.inputs[:1] != [old] or old in layer.inputs[1:]:
            continue
        axis = _indexed_axis(layer)
        place = _slice_place(layer) if axis is None else (axis, 0)
        if place and 1 in (readers[old], readers[layer.outputs[0]]):
            found[layer], replaced[returning], renamed[layer.outputs[0]] = (new, *place), [], new
    for layer in (layer for layer in graph.layers if layer in found):
        (old, *given), (new, axis, start) = layer.inputs, found[layer]
        # The passes keep a copy in memory just as it is, and most cost nothing.
        replaced[layer] = []
        for tensor in (t for t in dict.fromkeys(given) if t not in copies):
            copies[tensor] = replace(tensor)
            order = range(len(tensor.shape))
            replaced[layer].append(transposed("rows", tensor, copies[tensor], order))
        *index, rows = map(copies.__getitem__, given)
        whole = replace(layer, arguments=(old, *index, rows, new))
        updates.append(RowUpdate(old, new, rows, axis, index[0] if index else start, whole))
    layers = tuple(
        replace(new, arguments=tuple(renamed.get(tensor, tensor) for tensor in new.arguments))
        for old in graph.layers
        for new in replaced.get(old, [old])
    )
    return replace(graph, layers=layers, row_updates=tuple(updates)) if updates else graph
