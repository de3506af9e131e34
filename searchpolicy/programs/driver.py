"""The function that calls a program's layers in turn."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import tirx

from measure.parts import symbol

from ..definition.expr import Tensor, itemsize
from ..lowering.tir import GPU_ALIGNMENT
from .graph import Graph
from .relax_form import identifier

_ALIGNMENT = 256


def call_site(number: int) -> str:
    """The name under which a layer's kernel is called. TVM cannot call one name twice."""
    return f"layer_{number}"


def plan_memory(graph: Graph) -> tuple[dict[Tensor, int], int]:
    """Each intermediate's offset in one block, and that block's size. Dead ones make room."""
    last_use = {t: n for n, layer in enumerate(graph.layers) for t in layer.arguments}
    offsets: dict[Tensor, int] = {}
    live: dict[Tensor, tuple[int, int]] = {}
    size = 0
    for n, layer in enumerate(graph.layers):
        for tensor in (t for t in layer.outputs if t not in graph.arguments):
            start, length = 0, -(-tensor.size * itemsize(tensor.dtype) // _ALIGNMENT) * _ALIGNMENT
            for low, high in sorted(live.values()):
                if start + length <= low:
                    break
                start = high
            offsets[tensor], live[tensor] = start, (start, start + length)
            size = max(size, start + length)
        live = {tensor: span for tensor, span in live.items() if last_use[tensor] > n}
    return offsets, size


def _int64(value: int) -> Any:
    return tirx.IntImm("int64", value)


def driver(graph: Graph, gpu: bool) -> tirx.PrimFunc:
    params = {
        tensor: tirx.decl_buffer(
            [*map(_int64, tensor.shape)],
            tensor.dtype,
            identifier(tensor.name),
            data_alignment=GPU_ALIGNMENT if gpu else itemsize(tensor.dtype),
        )
        for tensor in graph.arguments
    }
    offsets, size = plan_memory(graph)
    # TVM would put a small block on the host's stack, at whatever alignment.
    block = tirx.decl_buffer((_int64(max(size, 4096)),), "uint8", "intermediates")

    def passed(tensor: Tensor) -> Any:
        if tensor in params:
            return params[tensor]
        shape = tvm.ir.Call(
            "tirx.tvm_stack_make_shape",
            [*map(_int64, tensor.shape)],
            ret_ty=tvm.ir.PointerType(tvm.ir.PrimType("int64")),
        )
        data = tirx.handle_add_byte_offset(block.data, _int64(offsets[tensor]))
        return tirx.tvm_stack_make_array(data, shape, 0, len(tensor.shape), tensor.dtype, 0)

    body = [tirx.AllocBuffer(block)] if offsets else []
    for n, layer in enumerate(graph.layers):
        call = tirx.call_cpacked(symbol(call_site(n)), *map(passed, layer.arguments))
        body.append(tirx.Evaluate(call))
    func = tirx.PrimFunc([*params.values()], tirx.SeqStmt(body) if body[1:] else body[0])
    return func.with_attr("s_tir", True)
