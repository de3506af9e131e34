"""Each library's forms of each case. A form runs on given arrays, and returns its result."""

from collections.abc import Callable

import numpy as np
import onnx
import onnxruntime
import torch
from cases import CONVOLUTIONS, DEPTHWISE, Case
from onnx import helper, numpy_helper
from torch.nn import functional

Forms = dict[str, Callable[[], object]]


def numpy_forms(case: Case, inputs: list[np.ndarray], output: np.ndarray) -> Forms:
    """NumPy has no fused operators, and its integer matmul does not use BLAS."""
    if case.workload in ("matmul", "batch_matmul", "matvec") and case.dtype == "float32":
        return {"NumPy": lambda: np.matmul(*inputs, out=output)}
    if case.workload == "gram":  # It sees that the operands are one array, and calls syrk.
        return {"NumPy": lambda: np.matmul(inputs[0].T, inputs[0], out=output)}
    return {"NumPy": inputs[0].sum} if case.workload == "zero_rank_reduce" else {}


def _attention(*qkv: torch.Tensor, is_causal: bool = False) -> torch.Tensor:
    """PyTorch's fused kernel, which needs four dimensions."""
    return functional.scaled_dot_product_attention(*(t[None] for t in qkv), is_causal=is_causal)[0]


def torch_forms(case: Case, inputs: list[np.ndarray], output: np.ndarray, compiles: bool) -> Forms:
    x, *rest = map(torch.from_numpy, inputs)
    out, window = torch.from_numpy(output), case.shape[-2:]
    with_output = {
        "matmul": torch._int_mm if case.dtype == "int8" else torch.mm,
        "batch_matmul": torch.bmm,
        "matvec": torch.mv,
        "gram": lambda x, out: torch.mm(x.T, x, out=out),
    }
    if product := with_output.get(case.workload):
        return {"PyTorch": lambda: product(x, *rest, out=out)}
    function = {
        "dense_gelu": lambda x: functional.gelu(functional.linear(x, *rest)),
        "conv2d_bias_relu": lambda x: functional.conv2d(x, *rest, *window).relu_(),
        "depthwise_conv2d": lambda x: functional.conv2d(
            x, rest[0][:, None], None, *window, 1, x.shape[1]
        ),
        "softmax": lambda x: torch.softmax(x, -1),
        "layer_norm": lambda x: functional.layer_norm(x, x.shape[-1:], *rest),
        "attention": _attention,
        "causal_attention": lambda *qkv: _attention(*qkv, is_causal=True),
        "zero_rank_reduce": torch.sum,
    }[case.workload]
    arguments = (x, *rest) if case.workload.endswith("attention") else (x,)
    forms = {"PyTorch": lambda: function(*arguments)}
    if case.workload == "softmax":
        forms["PyTorch"] = lambda: torch.softmax(x, -1, out=out)
    if compiles:
        torch._dynamo.reset()
        # Freezing lets Inductor pack the weights, and fuse the epilogue into oneDNN's operator.
        compiled = torch.compile(_Layer(function, rest), dynamic=False, options={"freezing": True})
        forms["torch.compile"] = lambda: compiled(*arguments)
    return forms


class _Layer(torch.nn.Module):
    def __init__(self, function: Callable, weights: list[torch.Tensor]) -> None:
        super().__init__()
        # Only parameters are frozen. The function reads them through the same list.
        weights[:] = self.weights = torch.nn.ParameterList(weights).requires_grad_(False)
        self.function = function
        self.eval()

    def forward(self, *arguments: torch.Tensor) -> torch.Tensor:
        return self.function(*arguments)


