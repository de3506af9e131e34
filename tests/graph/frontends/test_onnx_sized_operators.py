"""Each ONNX operator with sizes that vary agrees with ONNX Runtime, or is refused by name."""

import pytest
from sized_onnx import assert_as_onnx_runtime, imported, model_of

from searchpolicy.support.errors import DefinitionError

SIZES = {"N": (1, 2), "H": (3, 8), "W": (4, 7)}
CONSTANTS = """float[4] bias = {1, 2, 3, 4}, int64[2] axes = {0, -1}, int64 two = {2},
    int64 three = {3}, int64 zero = {0}, int64 one = {1}, int64 last = {-1}, float half = {0.5},
    int64[1] v0 = {0}, int64[1] v1 = {1}, int64[1] v2 = {2}, int64[1] v3 = {3}, int64[1] v5 = {5},
    int64[1] m1 = {-1}, int64[1] m2 = {-2}, int64[1] m9 = {-9},
    int64[1] end = {9223372036854775807},
    int64[8] pads = {0, 0, 2, -1, 0, 0, 1, 2}, float[4] twice = {1, 1, 2, 2},
    float[4] scales = {1, 1, 1.5, 0.5}, float[4] thirds = {1, 1, 1.3, 1}"""
# The shape, its height and width as vectors and as scalars, and the positions of the rows.
PRELUDE = """s = Shape(x) h = Gather(s, v2) w = Gather(s, v3) nc = Slice(s, v0, v2)
    H = Gather(s, two) W = Gather(s, last) rows = Range(zero, H, one)
    column = Unsqueeze(rows, v1)"""
QUICK = """
t = Transpose<perm = [0, 1, 3, 2]>(x) a = Neg(x) b = Neg(t); MatMul(a, b)
t = Range(zero, W, one) a = Neg(t) b = Neg(rows); Concat<axis = 0>(a, b)
Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, k, bias)
AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
n = Mul(h, w) t = Concat<axis = 0>(v0, m1, n); Reshape(x, t)
n = Div(w, v2) t = Neg(n); Slice(x, t, end, v3)
f = Cast<to = 1>(W) r = Sqrt(f); Div(x, r)
c = Equal(s, m1) t = Where(c, v1, s); Expand(half, t)
"""
SLOW = """
Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, k)
ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, k, bias)
MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)
MaxPool<kernel_shape = [2, 2], strides = [2, 2], auto_pad = "SAME_LOWER">(x)
AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)
AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(x)
LpPool<kernel_shape = [2, 2]>(x)
LRN<size = 3>(x)
GlobalAveragePool(x)
GlobalMaxPool(x)
ReduceMean(x, axes)
ReduceLogSumExp<keepdims = 0>(x, m1)
ArgMax<axis = 2, select_last_index = 1>(x)
ArgMin<axis = -1, keepdims = 0>(x)
Softmax(x)
LogSoftmax<axis = 2>(x)
Hardmax(x)
LayerNormalization<axis = 2>(x, half)
InstanceNormalization(x, bias, bias)
GroupNormalization<num_groups = 2>(x, bias, bias)
t = Abs(bias); BatchNormalization(x, bias, bias, bias, t)
Gelu(x)
com.microsoft.FastGelu(x)
Sigmoid(x)
Clip(x, half)
t = Less(x, half); Where(t, x, half)
t = Transpose<perm = [0, 1, 3, 2]>(x); MatMul(x, t)
t = Flatten<axis = 3>(x); Gemm<transB = 1>(t, t, half)
Einsum<equation = "abcd,abed->ace">(x, x)
Pad(x, pads)
Pad<mode = "reflect">(x, pads)
Pad<mode = "edge">(x, pads)
r = Mod(w, v3) t = Concat<axis = 0>(v0, r); Pad(x, t, half, v3)
Slice(x, m1, m9, v2, m2)
Slice(x, v1, v5, v3)
Gather<axis = 2>(x, last)
Gather<axis = 3>(x, axes)
t = Sub(H, one); Gather<axis = 2>(x, t)
Gather<axis = 2>(x, rows)
t = Neg(rows); Gather<axis = 2>(x, t)
t = Flatten<axis = 0>(x) r = Range(zero, W, one) a = Mul(column, W) b = Add(a, r); Gather<axis = 1>(t, b)
t = Transpose<perm = [2, 3, 0, 1]>(x) a = Mul(column, zero) b = Concat<axis = 1>(column, a); GatherND(t, b)
t = ArgMax<axis = 3>(x); GatherElements<axis = 3>(x, t)
t = ArgMax<axis = 3>(x); GatherND<batch_dims = 3>(x, t)
t = Concat<axis = 0>(v1, v2, v1, v2); Tile(x, t)
t = Concat<axis = 0>(v1, v1, v1, h); Tile(x, t)
Concat<axis = 2>(x, x, x)
a, b = Split<axis = 3, num_outputs = 2>(x); Identity(b)
Trilu<upper = 0>(x)
t = Sub(W, H); Trilu(x, t)
CumSum(x, last)
CumSum<exclusive = 1, reverse = 1>(x, two)
DepthToSpace<blocksize = 2>(x)
DepthToSpace<blocksize = 2, mode = "CRD">(x)
t = Concat<axis = 0>(h, w) c = ConstantOfShape(t); EyeLike<k = 1>(c)
t = Slice(bias, v0, v2); OneHot(rows, W, t)
Resize<mode = "nearest">(x, "", twice)
Resize<mode = "nearest">(x, "", scales)
Resize<mode = "linear">(x, "", scales)
t = Concat<axis = 0>(nc, w, v5); Resize<mode = "cubic">(x, "", "", t)
t = Concat<axis = 0>(nc, v5, h); Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, "", "", t)
f = Cast<to = 1>(w) g = Mul(f, half) c = Ceil(g) t = Cast<to = 7>(c); Slice(x, v0, t, v3)
f = Cast<to = 1>(s) g = Div(f, bias); Add(g, half)
t = ReduceProd(s); Reshape(x, t)
Size(x)
Greater(H, W)
Range(W, zero, last)
t = Transpose<perm = [2, 0, 1, 3]>(x) r = Slice(column, v1, end, v0, v2) u = Slice(t, v0, m1, v0, v2) n = Neg(u); ScatterND(t, r, n)
t = Transpose<perm = [2, 0, 1, 3]>(x); ScatterND<reduction = "add">(t, column, t)
q, a, b = DynamicQuantizeLinear(x) t = Transpose<perm = [0, 1, 3, 2]>(q); MatMulInteger(q, t, b, b)
q, a, b = DynamicQuantizeLinear(x) t, c, d = DynamicQuantizeLinear(k); ConvInteger<pads = [1, 1, 1, 1]>(q, t, b, d)
"""  # noqa: E501


