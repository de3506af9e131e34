"""Rewrite the Relax operators that would be lowered wrongly, or not at all."""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm
from tvm import relax

_ALONG_AN_AXIS = ("relax.take", "relax.gather_elements", "relax.scatter_elements")
_BY_COORDINATES = ("relax.gather_nd", "relax.scatter_nd")
_BY_A_TUPLE = ("relax.index_tensor", "relax.index_put")


def _sizes(tensor: Any) -> list[int] | None:
    values = getattr(getattr(tensor.ty, "shape", None), "values", None)
    if values is None or not all(isinstance(size, tvm.tirx.IntImm) for size in values):
        return None
    return [*map(int, values)]


def _from_the_end(index: Any, sizes: Any) -> Any:
    """A negative index counts from the end."""
    index = relax.op.astype(index, "int64") if str(index.ty.dtype) != "int64" else index
    is_negative = relax.op.less(index, relax.const(0, "int64"))
    return relax.op.where(is_negative, index + relax.const(sizes, "int64"), index)


def _inside(index: Any, sizes: Any) -> Any:
    if str(index.ty.dtype) == "bool":
        return index
    lifted = relax.op.maximum(_from_the_end(index, sizes), relax.const(0, "int64"))
    return relax.op.minimum(lifted, relax.const(np.subtract(sizes, 1), "int64"))


@relax.expr_functor.mutator
class _Repairer(relax.PyExprMutator):
    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        name = getattr(call.op, "name", "")
        if name in ("relax.full", "relax.full_like"):
            return self._filled(call)
        if name in (*_ALONG_AN_AXIS, *_BY_COORDINATES, *_BY_A_TUPLE):
            return self._clamped(call, name)
        return call

    def _filled(self, call: Any) -> Any:
        """TVM fails to fill with an infinity, which is how a mask is usually made."""
        value = call.args[1]
        if not isinstance(value, tvm.ir.GenericConst) or np.isfinite(value.value.numpy()).all():
            return call
        return relax.op.broadcast_to(relax.op.astype(value, call.ty.dtype), call.ty.shape)

    def _clamped(self, call: Any, name: str) -> Any:
        """An index that the caller gives, such as a token's, must not lead out of its table."""
        data, index, *rest = call.args
        if not (sizes := _sizes(data)):
            return call
        if name == "relax.take":
            if call.attrs.mode != "fast" or not isinstance(index.ty, relax.TensorType):
                return call
            axis = call.attrs.axis
            return relax.op.take(data, _from_the_end(index, sizes[int(axis or 0)]), axis, "clip")
        if name in _ALONG_AN_AXIS:
            index = _inside(index, sizes[int(call.attrs.axis)])
        elif name in _BY_A_TUPLE:
            parts = [self.builder_.normalize(index[n]) for n in range(len(index.ty.fields))]
            index = relax.Tuple([*map(_inside, parts, sizes)])
        elif own := _sizes(index):
            index = _inside(index, sizes[int(getattr(call.attrs, "batch_dims", 0)) :][: own[-1]])
        return relax.Call(call.op, [data, index, *rest], call.attrs)


def repaired(module: tvm.IRModule) -> tvm.IRModule:
    main = _Repairer(module).visit_expr(module["main"])
    module = tvm.IRModule(dict(module.functions_items()))
    module["main"] = main
    return module
