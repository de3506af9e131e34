"""ONNX models give their source's results on special values, large means and whole numbers."""

import numpy as np
import pytest
from numpy import inf, nan
from onnx_text import UNTUNED, assert_outputs, function_of
from small_models import Maker, expected

import searchpolicy as sp
from searchpolicy.support.errors import SearchPolicyError

LOWEST = np.finfo("float32").min


def test_a_quotient_is_exact_before_a_step():
    call = function_of("""
        (float[256] x) => (float[256] low, float[256] high, int32[256] whole, bool[256] is_whole)
        <float large = {41}, float small = {7}> {
            first = Div(x, large)
            second = Div(x, small)
            low = Floor(first)
            high = Ceil(second)
            whole = Cast<to = 6>(first)
            is_whole = Equal(first, low)
        }""")
    counts = np.arange(256)
    assert_outputs(call(counts * 41), low=counts, whole=counts, is_whole=[True] * 256)
    assert_outputs(call(counts * 7), high=counts)


def test_nan_and_infinities_pass_through_functions():
    call = function_of("""
        (float[4] x) => (
            float[4] relu, float[4] sign, float[4] clip, float[4] max, float[4] min,
            float[4] cleaned, float[4] difference, float[4] product, bool[4] not_less, float[4] erf
        ) <float zero = {0}, float one = {1}> {
            relu = Relu(x)
            sign = Sign(x)
            clip = Clip(x, zero, one)
            max = Max(one, x)
            min = Min(x, one)
            is_number = Equal(x, x)
            cleaned = Where(is_number, x, zero)
            difference = Sub(x, x)
            product = Mul(x, zero)
            less = Less(x, one)
            not_less = Not(less)
            erf = Erf(x)
        }""")
    assert_outputs(
        call([nan, inf, -inf, 0]),
        relu=[nan, inf, 0, 0],
        sign=[nan, 1, -1, 0],
        clip=[nan, 1, 0, 0],
        max=[nan, inf, 1, 1],
        min=[nan, 1, -inf, 0],
        cleaned=[0, inf, -inf, 0],
        difference=[nan, nan, nan, 0],
        product=[nan, nan, nan, 0],
        not_less=[True, True, False, False],
        erf=[nan, 1, -1, 0],
    )


def test_functions_keep_their_digits_at_the_extremes():
    call = function_of("""
        (float[3] x) => (float[3] gelu, float[3] elu, float[3] softplus, float[3] rounded)
        <float magic = {12582912}> {
            gelu = Gelu(x)
            elu = Elu(x)
            softplus = Softplus(x)
            shifted = Add(x, magic)
            rounded = Sub(shifted, magic)
        }""")
    found = call([-1e9, -1e-9, -30.3])
    assert found["gelu"][0] == 0
    assert found["elu"][1] == pytest.approx(-1e-9, rel=1e-6, abs=0)
    assert found["softplus"][2] == pytest.approx(np.exp(-30.3), rel=1e-5, abs=0)
    assert found["rounded"][1:].tolist() == [0, -30]


def test_the_largest_of_special_rows():
    call = function_of("""
        (float[3,3] x) => (int64[3] first, int64[3] least, float[3] top) <int64[1] axes = {1}> {
            first = ArgMax<axis = 1, keepdims = 0>(x)
            least = ArgMin<axis = 1, keepdims = 0>(x)
            top = ReduceMax<keepdims = 0>(x, axes)
        }""")
    found = call([[-inf] * 3, [LOWEST] * 3, [1, nan, 2]])
    assert_outputs(found, first=[0, 0, 1], least=[0, 0, 1], top=[-inf, LOWEST, nan])


def test_float16_sums_do_not_overflow():
    call = function_of("""
        (float16[1,1,32,32] x) => (float16 mean, float16[1,1,1,1] all, float16[1,1,2,2] pooled) {
            mean = ReduceMean<keepdims = 0>(x)
            all = GlobalAveragePool(x)
            pooled = AveragePool<kernel_shape = [16, 16], strides = [16, 16]>(x)
        }""")
    assert_outputs(call(np.full((1, 1, 32, 32), 1000)), mean=1000, all=1000, pooled=1000)


