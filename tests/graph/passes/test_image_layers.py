"""What only moves an image's elements about gets no layer of its own."""

import numpy as np
import pytest
from small_models import Maker, expected

import searchpolicy as sp


def upsampled_and_joined(kernel):
    m = Maker()
    x = m.input("x", [1, 3, 14, 10])
    fine = m("Conv", x, m.weight(13, 3, 1, 1))
    coarse = m("Conv", x, m.weight(28, 3, 1, 1), strides=[2, 2])
    doubled = m("Resize", coarse, "", m.constant(np.float32([1, 1, 2, 2])), mode="nearest")
    joined = m("Concat", doubled, fine, axis=1)
    y = m("Conv", joined, m.weight(20, 41, kernel, kernel), pads=[kernel // 2] * 4)
    return m.model(m("Conv", m("Relu", y), m.weight(5, 20, 3, 3), pads=[1] * 4))


def split_and_joined():
    m = Maker()
    both = m("Conv", m.input("x", [1, 3, 14, 10]), m.weight(40, 3, 1, 1))
    kept, taken = (
        m("Slice", both, *(m.constant(np.array([n])) for n in (start, start + 20, 1)))
        for start in (0, 20)
    )
    path = m("Conv", taken, m.weight(20, 20, 3, 3), pads=[1] * 4)
    return m.model(m("Conv", m("Concat", kept, taken, path, axis=1), m.weight(9, 60, 1, 1)))


MODELS = {
    "upsampled": (lambda: upsampled_and_joined(1), 4),
    "upsampled and padded": (lambda: upsampled_and_joined(3), 4),
    "split": (split_and_joined, 3),
}


@pytest.mark.parametrize("name", MODELS)
def test_only_the_convolutions_and_the_result_have_layers(name):
    make, convolutions = MODELS[name]
    layers = sp.import_model(make()).graph.layers
    kinds = [layer.name.rpartition("_")[0] for layer in layers]
    assert kinds == [*["conv2d"] * convolutions, "copy"]
    assert all(len(layer.dag.definition.outputs[0].shape) <= 3 for layer in layers)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_they_give_the_same_values(name):
    model = MODELS[name][0]()
    built = sp.import_model(model).build(on_miss="default", verbose=0)
    x = np.random.default_rng(0).standard_normal((1, 3, 14, 10), "float32")
    x[0, 1, 13, 0] = np.nan
    np.testing.assert_allclose(built.run(x)[0], expected(model, x=x)[0], rtol=1e-4, atol=1e-4)
