"""Read what `torch.export.export` returns. Import this module only once torch is in use."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import tvm
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

from measure.arrays import numpy_type

from ..errors import DefinitionError, last_line
from .origin import Arrays

aten = torch.ops.aten
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "div")
_OF_REALS = ("sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid", "reciprocal")

# The decompositions below spell out what Relax's importer would drop. NotImplemented keeps the
# operator as it is.


def _promoted(operator: Any, left: Any, right: Any, alpha: Any = 1) -> Any:
    dtype = torch.result_type(left, right)
    if operator.overloadpacket is aten.div and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    if alpha == 1 and all(own.dtype == dtype for own in (left, right) if torch.is_tensor(own)):
        return NotImplemented
    left, right = (own.to(dtype) if torch.is_tensor(own) else own for own in (left, right))
    return operator(left, right if alpha == 1 else right * alpha)


def _of_a_real(operator: Any, x: Any, *more: Any) -> Any:
    if x.is_floating_point():
        return NotImplemented
    return operator(x.to(torch.get_default_dtype()), *more)


def _addmm(bias: Any, left: Any, right: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    if left.dtype == torch.float32:
        return NotImplemented
    return torch.add(bias if beta == 1 else bias * beta, left @ right, alpha=alpha)


def _cumsum(x: Any, dim: int, dtype: Any = None) -> Any:
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return NotImplemented if x.dtype == dtype else x.to(dtype).cumsum(dim, dtype=dtype)


def _nearest(x: Any, sizes: Any, scales: Any) -> Any:
    for n, old in enumerate(x.shape[2:]):
        new = sizes[n] if sizes else int(old * scales[n])
        step = old / new if sizes else 1 / scales[n]
        if new % old == 0 and step == old / new:
            x = x.repeat_interleave(new // old, 2 + n)
        else:
            x = x.index_select(2 + n, (torch.arange(new) * step).long())
    return x


def _decompositions() -> Any:
    table = torch.export.default_decompositions()
    for name in (*_ARITHMETIC, *_COMPARISONS):
        for operator in (getattr(aten, name).Tensor, getattr(aten, name).Scalar):
            table[operator] = partial(_promoted, operator)
    for operator in (getattr(aten, name).default for name in _OF_REALS):
        table[operator] = partial(_of_a_real, operator)
    table[aten.addmm.default], table[aten.cumsum.default] = _addmm, _cumsum
    table[aten.upsample_nearest2d.vec] = _nearest
    return table


def _product(node: Any, importer: Any) -> Any:
    """Relax's own gives float32 whatever the operands are."""
    left, right = (importer.env[argument] for argument in node.args)
    emit, dtype = importer.block_builder.emit, str(left.ty.dtype)
    if dtype not in ("float16", "bfloat16"):
        return emit(relax.op.matmul(left, right))
    return emit(relax.op.astype(relax.op.matmul(left, right, "float32"), dtype))


_CONVERTERS: dict[str, Callable[..., Any]] = {"mm.default": _product, "bmm.default": _product}


def _as_tensor(array: np.ndarray) -> Any:
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def _as_array(tensor: Any) -> np.ndarray:
    raw = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    dtype = numpy_type(str(tensor.dtype).removeprefix("torch."))
    return raw.view(torch.uint8).numpy().view(dtype).reshape(tuple(tensor.shape))


class TorchOrigin:
    framework = "PyTorch"

    def __init__(self, program: Any) -> None:
        self._program = program

    @cached_property
    def _decomposed(self) -> Any:
        return self._program.run_decompositions(_decompositions())

    def to_relax(self) -> tvm.IRModule:
        try:
            with warnings.catch_warnings(action="ignore"):
                return from_exported_program(
                    self._decomposed, custom_convert_map=_CONVERTERS, run_ep_decomposition=False
                )
        except Exception as error:
            why = last_line(error)
            raise DefinitionError(f"The model cannot be imported: {why:.500}") from error

    def run(self, inputs: Arrays) -> Arrays:
        program, given = self._program, map(_as_tensor, inputs)
        held = {**program.state_dict, **program.constants}
        arguments = [  # Copies, as a model may change its buffers.
            next(given) if spec.target is None else held[spec.target].clone()
            for spec in program.graph_signature.input_specs
        ]
        with torch.no_grad():
            results = torch.fx.Interpreter(program.graph_module).run(*arguments)
        specs = program.graph_signature.output_specs
        if len(specs) == len(results):
            results = [r for r, spec in zip(results, specs, strict=True) if spec.target is None]
        return [_as_array(result) for result in results if result is not None]

    def exposed(self) -> tuple[TorchOrigin, list[str]]:
        every = TorchOrigin(self._program.run_decompositions(_decompositions()))
        every._decomposed, graph = every._program, every._program.graph
        calls = (node for node in graph.nodes if node.op == "call_function")
        nodes = [node for node in calls if torch.is_tensor(node.meta.get("val"))]
        graph.output_node().args = (tuple(nodes),)
        makers = [own if hasattr(own.target, "namespace") else own.args[0] for own in nodes]
        return every, [f"{node.target} (at {node.name!r})" for node in makers]
