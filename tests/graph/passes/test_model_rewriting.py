"""A rewrite may reorder a sum. It may not move a value across a floor, or spread a NaN."""

import numpy as np
import pytest
from small_models import Maker, expected

import searchpolicy as sp

UNTUNED = {"on_miss": "default", "verbose": 0}


def output_of(built, like, *inputs):
    output = np.empty_like(like)
    built(*inputs, output)
    return output


def test_a_product_of_whole_numbers_is_divided_exactly():
    m = Maker()
    sums = m("MatMul", m.input("x", [256, 2]), m.constant(np.ones((2, 16), "float32")))
    model = m.model(m("Floor", m("Div", sums, m.constant(np.float32(41)))))
    x = np.outer(np.arange(256), [40, 1]).astype("float32")
    wanted = np.arange(256, dtype="float32").repeat(16).reshape(256, 16)
    got = output_of(sp.import_model(model).build(**UNTUNED), wanted, x)
    np.testing.assert_array_equal(got, wanted)


def residual_block(rows=22, batch=1):
    m = Maker()
    x = m.input("x", [batch, 64, rows, 24])
    y = m("Conv", x, m.weight(64, 64, 3, 3), m.weight(64), pads=[1] * 4)
    return m.model(m("Add", m("LeakyRelu", y), x))


@pytest.mark.parametrize("layout", ["channels-last", "blocked"])
@pytest.mark.slow
def test_winograd_keeps_an_outlier_to_the_windows_that_hold_it(layout):
    model = residual_block()
    built = sp.import_model(model, layout=layout).build(**UNTUNED)
    assert any("winograd" in layer["kernel"] for layer in built.layers)
    for outlier in (np.nan, -np.inf, 1e8, 3e37):
        x = np.random.default_rng(0).random((1, 64, 22, 24), "float32")
        x[0, 5, 9, 7] = x[0, 60, 21, 23] = outlier
        with np.errstate(all="ignore"):
            (wanted,) = expected(model, x=x)
        np.testing.assert_allclose(output_of(built, wanted, x), wanted, rtol=1e-3, atol=1e-4)


def cropped_convolution():
    m = Maker()
    starts, ends, axes = (m.constant(np.array([n])) for n in (0, 22, 2))
    x = m("Slice", m.input("x", [1, 64, "n", 24]), starts, ends, axes)
    return m.model(m("Conv", x, m.weight(64, 64, 3, 3), pads=[1] * 4))


@pytest.mark.parametrize(
    ("make", "ends", "shapes"),
    [
        (lambda: residual_block(batch="n"), (1, 4), [(n, 64, 22, 24) for n in (1, 2, 3)]),
        (cropped_convolution, (22, 25), [(1, 64, n, 24) for n in (22, 24)]),
    ],
)
@pytest.mark.slow
def test_winograd_does_so_where_a_size_varies(make, ends, shapes):
    built = sp.import_model(model := make(), sizes={"n": ends}).build(**UNTUNED)
    assert any("winograd" in layer["kernel"] for layer in built.layers)
    for shape in shapes:
        x = np.random.default_rng(0).random(shape, "float32")
        x[0, 5, 9, 7], x[-1, 60, 21, 23] = 1e8, np.nan
        with np.errstate(all="ignore"):
            (wanted,) = expected(model, x=x)
        np.testing.assert_allclose(output_of(built, wanted, x), wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("operator", "product_first", "constants"),
    [
        ("Mul", False, 1),
        ("Div", True, 1),
        ("Add", False, 2),
        ("Sub", True, 2),
        ("Sub", False, 2),
        ("Div", False, 2),  # A reciprocal stays, with its constant.
    ],
)
def test_scales_fold_into_the_weights_and_shifts_into_one_bias(operator, product_first, constants):
    m = Maker()
    product = m("MatMul", m.input("x", [4, 8]), m.weight(8, 16, low=0.5))
    pair = (m("Mul", product, m.weight(16, low=0.5)), m.weight(16, low=0.5))
    model = m.model(m(operator, *(pair if product_first else pair[::-1])))
    imported = sp.import_model(model)
    assert (len(imported.graph.layers), len(imported.graph.constants)) == (1, constants)
    x = np.random.default_rng(0).random((4, 8), "float32")
    (wanted,) = expected(model, x=x)
    got = output_of(imported.build(**UNTUNED), wanted, x)
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
