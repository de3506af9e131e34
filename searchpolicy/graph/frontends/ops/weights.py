"""Large constants, which pass by Relax as parameters, since it would copy them and hash them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
import tvm
from tvm import relax

_LARGEST_INLINE = 1024  # In elements.
_ATTRIBUTE = "searchpolicy.weights"


@dataclass(eq=False)
class Weights:
    """The arrays that stand behind a module's last parameters."""

    arrays: dict[relax.Var, np.ndarray] = field(default_factory=dict)

    def added_to(self, module: tvm.IRModule) -> tvm.IRModule:
        if not self.arrays:
            return module
        main = module["main"]
        params = [*main.params, *self.arrays]
        module["main"] = relax.Function(params, main.body, main.ret_ty, main.is_pure, main.attrs)
        return module.with_attr(_ATTRIBUTE, self)


_weights = ContextVar[Weights]("weights")


@contextmanager
def collecting() -> Iterator[Weights]:
    token = _weights.set(weights := Weights())
    try:
        yield weights
    finally:
        _weights.reset(token)


def as_constant(data: np.ndarray) -> relax.Expr:
    if data.size <= _LARGEST_INLINE or (weights := _weights.get(None)) is None:
        return relax.const(np.asarray(data, order="C"), data.dtype.name)
    var = relax.Var("weight", relax.TensorType(data.shape, data.dtype.name))
    weights.arrays[var] = data
    return var


def is_variable(expr: relax.Expr) -> bool:
    """Whether it is an input or a result of the module that is being built, and no weight."""
    return isinstance(expr, relax.Var) and expr not in _weights.get(Weights()).arrays


def weights_of(module: tvm.IRModule) -> list[np.ndarray]:
    """The values of the last parameters of `main`."""
    weights = module.attrs.get(_ATTRIBUTE) if module.attrs else None
    return [*weights.arrays.values()] if isinstance(weights, Weights) else []
