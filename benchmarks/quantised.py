"""Quantised matrix-vector products from memory, beside its bandwidth and ONNX Runtime.

Each side goes through a gigabyte of different weights, as a model would, so none stay in a cache.
"""

import argparse
import ctypes
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from side_by_side import in_turns

import searchpolicy as sp
from measure import host
from measure.arrays import aligned_empty

SIZE, GROUP, ALL_BYTES = 4096, 32, 1 << 30
THREADS = host.default_threads()


def copy_of(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, str(array.dtype))
    copy[...] = array
    return copy


def readers(folder: Path) -> dict:
    source, path = Path(__file__).with_name("bandwidth.c"), folder / "read.so"
    flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, source, "-o", path], check=True)
    read, data = ctypes.CDLL(str(path)).read_all, copy_of(np.ones(ALL_BYTES, np.uint8))
    lines = ctypes.c_size_t(ALL_BYTES // 64)
    return {n: partial(read, data.ctypes, lines, THREADS, n) for n in (1, 2, 4, 8)}


def onnx_runtime(bits: int, x, w, scales, copies: int, accuracy_level: int):
    """Level 4 rounds the activations to int8, which is other maths."""
    unsigned = w if bits == 4 else (w.view(np.uint8) ^ 0x80)
    nodes, weights = [], []
    for n in range(copies):
        rolled = np.roll(unsigned, n, axis=0).reshape(SIZE, SIZE // GROUP, -1)
        weights += [numpy_helper.from_array(rolled, f"w{n}")]
        weights += [numpy_helper.from_array(np.roll(scales, n, axis=0).reshape(-1), f"s{n}")]
        sizes = {"K": SIZE, "N": SIZE, "bits": bits, "block_size": GROUP}
        names = (["x", f"w{n}", f"s{n}"], [f"y{n}"])
        nodes.append(
            helper.make_node(
                "MatMulNBits",
                *names,
                domain="com.microsoft",
                accuracy_level=accuracy_level,
                **sizes,
            )
        )
    x_info, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, SIZE))
        for name in ("x", *(f"y{n}" for n in range(copies)))
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "products", [x_info], outputs, weights)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return partial(session.run, None, {"x": x})


def compare(bits: int, seconds: float, folder: Path, probes: dict) -> None:
    name, rng = f"dense_int{bits}", np.random.default_rng(0)
    what = getattr(sp.workloads, name)(1, SIZE, SIZE)
    kernel = sp.tune(what, "llvm", seconds, constants=["W", "scales"], cache="cold", verbose=0)
    kernel.export(folder / f"lib{name}.so", standalone=True)
    function = getattr(ctypes.CDLL(str(folder / f"lib{name}.so")), name)
    x, scales = rng.random((1, SIZE), "float32"), rng.random((SIZE, SIZE // GROUP), "float32")
    w = rng.integers(256, size=(SIZE, SIZE * bits // 8), dtype=np.uint8).view(str(what[1].dtype))
    size, y = w.nbytes + scales.nbytes, np.empty_like(x)
    packs, copies = (kernel.pack(w, "W"), kernel.pack(scales, "scales")), ALL_BYTES // size
    layers = [[x.ctypes, *(copy_of(p).ctypes for p in packs), y.ctypes] for _ in range(copies)]
    calls = {"ours": lambda: [function(*layer) for layer in layers]}
    calls |= {f"level {n}": onnx_runtime(bits, x, w, scales, copies, n) for n in (0, 4)}
    calls["ours"]()
    np.testing.assert_allclose(y, calls["level 0"]()[0], atol=1e-4 * np.abs(y).max())

    times = in_turns(calls | probes, 7)
    bandwidth = ALL_BYTES / min((times[n] for n in probes), key=np.median)
    print(f"{name}: memory gives {np.median(bandwidth) / 1e9:.1f} GB/s")
    print(f"  reported by the tuner: {kernel.seconds * 1e6:.0f} us")
    for side in calls:
        each, who = times[side] / copies, side if side == "ours" else f"MatMulNBits, {side}"
        share = np.median(size / each / bandwidth)
        print(f"  {who}: {np.median(each) * 1e6:.0f} us, {share:.0%} of that", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", choices=(4, 8), default=(4, 8))
    parser.add_argument("--time", type=float, default=20, help="seconds of tuning for each")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        bandwidth_probes = readers(Path(temporary))
        for width in args.bits:
            compare(width, args.time, Path(temporary), bandwidth_probes)
