"""Quantised weights, which stay in their few bits: a product or a look-up unpacks them itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from tvm import te

from searchpolicy.graph.frontends.ops.quantised import BYTES
from searchpolicy.graph.frontends.ops.scalars import Scalar, working_type
from searchpolicy.graph.frontends.ops.stages import Index, reduce_axis
from searchpolicy.graph.frontends.ops.values import Value

from .call import Call, Constant, Converters
from .deferred import Deferred, Read, broadcast_index, deferred, staged

converts = Converters()
# What a model unpacks its weights with.
_ARITHMETIC = frozenset([
    "_to_copy", "prims_convert_element_type", "add", "sub", "mul", "div", "bitwise_and", "cat",
    "bitwise_left_shift", "bitwise_right_shift", "__lshift__", "__rshift__", "remainder",
    "floor_divide",
])  # fmt: skip
_VIEWS = frozenset([
    "view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "alias", "detach", "expand",
    "permute", "slice", "select",
])  # fmt: skip
_PROBED_ROWS = 512


class Unpacked(Constant):
    """A constant that is a `formula` of a table of bytes. torch computes it only if it must."""

    def __init__(self, formula: Value, compute: Callable[[], Constant]) -> None:
        self.formula, self._compute = formula, compute
        self.shape, self.dtype = formula.shape, formula.dtype

    @cached_property
    def tensor(self) -> torch.Tensor:
        return self._compute().tensor


def unpacks(name: str, operands: Sequence[Value]) -> bool:
    """Whether an operator on constants is a step from a table of bytes to wider weights."""
    if not all(x.size for x in operands):
        return False
    if any(isinstance(x, Unpacked) for x in operands):
        return name in _ARITHMETIC or name in _VIEWS
    return name in _ARITHMETIC and any(x.dtype in BYTES and x.rank > 1 for x in operands)


def as_formula(x: object) -> object:
    if isinstance(x, Unpacked):
        return x.formula
    return deferred(x) if isinstance(x, Constant) else x


def _product(a: Value, b: Value) -> Value:
    dtype, batch = working_type(a.dtype), a.shape[:-2]

    def element(at: Index, read: Read) -> Scalar:
        k = reduce_axis(a.shape[-1])
        x, w = read(a, [*at[:-1], k]), read(b, broadcast_index(b, [*at[:-2], k.var, at[-1]]))
        return Scalar(te.sum((x.to(dtype) * w.to(dtype)).expr, k))

    return staged("matmul", [*batch, a.shape[-2], b.shape[-1]], element, [a, b])


def product(a: Value, b: Value) -> Value:
    """`a @ b`."""
    return _product(a, b.formula) if isinstance(b, Unpacked) and a.size else a @ b


@converts("_weight_int8pack_mm")
def _int8_product(op: Call, x: Value, codes: Value, scales: Value) -> Value:
    def element(at: Index, read: Read) -> Scalar:
        return read(sums, at) * read(scales, at[1:]).to(sums.dtype)

    sums = _product(x, deferred(codes).transposed([1, 0]))
    return staged("scale", sums.shape, element, [sums, scales])


def _nibbles(packed: torch.Tensor, group: int, columns: int) -> torch.Tensor:
    """The codes, two to a byte along each row. Their order in `packed` depends on the CPU.

    So they are read off what torch's product makes of an identity.
    """
    unit = torch.zeros(columns // group, len(packed), 2)
    unit[..., 0] = 1
    parts = []
    for rows in torch.arange(columns).split(_PROBED_ROWS):
        identity = (rows[:, None] == torch.arange(columns)).float()
        found = torch.ops.aten._weight_int4pack_mm_for_cpu(identity, packed, group, unit)
        parts.append((found + 8).to(torch.uint8))
    codes = torch.cat(parts).T
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous()


@converts("_weight_int4pack_mm_for_cpu")
def _int4_product(op: Call, x: Value, packed: Value, group: int, factors: Value) -> Value:
    if not (isinstance(packed, Constant) and isinstance(factors, Constant)):
        raise ValueError("its weights must be constant")
    columns, rows = op.examples[0].shape[1], len(packed.tensor)
    codes = Constant(_nibbles(packed.tensor, group, columns))
    scales, zeros = (Constant(part.T.contiguous()) for part in factors.tensor.unbind(2))

    def element(at: Index, read: Read) -> Scalar:
        k, n = at
        byte, shift = read(codes, [n, k // 2]).to("int32"), Scalar(k % 2 * 4).astype("int32")
        scale, zero = (read(each, [n, k // group]).to("float32") for each in (scales, zeros))
        return ((byte >> shift).bit_and(15) - 8).to("float32") * scale + zero

    weights = Deferred("dequantize", [columns, rows], "float32", element, [codes, scales, zeros])
    return _product(x, weights)
