"""Make an op write its result in the order in which its only reader, a view, shows it.

The view is then a reshape, which costs nothing. So attention writes its heads side by side, and
the product after it has plain rows.

    P[b, h, t, d] += ...                        P[b, t, h, d] += ...
    V[b, t, k] = P[b, k // 64, t, k % 64]  ->   V[b, t, k] = P[b, t, k // 64, k % 64]
"""

from __future__ import annotations

from dataclasses import replace

from searchpolicy.ir.definition.expr import Load, Tensor, tensor_over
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


def _reorder(
    network: Network, reader: Op, tensor: Tensor, order: list[int], changed: dict[Op, Op]
) -> None:
    """Reorder a tensor that only `reader` reads, and likewise what it is made of in place."""
    op = network.producer.get(tensor)
    if not op or op in changed or network.only_reader(tensor) is not reader:
        return
    if op.opaque or is_view(op) or (is_product(op) and weight_axes(op, network.constants)):
        return
    axes, reading = tuple(op.axes[n] for n in order), changed.get(reader, reader)
    new = tensor_over(tensor.name, axes, tensor.dtype)
    reads = (read for read in reading.reads if read.tensor is tensor)
    swaps = {read: Load(new, tuple(read.indices[n] for n in order)) for read in reads}
    changed[reader], changed[op] = reading.with_reads(swaps), replace(op, axes=axes, outputs=(new,))
    for source in op.input_tensors:
        if reads_in_place(op, source):
            _reorder(network, op, source, order, changed)


def absorb_transposes(network: Network) -> Network:
    changed: dict[Op, Op] = {}
    for view in filter(is_view, network.ops):
        if (order := _order(view)) and order != sorted(order):
            _reorder(network, view, view.reads[0].tensor, order, changed)
    return network.with_ops([changed.get(op, op) for op in network.ops])
