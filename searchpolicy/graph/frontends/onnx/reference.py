"""ONNX's own evaluator, corrected where it departs from the specification.

Its pools drop a NaN and misplace uneven padding, its norms lose the spread around a large mean, and
a few other operators mistake special values or compute float64 in float32. Each class here takes
the place of the operator that it is named after.
"""

from __future__ import annotations

import math
from typing import TypedDict, Unpack

import ml_dtypes
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_log_softmax, op_lrn, op_resize, op_scatter_elements


class _Attributes(TypedDict):
    """Those of a pool."""

    kernel_shape: list[int]
    strides: list[int] | None
    dilations: list[int] | None
    pads: list[int] | None
    auto_pad: str | None
    ceil_mode: int | None
    count_include_pad: int | None


def _along(length: int, axis: int, attributes: _Attributes) -> tuple[np.ndarray, ...]:
    """Each window's positions along one axis, and which lie in the data, or in it and its pads."""
    kernel, mode = attributes["kernel_shape"], attributes.get("auto_pad") or "NOTSET"
    stride = (attributes.get("strides") or [1] * len(kernel))[axis]
    dilation = (attributes.get("dilations") or [1] * len(kernel))[axis]
    before, after = (attributes.get("pads") or [0] * 2 * len(kernel))[axis :: len(kernel)]
    taps = np.arange(kernel[axis]) * dilation
    if mode.startswith("SAME"):
        padding = max(range(0, length, stride)[-1] + taps[-1] + 1 - length, 0)
        before = (padding + (mode == "SAME_LOWER")) // 2
        after = padding - before
    end = length + after - taps[-1]
    end = max(end, min(end + stride - 1, length)) if attributes.get("ceil_mode") else end
    at = np.arange(-before, end, stride)[:, None] + taps
    return at.clip(0, length - 1), (at >= 0) & (at < length), at < length + after


def _pooled(x: np.ndarray, fold: np.ufunc, fill: float, attributes: _Attributes) -> np.ndarray:
    for axis, length in enumerate(x.shape[2:]):
        at, is_data, _ = _along(length, axis, attributes)
        windows = np.where(is_data, np.moveaxis(x, 2 + axis, -1)[..., at], fill)
        x = np.moveaxis(fold.reduce(windows, axis=-1), -1, 2 + axis)
    return x


class MaxPool(OpRun):
    def _run(self, x: np.ndarray, **attributes: Unpack[_Attributes]) -> tuple[np.ndarray]:
        lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
        return (_pooled(x, np.maximum, lowest, attributes).astype(x.dtype),)


class AveragePool(OpRun):
    def _run(self, x: np.ndarray, **attributes: Unpack[_Attributes]) -> tuple[np.ndarray]:
        counts, with_pads = np.ones(()), attributes.get("count_include_pad")
        is_dilated = max(attributes.get("dilations") or [1]) > 1
        for axis, length in enumerate(x.shape[2:]):
            _, is_data, is_padded = _along(length, axis, attributes)
            counted = is_padded | is_dilated if with_pads else is_data
            counts = np.multiply.outer(counts, counted.sum(axis=1))
        return ((_pooled(x.astype(float), np.add, 0, attributes) / counts).astype(x.dtype),)


class LpPool(OpRun):
    def _run(self, x: np.ndarray, p: float, **attributes: Unpack[_Attributes]) -> tuple[np.ndarray]:
        sums = _pooled(np.abs(x.astype(float)) ** p, np.add, 0, attributes)
        return ((sums ** (1 / p)).astype(x.dtype),)


def _standardised(x: np.ndarray, first: int, epsilon: float) -> tuple[np.ndarray, ...]:
    """`x` normalised over the axes from `first`, its mean, and the inverse of its deviation."""
    x, axes = x.astype(float), tuple(range(first % x.ndim, x.ndim))
    mean, scale = x.mean(axes, keepdims=True), (x.var(axes, keepdims=True) + epsilon) ** -0.5
    return (x - mean) * scale, mean, scale


