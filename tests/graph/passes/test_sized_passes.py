"""The passes keep a model's meaning at every size, and give it layers that can be fast."""

import numpy as np
import pytest
from sized_onnx import imported, model_of
from tvm import relax

import searchpolicy as sp
from searchpolicy.graph.frontends.layers import graph_of_operators
from searchpolicy.graph.frontends.ops.sizes import as_tir, varying
from searchpolicy.graph.frontends.ops.values import Value, build_module, concatenated, emit
from searchpolicy.graph.graph import SizeCarrier
from searchpolicy.graph.passes.pipeline import CHANNELS_LAST, GraphsByLayout
from searchpolicy.graph.weight_formats import FORMATS, encoded
from searchpolicy.ir.definition.dims import dims_of, shape_at, value_at
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.ir.reference.evaluator import evaluate

SIZING = Sizing.of({"B": (1, 3), "T": (1, 40), "P": (0, 50)}, may_be_empty=True)
B, T, P = SIZING.dims.values()
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("float32")


def graph_of(function, *shapes, were_rounded=False):
    with varying(SIZING):
        types = (relax.TensorType([*map(as_tir, shape)], "float32") for shape in shapes)
        params = [relax.Var(f"x{n}", kind) for n, kind in enumerate(types)]
        module = build_module(params, lambda: [y.expr for y in function(*map(Value, params))])
    return GraphsByLayout(graph_of_operators(module, sizing=SIZING), were_rounded)[CHANNELS_LAST]


def outputs_at(graph, point, *inputs):
    """Run the cases that the point calls for, by the float64 reference."""
    memory = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
    for layer in graph.layers:
        size, low, high = layer.condition
        if low <= value_at(size, point) <= high:
            local = {name: value_at(meaning, point) for name, meaning in layer.sizes.items()}
            definition = layer.case.at(local).definition
            pairs = [*zip(definition.arguments, layer.arguments, strict=True)]
            given = {
                seen: memory[tensor].reshape(seen.shape)
                for seen, tensor in pairs
                if not definition.is_output(seen) and not isinstance(tensor, SizeCarrier)
            }
            found = evaluate(definition, given, RNG)
            made = {t: found[seen].data.astype(t.dtype) for seen, t in pairs if seen in found}
            memory |= made
            for cache in (cache for cache in graph.caches if cache.rows in made):
                memory[cache.whole].reshape(-1)[-made[cache.rows].size :] = made[cache.rows].flat
    return [memory[t].reshape(shape_at(dims_of(t), point)) for t in graph.outputs]


KEYS, MIX = normal(32, 32) / 6, normal(32, 32)


def attention(x, past):
    def heads(rows):
        return rows.reshape([B, T, 4, 8]).transposed([0, 2, 1, 3])

    present = concatenated([past, heads(x.reshape([B * T, 32]) @ Value(KEYS))], 2)
    keys = present.reshape([B * 4, P + T, 8])
    scores = heads(x).reshape([B * 4, T, 8]) @ keys.transposed([0, 2, 1])
    mixed = (emit(relax.op.nn.softmax, scores, -1) @ keys).reshape([B, 4, T, 8])
    return mixed.transposed([0, 2, 1, 3]).reshape([B, T, 32]) @ Value(MIX), present


@pytest.fixture(scope="module")
def decoder():
    return graph_of(attention, [B, T, 32], [B, 4, P, 8])


@pytest.mark.parametrize(("b", "t", "p"), [(1, 1, 0), (3, 1, 7), (2, 19, 50)])
def test_a_decoder_adds_to_its_cache_in_place(decoder, b, t, p):
    x, whole = normal(b, t, 32), normal(p + t, b, 4, 8)
    keys = np.concatenate([whole[:p], (x @ KEYS).reshape(b, t, 4, 8).swapaxes(0, 1)])
    weights = np.exp(np.einsum("bthd,sbhd->bhts", x.reshape(b, t, 4, 8), keys))
    mixed = np.einsum("bhts,sbhd->bthd", weights / weights.sum(-1, keepdims=True), keys)
    (y,) = outputs_at(decoder, {"B": b, "T": t, "P": p}, x, whole)
    np.testing.assert_allclose(whole, keys, atol=1e-5)
    np.testing.assert_allclose(y, mixed.reshape(b, t, 32) @ MIX, atol=1e-4)


def test_products_see_a_batch_and_a_length_as_one_size(decoder):
    kinds = {layer.name.split("_")[0] for layer in decoder.layers}
    assert kinds == {"matmul", "append", "attention"}
    products = (layer for layer in decoder.layers if layer.name.startswith("matmul"))
    assert {size for layer in products for size in layer.sizes.values()} == {B * T}


def test_the_cases_of_a_layer_cover_its_range_once(decoder):
    ends = [layer.condition[1:] for layer in decoder.layers if layer.name.startswith("matmul_1")]
    assert [n for low, high in ends for n in range(low, high + 1)] == [*range(1, 121)]


