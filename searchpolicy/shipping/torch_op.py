"""A kernel as a custom operator of PyTorch."""

from __future__ import annotations

import ctypes
import itertools
import operator
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from measure.compiler import compile_function, find_linker

from ..definition.expr import Apply, Const, Expr, Size
from ..errors import UsageError
from ..lowering.build import build
from ..target import is_cuda, require_runnable
from .c_names import parameter_names
from .compiled import Callee
from .openmp import has_openmp, on_openmp

NAMESPACE = "searchpolicy"
_libraries: dict[str, Any] = {}  # An operator lasts as long as its library object.


def _value(expr: Expr, size: Any, torch: Any) -> Any:
    """A bound, for a size that may be one of torch's symbols."""
    if isinstance(expr, Size | Const):
        return size - expr.start if isinstance(expr, Size) else expr.value
    assert isinstance(expr, Apply)
    args = [_value(arg, size, torch) for arg in expr.args]
    if expr.op in ("min", "max"):
        return getattr(torch, f"sym_{expr.op}")(*args)
    name = {"floormod": "mod", "cast": "pos"}.get(expr.op, expr.op)
    return getattr(operator, name)(*args)


def _function(callee: Callee, torch: Any) -> Any:
    if not is_cuda(callee.target):
        library = ctypes.CDLL(torch._C.__file__)
        if has_openmp(library) and find_linker():
            module = compile_function(callee.func, callee.target.config)
            return on_openmp(module, callee.target.config, library)["main"]
        message = "With no OpenMP in torch, or no linker, the operator runs on threads of its own."
        warnings.warn(f"{message} They will compete with torch's.", stacklevel=4)
    return build(callee.func, None, callee.target)["main"]


def _free_name(name: str | None) -> str:
    if name is None:
        return next(n for count in itertools.count() if (n := f"kernel{count}") not in _libraries)
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise UsageError(
            f"An operator's name is letters, digits and underscores, not {name!r:.80}."
        )
    if name in _libraries:
        raise UsageError(f"There is already an operator {NAMESPACE}::{name}.")
    return name


def as_torch_op(callee: Callee, name: str | None, explain: Callable[[Sequence[Any]], Any]) -> Any:
    """`explain` raises the error for arguments that the kernel has refused."""
    try:
        import torch
    except ImportError:
        raise UsageError("as_torch_op needs PyTorch: pip install torch") from None
    require_runnable(callee.target)
    name, function, taken = _free_name(name), _function(callee, torch), callee.taken
    inputs = [n for n in range(len(taken)) if n not in callee.outputs]
    if not inputs:
        raise UsageError("An operator needs at least one input, to tell its device by.")
    results = [(n, taken[n], getattr(torch, taken[n].dtype)) for n in callee.outputs]
    holder, dimension = callee.size_place if callee.sizing else (inputs[0], -1)
    if holder not in inputs:
        raise UsageError("No input's shape tells the size that varies, so no output can be made.")

    def allocate(*given: Any) -> list[Any]:
        made, first = [], given[inputs.index(holder)]
        for _, tensor, dtype in results:
            shape: Any = tensor.shape
            if tensor.bounds and first.dim() > dimension:
                size, pairs = first.shape[dimension], zip(shape, tensor.bounds, strict=True)
                shape = [_value(b, size, torch) if b else n for n, b in pairs]
            made.append(first.new_empty(shape, dtype=dtype))
        return made

    def fake(*given: Any) -> Any:
        made = allocate(*given)
        return tuple(made) if made[1:] else made[0]

    def run(*given: Any) -> Any:
        made = allocate(*given)
        arrays = [tensor.contiguous().detach() for tensor in given]
        for (position, _, _), tensor in zip(results, made, strict=True):
            arrays.insert(position, tensor)
        try:
            function(*arrays)
        except (TypeError, ValueError, RuntimeError, BufferError):
            explain(arrays)
            raise
        return tuple(made) if made[1:] else made[0]

    words = parameter_names(taken[n].name for n in inputs)
    listed = ", ".join(f"Tensor {word}_" for word in words)
    library = _libraries[name] = torch.library.Library(NAMESPACE, "FRAGMENT")
    library.define(f"{name}({listed}) -> ({', '.join(['Tensor'] * len(results))})")
    library.impl(name, run, "CUDA" if is_cuda(callee.target) else "CPU")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default
