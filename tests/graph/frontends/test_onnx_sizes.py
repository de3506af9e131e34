"""Which sizes of an ONNX model vary, and decoders whose caches grow."""

import numpy as np
import pytest
from onnx_text import UNTUNED, in_onnx_runtime
from sized_onnx import assert_as_onnx_runtime, imported, model_of
from tvm import relax

import searchpolicy as sp
from searchpolicy.graph.frontends.layers import graph_of_operators
from searchpolicy.graph.frontends.ops.values import Value, build_module
from searchpolicy.graph.passes.caches import with_caches
from searchpolicy.ir.definition.dims import dims_of
from searchpolicy.support.errors import ArgumentError, DefinitionError, UsageError

DECODER = {"B": (1, 2), "T": (1, 5), "P": (0, 6)}


def shapes_of(tensors):
    return {tensor.name: "x".join(map(str, dims_of(tensor))) for tensor in tensors}


def masked(total):
    inputs = f'float[B, T] x, float[B, P] past, float[B, "{total}"] mask'
    return model_of(
        inputs, "present = Concat<axis = 1>(past, x) y = Mul(present, mask)", "y present"
    )


@pytest.mark.parametrize("total", ["total_sequence_length", "P + 1", "P + T"])
def test_a_size_that_must_equal_a_sum_needs_no_range(total):
    samples = {"x": np.ones((1, 1)), "past": np.ones((1, 0)), "mask": np.ones((1, 1))}
    graph = assert_as_onnx_runtime(masked(total), DECODER, samples=samples)
    assert shapes_of(graph.inputs)["mask"] == "BxP + T"
    assert [*graph.sizing.sizes] == [*DECODER] and len(with_caches(graph).caches) == 1


def test_the_range_of_such_a_size_limits_the_sum():
    graph, _ = imported(masked("total"), DECODER | {"total": (1, 6)})
    assert [*graph.sizing.sizes] == [*DECODER]
    assert graph.sizing.admits({"B": 1, "T": 2, "P": 4})
    assert not graph.sizing.admits({"B": 1, "T": 2, "P": 5})


@pytest.mark.parametrize(
    ("more", "wanted"), [({}, "BxP + T"), ({"total": (1, 9)}, "BxP + T"), ({"P": 0}, "BxT")]
)
def test_a_mask_that_is_only_gathered_from_is_as_long_as_the_cache(more, wanted):
    nodes = """present = Concat<axis = 1>(past, x) s = Shape(present) n = Gather(s, one)
        at = Range(zero, n, one) y = Gather<axis = 1>(mask, at)"""
    inputs = "float[B, T] x, float[B, P] past, int64[B, total] mask"
    model = model_of(inputs, nodes, "y present", "int64 zero = {0}, int64 one = {1}")
    assert shapes_of(imported(model, DECODER | more)[0].inputs)["mask"] == wanted


def test_a_past_that_is_always_empty_keeps_a_batch_that_varies():
    graph = assert_as_onnx_runtime(masked("total"), DECODER | {"P": 0})
    assert shapes_of(graph.inputs) == {"x": "BxT", "mask": "BxT"}
    assert shapes_of(graph.effects.empty_inputs.values()) == {"past": "Bx0"}


def test_shapes_name_open_sizes_and_samples_fix_the_rest():
    model = model_of("float[n, ?, height, ?] x", "y = SpaceToDepth<blocksize = 2>(x)")
    graph = assert_as_onnx_runtime(model, {"h": (1, 3), "max": (1, 4)}, {"x": "1x3x2*hx2*max"})
    assert shapes_of(graph.outputs) == {"y": "1x12xhxmax"}
    graph, _ = imported(model, {"n": (1, 3)}, samples={"x": np.ones((2, 3, 4, 6))})
    assert shapes_of(graph.inputs) == {"x": "nx3x4x6"}


@pytest.mark.parametrize(
    ("sizes", "shapes", "why"),
    [
        ({"B": (1, 2), "T": (1, 5)}, {}, r"'past' has the open shape BxP.*--size P=1:512.*sizes="),
        ({"B": (1, 2), "t": (1, 5), "P": 1}, {}, "No input has the size 't'"),
        (DECODER, {"x": (1, "T")}, "'B' is given as B and as 1"),
        (DECODER, {"x": ("B", "U")}, "formulas of B, T, P"),
    ],
)
def test_a_size_that_is_not_settled_is_named(sizes, shapes, why):
    with pytest.raises((UsageError, DefinitionError), match=why):
        imported(masked("total"), sizes, shapes)


