"""Valid ONNX is imported with the types that it declares, or is refused for its true cause."""

import numpy as np
import onnx
import pytest
from onnx_text import UNTUNED, assert_outputs, function_of, parsed
from small_models import Maker, perceptron

import searchpolicy as sp
from searchpolicy.graph.frontends.onnx.converters import CONVERTERS
from searchpolicy.graph.frontends.onnx.file import OnnxSource, load_onnx


def test_constants_of_every_kind_and_what_follows_from_shapes():
    call = function_of("""
        (float[2,3] x) => (float[3,2] y, int64[2] less, int64[2] negated, int64 rank) {
            half = Constant<value_float = 0.5>()
            turned = Constant<value_ints = [3, 2]>()
            pair = Constant<value_floats = [1.0, 2.0]>()
            one = Constant<value_int = 1>()
            scaled = Mul(x, half)
            reshaped = Reshape(scaled, turned)
            y = Add(reshaped, pair)
            shape = Shape(x)
            same = Identity(shape)
            less = Sub(same, one)
            negated = Neg(shape)
            rank = Size(shape)
        }""")
    found = call([[0, 2, 4], [6, 8, 10]])
    assert_outputs(found, y=[[1, 3], [3, 5], [5, 7]], less=[1, 2], negated=[-2, -3], rank=2)


def test_outputs_have_their_declared_types():
    call = function_of("""
        (int64[2] i, float[2] x) => (float[2,3] hot, float[2] kept, bool[2] mask)
        <int64 depth = {3}, float[2] values = {0.5, 2}> {
            hot = OneHot(i, depth, values)
            kept, mask = Dropout(x)
        }""")
    found = call([-1, 0], [3, 4])
    assert_outputs(found, hot=[[0.5, 0.5, 2], [2, 0.5, 0.5]], kept=[3, 4], mask=[True, True])


def test_a_scatter_with_constant_indices():
    call = function_of("""
        (float[1,5] x, float[1,2] new) => (float[1,5] y) <int64[1,2,2] at = {0, 1, 0, 3}> {
            y = ScatterND(x, at, new)
        }""")
    assert_outputs(call([[0, 1, 2, 3, 4]], [[10, 30]]), y=[[0, 10, 2, 30, 4]])


def test_integers_divide_by_an_input_even_if_it_is_zero():
    call = function_of("""
        (int32[4] a, int32[4] b) => (int32[4] quotient, int32[4] rest) {
            quotient = Div(a, b)
            rest = Mod(a, b)
        }""")
    found = call([-9, 9, 5, -(2**31)], [4, -4, 0, -1])
    assert_outputs(found, quotient=[-2, -2, 0, -(2**31)], rest=[3, -3, 0, 0])


@pytest.mark.filterwarnings("ignore:The model is not verified")
def test_a_range_between_vectors_of_one_element():
    call = function_of("""(float[3] x) => (float[3] y) <float[1] one = {1}, float[1] four = {4}> {
        steps = Range(one, four, one)
        y = Add(x, steps)
    }""")
    assert_outputs(call([10, 20, 30]), y=[11, 22, 33])


def test_an_empty_tensor_inside_the_graph():
    call = function_of("""
        (float[3] x) => (float[3] joined, float total) <int64[1] one = {1}> {
            nothing = Slice(x, one, one)
            joined = Concat<axis = 0>(nothing, x)
            total = ReduceSum<keepdims = 0>(nothing)
        }""")
    assert_outputs(call([1, 2, 3]), joined=[1, 2, 3], total=0)


