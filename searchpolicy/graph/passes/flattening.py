"""Take a graph with a layer for each operator apart into one list of stages.

Dimensions of 1 are dropped, so that later passes need not tell `[1, n]` from `[n]`.

    softmax(X[1, 8])   ->   peak max= X[k]
                            power[j] = exp(X[j] - peak)
                            total += power[k]
                            Y[j] = power[j] / total
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from searchpolicy.graph.graph import Graph, Layer
from searchpolicy.ir.definition.dims import axis_over, dim_of, dims_of, tensor_of
from searchpolicy.ir.definition.expr import (
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Tensor,
    compare,
    free_vars,
    loads,
)
from searchpolicy.ir.definition.graph import Op, Reducer
from searchpolicy.ir.definition.normalising import with_wide_sums
from searchpolicy.support.errors import DefinitionError

from .network import Network, WholeLayer, has_sizes, simplify


def _squeezed(tensor: Tensor) -> Tensor:
    return tensor_of(tensor.name, [n for n in dims_of(tensor) if n != 1], tensor.dtype)


def _split_outputs(op: Op) -> list[Op]:
    """An op for each of this one's outputs, or none if they depend on each other."""
    if op.opaque or op.lengths:
        return []
    parts = []
    for n, output in enumerate(op.outputs):
        reducer = op.reducer
        if reducer and len(op.outputs) > 1:
            if len(reducer.terms) != len(op.outputs):
                return []
            total, term, result = reducer.totals[n], reducer.terms[n], reducer.results[n]
            if not free_vars(result) <= {total, term}:
                return []
            reducer = Reducer((total,), (term,), (result,), (reducer.identity[n],))
        body = op.body if len(op.outputs) == 1 else (op.body[n],)
        if len(body) > 1:
            return []
        init = op.init[n : n + 1]
        parts.append(replace(op, outputs=(output,), body=body, reducer=reducer, init=init))
    return parts


def _squeezed_op(op: Op, tensors: Mapping[Tensor, Tensor], tag: str) -> Op:
    """The op on the squeezed `tensors`, without its axes of 1."""

    def squeezed(old: Load) -> Expr:
        pairs = [*zip(old.indices, dims_of(old.tensor), strict=True)]
        read: Expr = Load(tensors[old.tensor], tuple(index for index, size in pairs if size != 1))
        # An index from data stays needed, or nothing would test it.
        for index in (index for index, size in pairs if size == 1 and loads(index)):
            is_first = compare("eq", index, Const(0, index.dtype))
            read = Apply("select", (is_first, read, Const(0, read.dtype)), read.dtype)
        return read

    # A reduction of one term keeps an axis, so that it stays a reduction.
    reducing = [axis for axis in op.reduce_axes if dim_of(axis) != 1] or op.reduce_axes[:1]
    spatial = [axis for axis in op.axes if dim_of(axis) != 1]
    new = {axis: axis_over(axis.name, dim_of(axis)) for axis in (*spatial, *reducing)}
    values = {axis: new[axis] if dim_of(axis) != 1 else ZERO for axis in op.all_axes}
    return replace(
        simplify(op.with_loads(squeezed).substituted(values)),
        outputs=(tensors[op.outputs[0]],),
        axes=tuple(new[axis] for axis in spatial),
        reduce_axes=tuple(new[axis] for axis in reducing),
        attrs={},
        tag=tag,
    )


def _ops_of(layer: Layer, tensors: Mapping[Tensor, Tensor]) -> list[Op]:
    """The layer's stages. `tensors` has the network's tensor for each of the graph's."""
    definition = with_wide_sums(layer.dag.written)
    tag = re.sub(r"^tir_|\d*(_\d+)?$", "", layer.name)
    stages = [_split_outputs(op) for op in definition.ops if not op.is_input]
    if not all(stages):
        if any(map(has_sizes, definition.ops)):
            raise DefinitionError(f"The operator {tag} cannot take sizes that vary.")
        inputs, outputs = (tuple(tensors[t] for t in ts) for ts in (layer.inputs, layer.outputs))
        whole = WholeLayer(inputs, layer.dag, layer.dag.definition_hash)
        return [Op(layer.name, outputs, tag=tag, opaque=whole)]
    local = {tensor: _squeezed(tensor) for tensor in definition.producer}
    local.update(zip(definition.arguments, (tensors[t] for t in layer.arguments), strict=True))
    return [_squeezed_op(op, local, tag) for parts in stages for op in parts]


def flatten(graph: Graph) -> Network:
    tensors = {t: _squeezed(t) for t in (*graph.arguments, *graph.constants, *graph.producer)}
    ops = [op for layer in graph.layers for op in _ops_of(layer, tensors)]
    constants = {tensors[t]: data.reshape(tensors[t].shape) for t, data in graph.constants.items()}
    kept = [*(c.rows for c in graph.caches), *(t for u in graph.row_updates for t in u.sources)]
    arguments = {tensor: tensors[tensor] for tensor in (*kept, *graph.arguments)}
    return Network((), arguments, constants, graph.sizing).with_ops(ops)