@pytest.mark.slow
def test_norms_of_a_flat_image_and_of_a_large_mean():
    call = function_of("""
        (float[1,2,256] x) => (float[1,2,256] group, float[1,2,256] instance, float[1,2,256] layer)
        <float[2] ones = {1, 1}, float[2] zeros = {0, 0}, int64[1] length = {256}> {
            group = GroupNormalization<num_groups = 2>(x, ones, zeros)
            instance = InstanceNormalization(x, ones, zeros)
            scale = ConstantOfShape<value = float[1] {1}>(length)
            layer = LayerNormalization(x, scale)
        }""")
    x = np.float32([[np.full(256, 77.7), np.random.default_rng(0).normal(300, 0.1, 256)]])
    centred = x - x.mean(axis=2, keepdims=True, dtype=float)
    wanted = centred / np.sqrt(centred.var(axis=2, keepdims=True) + 1e-5)
    for name, got in call(x).items():
        np.testing.assert_allclose(got, wanted, atol=1e-3, err_msg=name)


def test_integers_wrap():
    call = function_of("""
        (int32[1] x) => (int32[1] y) <int32 factor = {65536}> {
            product = Mul(x, factor)
            y = Div(product, factor)
        }""")
    assert_outputs(call([40000]), y=[-25536])


@pytest.mark.slow
def test_a_convolution_keeps_an_outlier_to_its_windows():
    m = Maker()
    x = m("Conv", m.input("x", [1, 64, 28, 28]), m.weight(64, 64, 3, 3), pads=[1] * 4)
    model = m.model(x)
    built = sp.import_model(model).build(**UNTUNED)
    assert any("winograd" in layer["kernel"] for layer in built.layers)
    x = np.random.default_rng(0).normal(size=(1, 64, 28, 28)).astype("float32")
    (wanted,), got = expected(model, x=x), np.empty_like(x)
    is_apart = np.ones(x.shape, bool)
    is_apart[..., 8:11, 8:11] = False
    for outlier in (nan, 1e8):
        x[0, 5, 9, 9] = outlier
        built(x, got)
        np.testing.assert_allclose(got[is_apart], wanted[is_apart], atol=1e-3)


@pytest.mark.parametrize(
    ("node", "shape", "wanted"),
    [
        ("Gather<axis = 1>(x, i)", "2,1,2", [[[2, 0]], [[5, 3]]]),
        ("GatherElements<axis = 1>(x, i)", "1,2", [[2, 0]]),
        ("GatherND(x, i)", "1", [3]),
        ("ScatterElements<axis = 1>(x, i, pair)", "2,3", [[8, 1, 7], [3, 4, 5]]),
        ("ScatterND(x, i, single)", "2,3", [[0, 1, 2], [9, 4, 5]]),
    ],
)
def test_an_index_outside_its_table_fails_the_call(node, shape, wanted):
    call = function_of(f"""
        (float[2,3] x, int64[1,2] i) => (float[{shape}] y)
        <float[1,2] pair = {{7, 8}}, float[1] single = {{9}}> {{ y = {node} }}""")
    table = np.arange(6).reshape(2, 3)
    for outside in (3, -4, 2**40):
        with pytest.raises(SearchPolicyError, match="index"):
            call(table, [[0, outside]])
    assert_outputs(call(table, [[-1, 0]]), y=wanted)


def test_a_shift_beyond_the_width_leaves_nothing():
    call = function_of("""
        (uint32[4] x, uint32[4] by) => (uint32[4] left, uint32[4] right, uint32[4] sign) {
            left = BitShift<direction = "LEFT">(x, by)
            right = BitShift<direction = "RIGHT">(x, by)
            sign = Sign(by)
        }""")
    found = call([6, 2**31 + 1, 6, 6], [0, 31, 32, 33])
    assert_outputs(found, left=[6, 2**31, 0, 0], right=[6, 1, 0, 0], sign=[0, 1, 1, 1])


@pytest.mark.filterwarnings("ignore:The model is not verified")
def test_the_top_of_a_row_puts_nan_first_and_orders_all_of_uint64():
    call = function_of("""
        (float[5] x, uint64[3] n) => (int64[3] reals, int64[3] wholes) <int64[1] k = {3}> {
            a, reals = TopK(x, k)
            b, wholes = TopK(n, k)
        }""")
    found = call([-2, -inf, nan, -1, -3], [1, 2**63 + 5, 7])
    assert_outputs(found, reals=[2, 3, 0], wholes=[1, 2, 0])


def test_a_mean_counts_padding_only_if_told_to():
    window = "kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1"
    call = function_of(f"""
        (float[1,1,4] x) => (float[1,1,3] bare, float[1,1,3] padded) {{
            bare = AveragePool<{window}>(x)
            padded = AveragePool<{window}, count_include_pad = 1>(x)
        }}""")
    assert_outputs(call([[[6, 6, 6, 6]]]), bare=[[[6, 6, 6]]], padded=[[[4, 6, 3]]])
