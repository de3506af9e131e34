"""Store float32 weights in fewer bits, wherever that changes none of their values.

A decoder reads every weight for each token, so its speed is that of the bytes. Most checkpoints
were trained in bfloat16, and `import_model(weights=...)` rounds them to the other two formats.

    Y[j] += X[k] * W[j, k]   ->   Y[j] += X[k] * (code(Q[j, k // 2], k % 2) * S[j, k // 32])
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from searchpolicy.graph.weight_formats import FORMATS, GROUP, Stored, encoded
from searchpolicy.ir.definition.expr import (
    Apply,
    Const,
    Expr,
    Load,
    Tensor,
    Var,
    cast,
    index_op,
    loads,
)
from searchpolicy.ir.definition.graph import Op

from .network import Network, weight_of

_FIELDS, _ZERO_POINT = 2, 8  # Of codes of 4 bits in a byte. Wider words need more registers.
_GLANCE = 4  # Rows that are tried before the whole.


def _lossless(weights: np.ndarray) -> Stored | None:
    """The narrowest form of a matrix that keeps its values. Its groups run along its rows."""
    for name in FORMATS:
        if name != "bfloat16" and weights.shape[1] % GROUP:
            continue
        if encoded(weights[:_GLANCE], name).holds(weights[:_GLANCE]):
            if (stored := encoded(weights, name)).holds(weights):
                return stored
    return None


def _in_bytes(codes: np.ndarray) -> np.ndarray:
    nibbles = (codes + _ZERO_POINT).view(np.uint8)
    return np.ascontiguousarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4)


def matrices_of(op: Op, constants: Mapping[Tensor, np.ndarray]) -> dict[Load, int]:
    """The op's float32 matrix, or the tables that it looks rows up in, each with a dimension.

    That is the one that is summed over, or else the rows' own.
    """
    found, weight = {}, weight_of(op, constants)
    for read in op.reads:
        if read.tensor not in constants or read.dtype != "float32" or len(read.indices) != 2:
            continue
        if read == weight and all(isinstance(index, Var) for index in read.indices):
            summed = [n for n, index in enumerate(read.indices) if index in op.reduce_axes]
            if len(summed) == 1:
                found[read] = summed[0]
        elif not op.reducer and loads(read.indices[0]) and read.indices[1] in op.axes:
            found[read] = 1
    return found


class _Narrower:
    def __init__(self, network: Network) -> None:
        self._network, self.constants = network, dict[Tensor, np.ndarray]()
        self._forms: dict[tuple[Tensor, int], tuple[str, list[Tensor]] | None] = {}

    def _constant(self, data: np.ndarray) -> Tensor:
        self.constants[tensor := Tensor("constant", data.shape, data.dtype.name)] = data
        return tensor

    def _form(self, tensor: Tensor, along: int) -> tuple[str, list[Tensor]] | None:
        if (tensor, along) not in self._forms:
            data, form = self._network.constants[tensor], None
            if stored := _lossless(data if along else data.T):
                codes = _in_bytes(stored.codes) if stored.name == "int4" else stored.codes
                parts = [codes] if stored.scales is None else [codes, stored.scales]
                form = stored.name, [*map(self._constant, parts)]
            self._forms[tensor, along] = form
        return self._forms[tensor, along]

    def _value(self, read: Load, along: int) -> Expr:
        if not (form := self._form(read.tensor, along)):
            return read
        (name, (codes, *scales)), row, k = form, read.indices[1 - along], read.indices[along]

        def part(op: str, divisor: int) -> Expr:
            return index_op(op, k, Const(divisor))

        code: Expr = Load(codes, (row, part("floordiv", _FIELDS) if name == "int4" else k))
        if name == "int4":
            shift = index_op("mul", part("floormod", _FIELDS), Const(4))
            field = Apply("bitand", (Apply("shr", (cast(code, "int32"), shift)), Const(15)))
            code = Apply("sub", (field, Const(_ZERO_POINT)))
        value = cast(code, "float32")
        for tensor in scales:
            scale = cast(Load(tensor, (row, part("floordiv", GROUP))), "float32")
            value = Apply("mul", (value, scale), "float32")
        return value

    def narrowed(self, op: Op) -> Op:
        matrices = matrices_of(op, self._network.constants)
        swaps = {read: self._value(read, along) for read, along in matrices.items()}
        return op.with_reads(swaps) if swaps else op


def narrow_weights(network: Network) -> Network:
    narrower = _Narrower(network)
    return network.with_ops([*map(narrower.narrowed, network.ops)], narrower.constants)
