"""The Relax operators whose indices are data. An index out of range ends the call with an error."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import relax, te, tirx, topi

from searchpolicy.ir.definition.dims import Extent, limits, product
from searchpolicy.ir.definition.expr import CHECKED_INDEX

from .ops.sizes import any_varies, as_tir, from_tir
from .ops.stages import (
    Index,
    broadcast_read,
    broadcast_shapes,
    compute,
    replaced,
    reshaped,
    shape_of,
)


def _tested(position: tirx.Expr, size: Extent) -> tirx.Expr:
    return tirx.call_pure_extern("int64", CHECKED_INDEX, position, as_tir(size))


def _checked(index: te.Tensor, sizes: Sequence[tirx.Expr | int]) -> te.Tensor:
    """The indices counted from the start, and tested. Several `sizes` go with their last axis."""
    if index.dtype == "bool":
        return index

    def element(*at: tirx.Expr) -> tirx.Expr:
        given, chosen = index(*at).astype("int64"), None
        for n, size in enumerate(map(from_tir, sizes)):
            checked = _tested(tirx.Select(given < 0, given + as_tir(size), given), size)
            chosen = tirx.if_then_else(at[-1] < n, chosen, checked) if n else checked
        return chosen

    return te.compute(index.shape, element, "index")


def _take(call: relax.Call, x: te.Tensor, index: te.Tensor | tirx.Expr) -> te.Tensor:
    if call.attrs.mode != "fast" or not isinstance(index, te.Tensor):
        return topi.take(x, index, call.attrs.axis, mode=call.attrs.mode)
    x = reshaped(x, [product(shape_of(x))]) if call.attrs.axis is None else x
    axis, shape = int(call.attrs.axis or 0) % x.ndim, [*x.shape]
    checked, end = _checked(index, [shape[axis]]), axis + index.ndim
    shape[axis : axis + 1] = index.shape
    return te.compute(shape, lambda *at: x(*at[:axis], checked(*at[axis:end]), *at[end:]), "T_take")


def _gather_elements(call: relax.Call, x: te.Tensor, index: te.Tensor) -> te.Tensor:
    axis = int(call.attrs.axis)
    checked = _checked(index, [x.shape[axis]])
    if not any_varies(*shape_of(x), *shape_of(index)):
        return topi.gather(x, axis, checked)
    axis %= x.ndim

    def element(at: Index) -> tirx.Expr:
        # Along the other axes the indices may be shorter than `x`, but a call may have them longer.
        rows = zip(at, shape_of(index), shape_of(x), strict=True)
        places = [i if limits(size - n)[0] >= 0 else _tested(i, size) for i, n, size in rows]
        return x(*replaced(places, axis, checked(*at)))

    return compute("T_gather", shape_of(index), element)


def _scatter(call: relax.Call, x: te.Tensor, index: te.Tensor, updates: te.Tensor) -> te.Tensor:
    axis = int(call.attrs.axis)
    index = _checked(index, [x.shape[axis]])
    return topi.scatter_elements(x, index, updates, axis, call.attrs.reduction)


def _coordinates(x: te.Tensor, index: te.Tensor, first: int = 0) -> te.Tensor:
    """Tested coordinates, with their last dimension first, as TOPI takes them."""
    checked = _checked(index, [*x.shape][first : first + int(index.shape[-1])])
    return topi.transpose(checked, [index.ndim - 1, *range(index.ndim - 1)])


def _gather_nd(call: relax.Call, x: te.Tensor, index: te.Tensor) -> te.Tensor:
    batch = int(call.attrs.batch_dims)
    return topi.gather_nd(x, _coordinates(x, index, batch), batch)


def _scatter_nd(call: relax.Call, x: te.Tensor, index: te.Tensor, updates: te.Tensor) -> te.Tensor:
    return topi.scatter_nd(x, _coordinates(x, index), updates, call.attrs.reduction)


def _for_each_dimension(x: te.Tensor, indices: Sequence[te.Tensor] | te.Tensor) -> list[te.Tensor]:
    listed = [indices] if isinstance(indices, te.Tensor) else indices
    return [_checked(index, [size]) for index, size in zip(listed, x.shape, strict=False)]


def _index_tensor(call: relax.Call, x: te.Tensor, indices: Sequence[te.Tensor]) -> te.Tensor:
    checked = _for_each_dimension(x, indices)
    if not any_varies(*(size for each in (x, *checked) for size in shape_of(each))):
        return topi.index_tensor(x, checked)
    shape = broadcast_shapes(*map(shape_of, checked))

    def element(at: Index) -> tirx.Expr:
        chosen = (broadcast_read(index, at[: len(shape)]).expr for index in checked)
        return x(*chosen, *at[len(shape) :])

    return compute("T_index", [*shape, *shape_of(x)[len(checked) :]], element)


def _index_put(
    call: relax.Call, x: te.Tensor, indices: Sequence[te.Tensor], values: te.Tensor
) -> te.Tensor:
    return topi.index_put(x, _for_each_dimension(x, indices), values, call.attrs.accumulate)


INDEX_OPERATORS: dict[str, Callable[..., te.Tensor]] = {
    "take": _take, "gather_elements": _gather_elements, "scatter_elements": _scatter,
    "gather_nd": _gather_nd, "scatter_nd": _scatter_nd, "index_tensor": _index_tensor,
    "index_put": _index_put,
}  # fmt: skip
