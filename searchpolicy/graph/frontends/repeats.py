"""Legalise a call only once, however many blocks of a model repeat it."""

from __future__ import annotations

from collections.abc import Callable

import tvm
from tvm import relax, tirx
from tvm_ffi import StructuralKey

from searchpolicy.graph.relax_form import operator_name

from .ops.sizes import is_sized, with_size_names
from .ops.values import with_operands

Legaliser = Callable[[relax.BlockBuilder, relax.Call], relax.Expr]


def _naming_sizes(legalise: Legaliser) -> Legaliser:
    """The same legaliser, whose functions no later one can be taken for."""

    def naming(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        before = {*builder.get().get_global_vars()}
        result, module = legalise(builder, call), builder.get()
        added = {name: module[name] for name in module.get_global_vars() if name not in before}
        for name, func in added.items():
            if isinstance(func, tirx.PrimFunc):
                builder.update_func(name, with_size_names(func))
        return result

    return naming


def remembering(legalise: Legaliser) -> Legaliser:
    """The same legaliser, for one module. Calls that differ only in tensors share a PrimFunc."""
    made: dict[StructuralKey, relax.Call] = {}

    def shared(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        args = [(arg, isinstance(arg.ty, relax.TensorType)) for arg in call.args]
        tensors = [arg for arg, is_tensor in args if is_tensor]
        kinds = [arg.ty if is_tensor else arg for arg, is_tensor in args]
        constants = [isinstance(arg, tvm.ir.GenericConst) for arg in tensors]
        key = StructuralKey([call.attrs, kinds, constants])
        if key in made:
            return with_operands(made[key], tensors)
        result = (_naming_sizes(legalise) if is_sized() else legalise)(builder, call)
        if operator_name(result) == "relax.call_tir":
            # One that has taken in a constant's value no longer passes that constant.
            passed = [x for x in result.args[1].fields if not tvm.ir.is_prim_expr(x)]
            if len(passed) == len(tensors) and all(map(relax.Expr.same_as, passed, tensors)):
                made[key] = result
        return result

    return shared
