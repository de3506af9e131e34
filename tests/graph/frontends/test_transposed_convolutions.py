"""A strided transposed convolution multiplies no inserted zeros, and agrees with ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper
from sized_onnx import assert_as_onnx_runtime, model_of

from searchpolicy.graph.frontends.importing import operators_of


def model_with(attributes, weights, sizes="H, 4"):
    model = model_of(f"float[1, 4, {sizes}] x", f"y = ConvTranspose<{attributes}>(x, w)")
    model.graph.initializer.append(numpy_helper.from_array(weights.astype("float32"), "w"))
    return model


def with_special_values(shape, point):
    x = np.random.default_rng(1).normal(size=shape)
    x[0, 0, 0, 1], x[0, 3, -1, -1] = np.inf, np.nan
    return x


@pytest.mark.parametrize(
    ("attributes", "kernel"),
    [
        ("strides = [2, 2], pads = [1, 1, 1, 1]", (4, 4)),
        ("strides = [2, 2], pads = [1, 0, 1, 1], output_padding = [1, 1], group = 2", (3, 3)),
        ("strides = [1, 3], pads = [0, 7, 1, 0], output_padding = [0, 2]", (2, 5)),
        ('strides = [3, 2], auto_pad = "SAME_LOWER", group = 4', (4, 2)),
    ],
)
def test_phases_keep_values_and_infinities_where_they_were(attributes, kernel):
    model = model_with(attributes, np.random.default_rng(0).normal(size=(4, 3, *kernel)))
    graph = assert_as_onnx_runtime(model, {"H": (1, 5)}, x=with_special_values)
    assert any(layer.name.startswith("interleave") for layer in graph.layers)


def test_each_weight_meets_each_input_once():
    graph, _ = operators_of(model_with("strides = [2, 2]", np.ones((4, 3, 2, 2)), "5, 4"), {}, {})
    assert max(layer.dag.flop_ct for layer in graph.layers) == 2 * (4 * 3 * 2 * 2) * (5 * 4)


def test_an_infinite_weight_meets_no_padding():
    weights = np.ones((4, 3, 4, 4))
    weights[0, 0, 3, 3] = np.inf
    assert_as_onnx_runtime(model_with("strides = [2, 2]", weights), {"H": (1, 3)})