class LayerNormalization(OpRun):
    def _run(
        self, x: np.ndarray, scale: np.ndarray, bias: np.ndarray | None = None, **named: float
    ) -> tuple[np.ndarray, ...]:
        normal, *statistics = _standardised(x, int(named["axis"]), named["epsilon"])
        y = normal * scale + (0 if bias is None else bias)
        return y.astype(x.dtype), *(each.astype("float32") for each in statistics)


class GroupNormalization(OpRun):
    def _run(self, x: np.ndarray, *weights: np.ndarray, **named: float) -> tuple[np.ndarray]:
        groups = int(named["num_groups"])
        grouped = x.reshape(len(x), groups, x.shape[1] // groups, -1)
        scale, bias = (each.reshape(groups, -1, 1) for each in weights)
        y = _standardised(grouped, 2, named["epsilon"])[0] * scale + bias
        return (y.reshape(x.shape).astype(x.dtype),)


class Clip(OpRun):
    def _run(self, x: np.ndarray, *bounds: np.ndarray | None, **named: float) -> tuple[np.ndarray]:
        # A bound that is left out is the type's largest finite number.
        limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else ml_dtypes.finfo(x.dtype)
        given = named | dict(zip(("min", "max"), bounds, strict=False))
        low, high = (
            getattr(limits, n) if given.get(n) is None else given[n] for n in ("min", "max")
        )
        return (np.clip(x, low, high).astype(x.dtype),)


class LogSoftmax(op_log_softmax.LogSoftmax):
    op_domain = ""

    def _run(self, x: np.ndarray) -> tuple[np.ndarray]:
        (y,) = super()._run(np.where(x == np.inf, np.nan, x).astype(x.dtype))
        return (y,)


class ScatterElements(op_scatter_elements.ScatterElements):
    op_domain = ""

    def _run(self, *operands: np.ndarray, axis: int, reduction: str) -> tuple[np.ndarray]:
        x, indices, updates = operands
        (y,) = super()._run(x, indices, updates, axis, reduction)
        if reduction in ("max", "min") and np.isnan(updates).any():
            (has_nan,) = super()._run(np.isnan(x), indices, np.isnan(updates), axis, "max")
            y[has_nan] = np.nan
        return (y,)


class LRN(op_lrn.LRN):
    op_domain = ""

    def _run(self, x: np.ndarray, size: int, **factors: float) -> tuple[np.ndarray]:
        (y,) = super()._run(x, size=size, **{name: float(n) for name, n in factors.items()})
        return (y,)


class Erf(OpRun):
    def _run(self, x: np.ndarray) -> tuple[np.ndarray]:
        return (np.vectorize(math.erf, [float])(x.astype(float)).astype(x.dtype),)


class Pow(OpRun):
    def _run(self, x: np.ndarray, exponent: np.ndarray) -> tuple[np.ndarray]:
        # For one exponent of 0.5 NumPy takes a root, which is NaN at minus infinity.
        return (np.power(x, exponent + np.zeros(x.shape, exponent.dtype)).astype(x.dtype),)


class Resize(op_resize.Resize):
    def _run(self, *operands: np.ndarray, **attributes: float) -> tuple[np.ndarray]:
        # As a float32 it would make the cubic's weights lose digits, whatever the data's type.
        attributes["cubic_coeff_a"] = float(attributes["cubic_coeff_a"])
        if (x := operands[0]).dtype.kind != "f":
            return (super()._run(*operands, **attributes)[0],)
        # It makes an infinity its type's largest number, which from float64 is infinite again.
        return (super()._run(x.astype(float), *operands[1:], **attributes)[0].astype(x.dtype),)


def evaluator(model: onnx.ModelProto) -> ReferenceEvaluator:
    """An evaluator of the model that uses the operators above in place of its own."""
    wants_places = any(n.op_type == "MaxPool" and n.output[1:] for n in model.graph.node)
    pools = [AveragePool, LpPool] if wants_places else [AveragePool, LpPool, MaxPool]
    others = [LayerNormalization, GroupNormalization, Clip, LogSoftmax, ScatterElements, LRN]
    return ReferenceEvaluator(model, new_ops=[*pools, *others, Erf, Pow, Resize])