def _graphs(case: Case, inputs: list[np.ndarray]) -> tuple[dict, dict[str, list]]:
    """The initialisers, and the nodes of each form. Inputs are a, b and c; the output is y."""
    node, fixed = helper.make_node, dict(zip("bc", inputs[1:], strict=False))
    window = {"strides": case.shape[-2:-1] * 2, "pads": case.shape[-1:] * 4}
    match case.workload:
        case "matmul" | "batch_matmul" | "matvec":
            return {}, {
                "": [node("MatMulInteger" if case.dtype == "int8" else "MatMul", "ab", "y")]
            }
        case "dense_gelu":
            gelu = node("Gelu", "t", "y")
            bias_gelu = node("BiasGelu", "tc", "y", domain="com.microsoft")
            return fixed | {"w": fixed["b"].T.copy()}, {
                "": [node("Gemm", "abc", "t", transB=1), gelu],
                " BiasGelu": [node("MatMul", "aw", "t"), bias_gelu],
            }
        case "conv2d_bias_relu":
            return fixed, {"": [node("Conv", "abc", "t", **window), node("Relu", "t", "y")]}
        case "depthwise_conv2d":
            conv = node("Conv", "ab", "y", group=len(fixed["b"]), **window)
            return {"b": fixed["b"][:, None]}, {"": [conv]}
        case "softmax":
            return {}, {"": [node("Softmax", "a", "y")]}
        case "layer_norm":
            return fixed, {"": [node("LayerNormalization", "abc", "y")]}
        case "gram":
            return {}, {"": [node("Gemm", "aa", "y", transA=1)]}
        case "causal_attention":
            wider = [node("Unsqueeze", [name, "z"], [name.upper()]) for name in "abc"]
            fused = node("Attention", "ABC", "Y", is_causal=1)
            return {"z": np.array([0])}, {" Attention": [*wider, fused, node("Squeeze", "Yz", "y")]}
        case "attention":
            axes = {"z": np.array([0])}
            wider = [node("Unsqueeze", [name, "z"], [name.upper()]) for name in "abc"]
            scores = node(
                "FusedMatMul",
                "ab",
                "s",
                domain="com.microsoft",
                transB=1,
                alpha=case.shape[2] ** -0.5,
            )
            return axes, {
                "": [scores, node("Softmax", "s", "p"), node("MatMul", "pc", "y")],
                " Attention": [*wider, node("Attention", "ABC", "Y"), node("Squeeze", "Yz", "y")],
            }
    return {}, {"": [node("ReduceSum", "a", "y", keepdims=0)]}


def _session(nodes: list, fixed: dict, arrays: dict, threads: int, level: object) -> Callable:
    def described(name: str) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(arrays[name].dtype)
        return helper.make_tensor_value_info(name, kind, arrays[name].shape)

    used = {name for node in nodes for name in node.input}
    given = sorted((used & set(arrays)) - set(fixed))
    weights = [numpy_helper.from_array(data, name) for name, data in fixed.items() if name in used]
    graph = helper.make_graph(nodes, "case", list(map(described, given)), [described("y")], weights)
    sets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = threads, level
    model = helper.make_model(graph, opset_imports=sets, ir_version=11)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding, y = session.io_binding(), arrays["y"]
    for name in given:
        binding.bind_cpu_input(name, arrays[name])
    binding.bind_output("y", "cpu", 0, y.dtype.type, y.shape, y.ctypes.data)

    def run() -> np.ndarray:
        session.run_with_iobinding(binding)
        return y

    return run


def onnx_forms(case: Case, inputs: list[np.ndarray], output: np.ndarray, threads: int) -> Forms:
    arrays, levels = (
        dict(zip("abc", inputs, strict=False), y=output),
        onnxruntime.GraphOptimizationLevel,
    )
    fixed, graphs = _graphs(case, inputs)
    forms = {
        f"ONNX Runtime{name}": _session(nodes, fixed, arrays, threads, levels.ORT_ENABLE_ALL)
        for name, nodes in graphs.items()
    }
    if case.group in (CONVOLUTIONS, DEPTHWISE):  # A blocked layout does not always pay.
        plain = levels.ORT_ENABLE_EXTENDED
        forms["ONNX Runtime NCHW"] = _session(graphs[""], fixed, arrays, threads, plain)
    return forms
