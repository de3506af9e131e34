"""Make an op write its result in the order in which its only reader, a view, shows it.

The view is then a reshape, which costs nothing. So attention writes its heads side by side, and
the product after it has plain rows.

    P[b, h, t, d] += ...                        P[b, t, h, d] += ...
    V[b, t, k] = P[b, k // 64, t, k % 64]  ->   V[b, t, k] = P[b, t, k // 64, k % 64]
"""

from __future__ import annotations

from dataclasses import replace

from searchpolicy.ir.definition.expr import Load, tensor_over
from searchpolicy.ir.definition.graph import Op

from .network import Network, is_product, is_view, reads_in_place, weight_axes
from .views import AxisEditor


def _order(view: Op) -> list[int] | None:
    """The source's dimensions in the view's order, if it only reorders them and keeps the last."""
    editor = AxisEditor(view)
    editor.cut_at_divisions()
    indices, axes = editor.op.reads[0].indices, editor.op.axes
    if len(indices) != len(axes) or set(indices) != set(axes) or indices[-1:] != axes[-1:]:
        return None
    return [*map(indices.index, axes)]


def _chain(network: Network, view: Op) -> list[Op]:
    """The ops to reorder: back from the view, through elementwise ones, to one that is not."""
    chain, reader, tensor = list[Op](), view, view.reads[0].tensor
    while (op := network.producer.get(tensor)) and network.only_reader(tensor) is reader:
        if op.opaque or (is_product(op) and weight_axes(op, network.constants)):
            break
        chain.append(op)
        alike = [t for t in op.input_tensors if reads_in_place(op, t)]
        if len(alike) != 1:
            break
        reader, tensor = op, alike[0]
    return chain


def absorb_transposes(network: Network) -> Network:
    changed: dict[Op, Op] = {}
    for view in filter(is_view, network.ops):
        if not (order := _order(view)) or order == sorted(order):
            continue
        reader = view
        for op in _chain(network, view):
            if op in changed or is_view(op):
                break
            axes, (old,) = tuple(op.axes[n] for n in order), op.outputs
            new, reading = tensor_over(old.name, axes, old.dtype), changed.get(reader, reader)
            reads = (read for read in reading.reads if read.tensor is old)
            swaps = {read: Load(new, tuple(read.indices[n] for n in order)) for read in reads}
            changed[reader] = reading.with_reads(swaps)
            changed[op], reader = replace(op, axes=axes, outputs=(new,)), op
    return network.with_ops([changed.get(op, op) for op in network.ops])