def test_a_refusal_is_named_beside_a_size_that_is_left_open():
    model = model_of("float[B, T] x", "y, at = TopK(x, k)", constants="int64[1] k = {1}")
    with pytest.raises(DefinitionError, match="TopK.*open shape BxT"):
        imported(model, {"B": (1, 2)})


def merged():
    branches = """present = If(use_cache) <
        then_branch = cached () => (a) { a = Concat<axis = 1>(past, x) },
        else_branch = first () => (b) { b = Identity(x) }> y = Neg(present)"""
    return model_of("float[B, T] x, float[B, P] past, bool[1] use_cache", branches, "y present")


def test_a_merged_decoder_takes_its_cached_branch_from_the_first_step():
    graph = assert_as_onnx_runtime(merged(), DECODER, samples={"use_cache": np.array([False])})
    assert len(with_caches(graph).caches) == 1
    assert [literal.value for literal in graph.effects.literals.values()] == [True]


@pytest.mark.slow
def test_a_merged_decoder_may_be_told_to_use_no_cache_only_while_that_is_empty():
    built, x = sp.import_model(merged(), sizes=DECODER).build(**UNTUNED), np.ones((1, 2), "float32")
    _, past = built.run(x=x, past=x[:, :0], use_cache=np.array([False]))
    with pytest.raises(ArgumentError, match="use_cache.*made for True"):
        built.run(x=x, past=past, use_cache=np.array([False]))
    assert built.run(x=2 * x, past=past, use_cache=np.array([True]))[0].tolist() == [
        [-1, -1, -2, -2]
    ]


def test_a_branch_on_shapes_is_decided_only_if_it_is_the_same_for_all():
    nodes = """n = Size(x) long = Greater(n, two) y = If(long) <
        then_branch = a () => (a) { a = Concat<axis = 0>(x, x) },
        else_branch = b () => (b) { b = Neg(x) }>"""
    model = model_of("float[T] x", nodes, constants="int64 two = {2}")
    assert shapes_of(assert_as_onnx_runtime(model, {"T": (3, 5)}).outputs) == {"y": "2*T"}
    with pytest.raises(DefinitionError, match=r"If.*changes with the sizes.*2\*T"):
        imported(model, {"T": (2, 5)})


def test_a_long_running_sum_goes_by_blocks():
    model = model_of(
        "int64[T] x", "y = CumSum<exclusive = 1>(x, axis)", constants="int64 axis = {0}"
    )
    assert_as_onnx_runtime(model, {"T": (1, 2000)}, points=[{"T": n} for n in (1, 64, 131)])


@pytest.mark.parametrize(("longest", "is_tested"), [(8, False), (9, True)])
def test_a_gather_by_positions_is_tested_only_if_they_may_be_out_of_range(longest, is_tested):
    nodes = "n = Size(x) at = Range(zero, n, one) y = Gather(table, at)"
    model = model_of(
        "float[T] x, float[8, 2] table", nodes, "y", "int64 zero = {0}, int64 one = {1}"
    )
    graph, _ = imported(model, {"T": (1, longest)})
    assert any("checked_index" in str(layer.dag) for layer in graph.layers) == is_tested


def test_zeros_as_long_as_an_empty_past_need_no_layer():
    nodes = "s = Shape(past) z = ConstantOfShape(s) y = Concat<axis = 1>(z, x)"
    graph = assert_as_onnx_runtime(model_of("float[B, T] x, float[B, P] past", nodes), DECODER)
    assert {shapes_of(layer.outputs).popitem()[1] for layer in graph.layers} == {"BxP + T"}


def test_large_weights_are_not_copied():
    weight, x = np.ones((64, 64), "float32"), relax.Var("x", relax.TensorType([2, 64], "float32"))
    graph = graph_of_operators(build_module([x], lambda: [(Value(x) @ Value(weight)).expr]))
    assert [tensor.name for tensor in graph.inputs] == ["x"]
    assert [data is weight for data in graph.constants.values()] == [True]


QKV = "float[B, T, 32] q, float[B, T, {0}] k, float[B, T, {0}] v"
PASTS = "float[B, 2, P, {0}] pk, float[B, 2, P, {0}] pv, int32[B, total] mask"
TABLES = "float[12, 8] cos, float[12, 8] sin"
LENGTHS = """count = ReduceSum<keepdims = 0>(mask, v1) lasts = Sub(count, unit) s = Shape(mask)
    n = Gather(s, one) total = Cast<to = 6>(n)"""
