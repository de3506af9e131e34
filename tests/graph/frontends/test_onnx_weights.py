"""An ONNX model's large weights stay out of its protobuf, in one copy."""

import mmap

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx_text import UNTUNED
from quantised_models import dynamic
from quantised_models import perceptron as deep_perceptron
from small_models import perceptron

import searchpolicy as sp
from searchpolicy.graph.frontends.importing import operators_of
from searchpolicy.graph.frontends.onnx import weights

X = np.eye(64, dtype="float32")


def product_of(model):
    first, second = map(numpy_helper.to_array, model.graph.initializer)
    return first @ second


def owner_of(data):
    while isinstance(data, np.ndarray | memoryview):
        data = data.base if isinstance(data, np.ndarray) else data.obj
    return data


def saved_apart(folder):
    onnx.save(perceptron(64), folder / "net.onnx", save_as_external_data=True, location="net.data")
    return folder / "net.onnx"


def test_a_large_file_of_weights_is_mapped_and_both_references_read_it(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_LEAST_MAPPED", 1 << 14)
    graph, source = operators_of(saved_apart(tmp_path), {}, {})
    assert [type(owner_of(data)) for data in graph.constants.values()] == [mmap.mmap] * 2
    assert source._model.ByteSize() < 1000
    for run in (source.run, source.run_reference):
        np.testing.assert_allclose(run([X])[0], product_of(perceptron(64)), atol=1e-5)


def test_a_small_file_of_weights_may_be_rewritten_after_the_import(tmp_path):
    _, source = operators_of(saved_apart(tmp_path), {}, {})
    (tmp_path / "net.data").write_bytes(b"")
    np.testing.assert_allclose(source.run([X])[0], product_of(perceptron(64)), atol=1e-5)


def test_a_model_in_memory_is_left_as_it_is():
    model = onnx.load_model_from_string(perceptron(64).SerializeToString() + b"\x32\x02\xe9\xff")
    assert model.doc_string == b"\xe9\xff"  # It is not UTF-8.
    before = model.SerializeToString()
    _, source = operators_of(model, {}, {})
    np.testing.assert_allclose(source.run([X])[0], product_of(model), atol=1e-5)
    assert model.SerializeToString() == before and source._model.ByteSize() < 1000


def test_weights_that_were_not_read_are_refused(tmp_path):
    with pytest.raises(sp.UsageError, match="in a file that was not read"):
        sp.import_model(onnx.load(saved_apart(tmp_path), load_external_data=False))


def test_weights_of_four_bits_are_unpacked():
    tensor = TensorProto(name="w", dims=[256, 256], data_type=TensorProto.INT4)
    tensor.raw_data = np.random.default_rng(0).bytes(256 * 128)
    (model := perceptron()).graph.initializer.append(tensor)
    light, held = weights.set_apart(model)
    assert len(held) == 1
    found = weights.array_of(light.graph.initializer[-1])
    np.testing.assert_array_equal(found, numpy_helper.to_array(tensor))


@pytest.mark.slow
def test_a_quantised_model_with_weights_set_apart_is_checked():
    assert sp.import_model(dynamic(deep_perceptron(4, 128, 2))).build(**UNTUNED).verified
