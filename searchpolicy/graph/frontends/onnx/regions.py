"""Sampling an image at real coordinates."""

from __future__ import annotations

import itertools
from functools import reduce
from operator import add

import numpy as np
from tvm import te, tirx

from searchpolicy.graph.frontends.ops.formulas import clamp
from searchpolicy.graph.frontends.ops.scalars import Scalar, constant
from searchpolicy.graph.frontends.ops.stages import Index
from searchpolicy.graph.frontends.ops.values import Value, stage
from searchpolicy.ir.definition.dims import fixed

from .node import Converters, Node, widening

converts = Converters()
_MOST_SAMPLES = 1 << 12  # Along one side of a bin. An infinite region must not hang the call.


def _neighbours(at: tirx.Expr, size: int) -> list[tuple[tirx.Expr, tirx.Expr]]:
    """The positions on each side of `at`, with their weights."""
    inside = clamp(Scalar(at), 0, size - 1)
    share, low = inside - inside.call("floor"), inside.astype("int64").expr
    pairs = [(low, 1 - share), (low + 1, share)]
    return [(tirx.max(tirx.min(place, size - 1), 0), weight.expr) for place, weight in pairs]


@converts("RoiAlign", via=widening)
def _align_regions(node: Node) -> Value:
    x, regions = node[0], node[1]
    bins, scale = (node.get("output_height"), node.get("output_width")), node.get("spatial_scale")
    is_centred = node.get("coordinate_transformation_mode") == "half_pixel"
    images = Value(np.arange(fixed(x.shape[0]))).take(node[2], 0)  # This tests their range.

    def real(value: float) -> tirx.Expr:
        return constant(value, x.dtype).expr

    def element(at: Index, source: te.Tensor, box: te.Tensor, image: te.Tensor) -> tirx.Expr:
        samples, places, count = [], [], real(1)
        for axis in (0, 1):
            start, end = (box[at[0], corner - axis] * real(scale) for corner in (1, 3))
            length = end - start if is_centred else tirx.max(end - start, real(1))
            step = length / real(bins[axis])
            across = real(node.get("sampling_ratio"))
            if node.get("sampling_ratio") <= 0:
                across = clamp(Scalar(tirx.ceil(step)), 0, _MOST_SAMPLES).expr
            samples.append(te.reduce_axis((0, across.astype("int32")), "k"))
            within = (samples[-1].var.astype(box.dtype) + 0.5) * step / across
            first = start - 0.5 if is_centred else start
            places.append(first + at[2 + axis].astype(box.dtype) * step + within)
            count *= across
        batch = tirx.max(tirx.min(image[at[0]], x.shape[0] - 1), 0)
        corners = itertools.product(*map(_neighbours, places, map(fixed, x.shape[2:])))
        terms = [source[batch, at[1], row, column] * (a * b) for (row, a), (column, b) in corners]
        edges = zip(places, x.shape[2:], strict=True)
        is_inside = tirx.all(*(tirx.all(place >= -1, place <= size) for place, size in edges))
        if node.get("mode") == "max":  # ONNX takes the largest of the weighted corners.
            return te.max(tirx.Select(is_inside, reduce(tirx.max, terms), real(0)), samples)
        return te.sum(tirx.Select(is_inside, reduce(add, terms) / count, real(0)), samples)

    return stage("roi_align", [regions.shape[0], x.shape[1], *bins], element, x, regions, images)


@converts("AffineGrid", via=widening)
def _affine_grid(node: Node) -> Value:
    theta, sizes = node[0], node.numbers(1)[2:]
    ends = [1 if node.get("align_corners") else 1 - 1 / size for size in sizes]
    lines = [np.linspace(-end, end, size) for end, size in zip(ends, sizes, strict=True)]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], axis=-1)
    rows = theta.like(points.reshape(-1, len(sizes) + 1))
    moved = rows @ theta.transposed([0, 2, 1])
    return moved.reshape([theta.shape[0], *sizes, len(sizes)])