@pytest.mark.parametrize(("b", "t"), [(1, 1), (2, 3), (3, 2)])
def test_a_reshape_that_mixes_sizes_keeps_its_divisions(b, t):
    graph = graph_of(lambda x: [x.reshape([T, B]).transposed([1, 0]) + x], [B, T])
    (y,) = outputs_at(graph, {"B": b, "T": t, "P": 0}, x := normal(b, t))
    np.testing.assert_allclose(y, x.reshape(t, b).T + x, rtol=1e-6)


SQUARE = {"H": (1, 6), "W": (1, 6)}
SIDES = "s = Shape(x) h = Gather(s, zero) w = Gather(s, one) r = Range(zero, w, one)"
NUMBERS = "int64 zero = {0}, int64 one = {1}, int64 large = {1000000007}"


def onnx_graph(inputs, nodes, outputs="y", sizes=SQUARE):
    operators, _ = imported(model_of(inputs, nodes, outputs, NUMBERS), sizes)
    return GraphsByLayout(operators)[CHANNELS_LAST]


def test_layers_that_swap_two_sizes_of_one_range_share_no_kernel():
    nodes = "a = Add(x, r) b = Mul(a, h) y = Add(b, w) c = Add(z, r) d = Mul(c, w) v = Add(d, h)"
    graph = onnx_graph("int64[H, W] x, int64[H, W] z", f"{SIDES} {nodes}", "y v")
    y, v = outputs_at(graph, {"H": 2, "W": 3}, x := np.ones((2, 3), "int64"), x)
    np.testing.assert_array_equal([y[0], v[0]], [[5, 7, 9], [5, 8, 11]])


@pytest.mark.slow
def test_a_formula_of_sizes_may_outgrow_32_bits():
    model = model_of("int64[H, W] x", f"{SIDES} k = Mul(h, large) y = Add(x, k)", "y", NUMBERS)
    built = sp.import_model(model, sizes=SQUARE).build(on_miss="default", verbose=0)
    np.testing.assert_array_equal(built.run(x=np.ones((5, 2), "int64"))[0], 5_000_000_036)


@pytest.mark.parametrize(
    ("inputs", "nodes", "words"),
    [
        (
            "float[H, 4] x, int64[W, 1] z",
            "y = GatherND<batch_dims = 1>(x, z)",
            "H, which is shorter",
        ),
        ("float[1, H, 4] x, float[2, 6, 1] z", "y = Conv(x, z)", "H channels"),
    ],
)
def test_an_axis_that_may_outrun_a_dimension_is_refused(inputs, nodes, words):
    sizes = {name: ends for name, ends in SQUARE.items() if name in inputs}
    with pytest.raises(sp.DefinitionError, match=words):
        onnx_graph(inputs, nodes, sizes=sizes)


@pytest.mark.slow
def test_a_call_with_more_rows_of_indices_than_of_data_is_an_error():
    model = model_of("float[H, 4] x, int64[W, 1] z", "y = GatherElements<axis = 1>(x, z)")
    built = sp.import_model(model, sizes={"H": (4, 6), "W": (1, 5)})
    with pytest.warns(UserWarning):  # The source cannot run at every size either.
        built = built.build(on_miss="default", verbose=0)
    x = normal(4, 4)
    np.testing.assert_array_equal(built.run(x=x, z=np.ones((3, 1), "int64"))[0], x[:3, 1:2])
    with pytest.raises(Exception, match="index is out of range"):
        built.run(x=x, z=np.ones((5, 1), "int64"))


def test_only_a_cache_may_be_empty():
    with pytest.raises(sp.DefinitionError, match="dimension of P, which may be 0"):
        graph_of(lambda x: [x + x], [P, 4])


@pytest.mark.parametrize(("name", "bits"), [*zip(FORMATS, (4.5, 8.5, 16), strict=True), ("", 32)])
def test_weights_take_the_fewest_bits_that_hold_them(name, bits):
    weights = normal(24, 64) * np.logspace(-9, 3, 24, dtype="float32")[:, None]
    weights[:4] = 0  # These alone fit any format.
    weights = encoded(weights, name).values() if name else weights
    graph = graph_of(lambda x: [x @ Value(weights.T)], [T, 64], were_rounded=True)
    assert sum(data.nbytes for data in graph.constants.values()) == weights.size * bits / 8
    x = np.eye(64, dtype="float32")
    rows = [outputs_at(graph, {"T": 32}, part)[0] for part in (x[:32], x[32:])]
    np.testing.assert_array_equal(np.concatenate(rows), weights.T)


@pytest.mark.parametrize(("name", "steps"), [("int4", 7.9), ("int8", 250)])
def test_rounding_moves_a_weight_by_a_step_at_most(name, steps):
    weights = normal(50, 32)
    error = np.abs(encoded(weights, name).values() - weights)
    assert 0 < (error.max(1) / np.abs(weights).max(1)).max() < 1 / steps
