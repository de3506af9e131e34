"""The list of built-in operators, and the checks of their arguments."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import SupportsIndex

from tvm import te, tirx

from searchpolicy.ir.definition.expr import is_float
from searchpolicy.support.errors import DefinitionError, suggestion
from searchpolicy.support.units import DTYPES, dtype_name

Tensors = list[te.Tensor]
Workload = Callable[..., Tensors]

BUILT_IN: dict[str, Workload] = {}
DEFAULT_SHAPES: dict[str, tuple[int, ...]] = {}
LARGEST_SIZE = 2**31 - 1


def workload(*default_shape: int, floats_only: bool = False) -> Callable[[Workload], Workload]:
    """Register a built-in operator under its function's name, and check its arguments."""
    dtypes = [t for t in DTYPES if t != "bool" and (is_float(t) or not floats_only)]

    def register(define: Workload) -> Workload:
        name, signature = define.__name__, inspect.signature(define)

        @functools.wraps(define)
        def checked(*args: object, **kwargs: object) -> Tensors:
            given = signature.bind(*args, **kwargs).arguments
            if isinstance(given.get("dtype"), str):
                given["dtype"] = dtype_name(given["dtype"])
            for key, value in given.items():
                if key == "dtype" and value not in dtypes:
                    hint = suggestion(str(value), dtypes)
                    raise DefinitionError(f"{name} cannot take the dtype {value!r}. {hint}")
                if key not in ("dtype", "mode") and not _varies(value):
                    _require_size(name, key, value)
            return define(**given)

        BUILT_IN[name], DEFAULT_SHAPES[name] = checked, default_shape
        return checked

    return register


def _varies(value: object) -> bool:
    """Whether it is a te.var, or a formula of some, such as `P + T`."""
    return isinstance(value, tirx.Expr) and bool(tirx.analysis.undefined_vars(value))


def _require_size(name: str, key: str, value: object) -> None:
    least = 0 if key == "padding" else 1
    if isinstance(value, SupportsIndex) and not isinstance(value, bool):
        with suppress(TypeError):  # Every NumPy array has `__index__`, and most refuse it.
            if least <= operator.index(value) <= LARGEST_SIZE:
                return
    raise DefinitionError(
        f"In the shape of {name}, {key} must be a whole number from {least} to {LARGEST_SIZE}, "
        f"not {value!r}."
    )


def axis(extent: int, name: str) -> tirx.IterVar:
    return te.reduce_axis((0, extent), name)


def reciprocal(size: int | tirx.Var, dtype: str) -> tirx.Expr:
    """`1 / size`, for a size that may vary at run time."""
    if isinstance(size, tirx.Var):
        return (1 / size.astype("float32")).astype(dtype)
    return tirx.const(1 / size, dtype)