AS_ONNX_RUNTIME = {
    "attention": (23, """
        (float[1,2,3,4] q, float[1,2,5,4] k, float[1,2,5,4] v) => (float[1,2,3,4] y) {
            y = Attention<is_causal = 1>(q, k, v)
        }"""),
    "its own operators": (17, """
        (float[1,3,4] x, float[4,12] w, float[12] b) => (float[1,3,4] y, float[1,3,4] z)
        <float scale = {0.01}, int16 zero = {3}> {
            y = com.microsoft.Attention<num_heads = 2>(x, w, b)
            whole = com.microsoft.QuantizeLinear(x, scale, zero)
            z = com.microsoft.DequantizeLinear(whole, scale, zero)
        }"""),
    "an axis that one operand has": (17, """
        (float[2,3] x, float[3,4] w) => (float[2] y) {
            y = Einsum<equation = "ab,bc->a">(x, w)
        }"""),
    "running products, reversed rows and unit rows": (26, """
        (float[3,2] x) => (float[3,2] y, float[3,2] z, float[3,2] unit, int32[3,2] bits)
        <int64 axis = {0}, int64[2] lengths = {2, 3}, float[3,1] kept = {1, 0, 1}> {
            y = CumProd<exclusive = 1, reverse = 1>(x, axis)
            z = ReverseSequence(x, lengths)
            with_zeros = Mul(x, kept)
            unit = LpNormalization(with_zeros)
            bits = BitCast<to = 6>(x)
        }"""),
    "a window of an older opset": (17, """
        (float[5] x) => (float[5] y) <int64 size = {5}> {
            window = HammingWindow(size)
            y = Mul(x, window)
        }"""),
    "an old softmax": (11, "(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax(x) }"),
    "a scale that gives no whole size": (17, """
        (float[1,2,7,7] x) => (float[1,2,3,3] y) <float[4] scales = {1, 1, 0.5, 0.5}> {
            y = Resize<mode = "linear">(x, "", scales)
        }"""),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", AS_ONNX_RUNTIME)
def test_results_are_those_of_onnx_runtime(name):
    opset, graph = AS_ONNX_RUNTIME[name]
    model, rng = parsed(graph, opset), np.random.default_rng(0)
    shapes = ([d.dim_value for d in x.type.tensor_type.shape.dim] for x in model.graph.input)
    inputs = [rng.normal(size=shape).astype("float32") for shape in shapes]
    found = function_of(graph, opset)(*inputs).values()
    for got, wanted in zip(found, OnnxSource(model, {}, "").run(inputs), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (
            "(float[0,3] x) => (float[0,3] y) { y = Relu(x) }",
            "all its outputs are empty.* open size",
        ),
        ("(float[N] x) => (float[N] y) { y = Relu(x) }", "the open shape N"),
        ("(float[3] x) => (double[3] y) { y = Relu(x) }", "float32, but is declared as float64"),
        ("(float[3] x) => (int64[1,N] y) { y = NonZero(x) }", "NonZero .* depends on the model's"),
        (
            "(float[4] x, int64[2] s) => (float[2,2] y) { y = Reshape(x, s) }",
            "Reshape .* its input 's' depends on the model's data",
        ),
        (
            "(float[3] x) => (float y) <int64 i = {3}> { y = Gather(x, i) }",
            "Gather .* index 3 is outside an axis of 3",
        ),
        ("(float[3] x, float[4] z) => (float[3] y) { y = Add(x, z) }", "Add .* not valid ONNX"),
        ("(float[2,2] x) => (float y) { y = Det(x) }", "not supported: 'Det'"),
        (
            "(float[1,2,4] x, float[4,12] w) => (float[1,2,4] y) "
            "{ y = com.microsoft.Attention(x, w) }",
            "Attention .* its attribute num_heads is missing",
        ),
    ],
)
def test_a_refusal_names_its_cause(graph, cause):
    with pytest.raises(sp.DefinitionError, match=cause):
        sp.import_model(parsed(graph))


def test_too_many_operators_are_refused_before_any_is_converted(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Relu", lambda node: pytest.fail("It was converted."))
    m = Maker()
    x = m.input("x", [2])
    for _ in range(10_200):
        x = m("Relu", x)
    with pytest.raises(sp.DefinitionError, match="10200 operators, and the limit is 10000"):
        sp.import_model(m.model(x))


@pytest.fixture
def linked(tmp_path):
    """As in the Hugging Face cache, where both files are links to blobs in another folder."""
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    path = tmp_path / "snapshot/model.onnx"
    onnx.save(perceptron(), path, save_as_external_data=True, location="model.data")
    for name, blob in (("model.onnx", "1f"), ("model.data", "2e")):
        path.with_name(name).rename(tmp_path / "blobs" / blob)
        path.with_name(name).symlink_to(f"../blobs/{blob}")
    return path


def test_weights_behind_symbolic_links(linked):
    first, second = map(onnx.numpy_helper.to_array, perceptron().graph.initializer)
    x, y = np.eye(32, dtype="float32"), np.empty((32, 32), "float32")
    sp.import_model(linked).build(**UNTUNED)(x, y)
    np.testing.assert_allclose(y, first @ second, atol=1e-5)


def test_weights_that_cannot_be_read_are_named(linked):
    data = linked.with_name("model.data").resolve()
    data.write_bytes(data.read_bytes()[:5000])
    with pytest.raises(sp.UsageError, match="'model.data' is too short to hold 'w1'"):
        sp.import_model(linked)
    data.unlink()
    with pytest.raises(sp.UsageError, match="there is no file .*model.data"):
        sp.import_model(linked)


def test_a_model_cannot_name_a_file_outside_its_folder(linked):
    model = load_onnx(str(linked))
    model.graph.initializer[0].external_data[0].value = "../blobs/2e"
    linked.write_bytes(model.SerializeToString())
    with pytest.raises(sp.UsageError, match="outside the model's folder"):
        sp.import_model(linked)


def test_padding_and_resizing_add_no_layers():
    m = Maker()
    pads, scales = np.array([0, 0, 1, 1] * 2), np.array([1, 1, 2, 2], "float32")
    x = m("Pad", m.input("x", [1, 4, 8, 8]), m.constant(pads), mode="reflect")
    x = m("Resize", m("Conv", x, m.weight(4, 4, 3, 3)), "", m.constant(scales), mode="linear")
    layers = sp.import_model(m.model(x)).graph.layers
    assert [layer.name for layer in layers] == ["conv2d_1", "resize_1"]