def model(line):
    before, _, last = line.rpartition(";")
    inputs = "float[N, 4, H, W] x, float[4, 4, 3, 3] k"
    return model_of(inputs, f"{PRELUDE} {before} y = {last}", constants=CONSTANTS)


@pytest.mark.parametrize(
    "line",
    [
        *QUICK.strip().splitlines(),
        *(pytest.param(line, marks=pytest.mark.slow) for line in SLOW.strip().splitlines()),
    ],
)
def test_an_operator_agrees_with_onnx_runtime(line):
    assert_as_onnx_runtime(model(line), SIZES)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("a, b = TopK(x, v1); Neg(a)", r"TopK.*cannot take sizes that vary.*\[N, 4, H, W\]"),
        ("Squeeze(x)", "Squeeze.*its rank changes"),
        ("SpaceToDepth<blocksize = 2>(x)", "SpaceToDepth.*cannot become"),
        ("t = Slice(x, v0, v5, v2); Add(t, x)", "Add.*unless H is from 3 to 5"),
        ("t = Concat<axis = 0>(m1, v2); Reshape(rows, t)", r"Reshape.*unless H is 2\*n\. Write"),
        ("t = Sub(h, w); Slice(x, t, end)", "Slice.*depends on whether H - W < 0"),
        ("c = Less(h, w) t = Where(c, h, w); Expand(half, t)", "Expand.*changes with the sizes"),
        ('Resize(x, "", thirds)', "Resize.*scale 1.3 rounds a size that varies"),
        ("MaxPool<kernel_shape = [4, 4]>(x)", "MaxPool.*longer than its padded input, of H"),
        ("t = ArgMax<axis = 3>(x); ScatterND(x, t, x)", "ScatterND"),
        (
            "t = ArgMax<axis = 3>(x) u = Cast<to = 1>(t); ScatterElements(x, t, u)",
            "ScatterEl.*vary",
        ),
    ],
)
def test_what_needs_a_fixed_size_is_refused_by_name(line, why):
    with pytest.raises(DefinitionError, match=why):
        imported(model(line), SIZES)
