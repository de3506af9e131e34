"""`weights=` rounds a copy of the source, and the library holds the few bits."""

import numpy as np
import pytest
from small_models import Maker, expected

import searchpolicy as sp
from searchpolicy.graph.weight_formats import encoded

RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.normal(size=(64, 40)).astype("float32"), RNG.normal(size=(8, 40)).astype("f4")


def network(first, second):
    m = Maker()
    hidden = m("MatMul", m.input("x", [3, 64]), m.constant(first))
    return m.model(m("Gemm", m("Relu", hidden), m.constant(second), transB=1))


def stored_types(model):
    return sorted(data.dtype.name for data in model.graph.constants.values())


def test_an_onnx_model_is_built_with_its_weights_rounded_along_each_sum():
    source, x = network(FIRST, SECOND), RNG.normal(size=(3, 64)).astype("float32")
    before = source.SerializeToString()
    model = sp.import_model(source, weights="int4")
    assert stored_types(model) == ["bfloat16", "bfloat16", "uint8"]
    built = model.build(on_miss="default", verbose=0)
    first, second = encoded(FIRST.T, "int4").values().T, encoded(SECOND, "bfloat16").values()
    (wanted,) = expected(network(first, second), x=x)
    np.testing.assert_allclose(built.run(x)[0], wanted, atol=1e-3)
    assert built.verified and source.SerializeToString() == before


@pytest.mark.slow
def test_a_table_that_also_makes_the_logits_keeps_eight_bits():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    module = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32, False), nn.Linear(32, 50, False))
    module[2].weight = module[0].weight
    before = module[1].weight.clone()
    model = sp.import_model(module, inputs=torch.arange(5), weights="int4")
    assert {*stored_types(model)} == {"bfloat16", "uint8", "int8"}
    assert model.build(on_miss="default", verbose=0).verified
    assert torch.equal(module[1].weight, before)


@pytest.mark.parametrize(
    ("weights", "words"), [("int5", "Did you mean"), ("int8", "no matrix product")]
)
def test_weights_that_cannot_be_rounded_are_refused(weights, words):
    m = Maker()
    with pytest.raises(sp.UsageError, match=words):
        sp.import_model(m.model(m("Relu", m.input("x", [3, 64]))), weights=weights)