GROUPED = "y, a, b = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2"
FUSED = {
    "Attention": (
        "float[B, T, 8] x, float[8, 24] w, float[24] c, float[2, B, 2, P, 4] past, "
        "int32[B, total] mask",
        "y, a = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, c, mask, past)",
    ),
    "MultiHeadAttention": (
        f"{QKV.format(32)}, {PASTS.format(16)}",
        "y, a, b = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>"
        '(q, k, v, "", mask, "", pk, pv)',
    ),
    "GroupQueryAttention": (
        f"{QKV.format(16)}, {PASTS.format(8)}",
        f"{LENGTHS} {GROUPED}, local_window_size = 3>(q, k, v, pk, pv, lasts, total)",
    ),
    "GroupQueryAttention with rotation": (
        f"{QKV.format(32).replace('32] q', '64] q')}, {PASTS.format(16)}, {TABLES}",
        f"{LENGTHS} {GROUPED}, do_rotary = 1>(q, k, v, pk, pv, lasts, total, cos, sin)",
    ),
}


def fused(name):
    inputs, nodes = FUSED[name]
    constants = "int64[1] v1 = {1}, int64 one = {1}, int32 unit = {1}"
    return model_of(inputs, nodes, "y a" if name == "Attention" else "y a b", constants)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
def test_a_fused_attention_keeps_its_past_as_a_cache(name):
    sizes = [(2, 5, 0), (1, 3, 4), (2, 1, 6), (1, 1, 0)]
    points = [dict(zip(DECODER, each, strict=True)) for each in sizes]
    graph = assert_as_onnx_runtime(fused(name), DECODER, points=points, mask=lambda *_: 1)
    assert len(with_caches(graph).caches) == len(graph.outputs) - 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model is not verified")
def test_grouped_attention_takes_short_rows_only_in_a_first_prompt():
    model, rng = fused("GroupQueryAttention"), np.random.default_rng(0)
    built = sp.import_model(model, sizes=DECODER).build(**UNTUNED)

    def feeds(past):
        shapes = {"q": (2, 3, 32), "k": (2, 3, 16), "v": (2, 3, 16)}
        shapes |= dict.fromkeys(("pk", "pv"), (2, 2, past, 8))
        mask = np.arange(past + 3) < np.array([[past + 3], [past + 2]])
        reals = {name: rng.random(shape, "float32") for name, shape in shapes.items()}
        return reals | {"mask": mask.astype("int32")}

    assert built.verified or built.why_unverified.startswith("on NaN")
    first = feeds(0)
    for got, right in zip(built.run(**first), in_onnx_runtime(model, first), strict=True):
        np.testing.assert_allclose(got, right, atol=1e-5)
    with pytest.raises(ArgumentError, match="index is out of range"):
        built.run(**feeds(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        (
            f"float[B, T, 32] x, int64[B, T] at, {TABLES}",
            "y = com.microsoft.RotaryEmbedding(x, at, cos, sin)",
        ),
        (
            f"float[B, 2, T, 16] x, int64[B, T] at, {TABLES}",
            "y = RotaryEmbedding(x, cos, sin, at)",
        ),
        (
            "float[B, 4, T, 8] q, float[B, 2, T, 8] k, float[B, 2, 3, 8] past",
            'y, a, b = Attention<is_causal = 1>(q, k, k, "", past, past)',
        ),
        (
            "float[B, T, 8] x, float[8] w",
            "t = com.microsoft.SkipLayerNormalization(x, x, w, w, w) "
            "y = com.microsoft.SkipSimplifiedLayerNormalization(t, x, w)",
        ),
        (
            "int32[B, T] ids, float[6, 8] t, float[8] w",
            "y, n = com.microsoft.EmbedLayerNormalization(ids, ids, t, t, t, w, w, ids)",
        ),
        (
            "float[3, B, 4] x, float[1, 8, 4] w, float[1, 8, 2] r, float[T] other",
            "y = LSTM<hidden_size = 2>(x, w, r)",
        ),
    ],
)
def test_other_layers_take_a_batch_and_a_length(inputs, nodes):
    assert_as_onnx_runtime(model_of(inputs, nodes, opset=23), {"B": (1, 2), "T": (1, 5)})
