"""Hold random schedules of operators whose sizes vary against their definitions at each point.

Every array and every scratch buffer ends at a page that cannot be read, so an access past a size
crashes this process.
"""

import ctypes
import mmap
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import tvm
from differential import proposals
from helpers import state_of
from tvm import te, tirx, topi

import searchpolicy as sp
from measure.compiler import compile_function, link_objects
from searchpolicy import workloads
from searchpolicy.codegen.cpu.generator import CpuLoops
from searchpolicy.codegen.cpu.lowering.functions import lower_varying
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.ir.reference.evaluator import evaluate
from searchpolicy.ir.schedule.bounds import with_ranges


def convolution(T):
    """The output is shorter than the input, and the padding's edge moves."""
    x, w = te.placeholder((5, T), name="X"), te.placeholder((18, 5, 3), name="W")
    c, r = te.reduce_axis((0, 5), "c"), te.reduce_axis((0, 3), "r")
    padded = te.compute(
        (5, T + 2), lambda c, t: te.if_then_else(te.all(t > 0, t <= T), x[c, t - 1], 0.0)
    )
    return [
        x,
        w,
        te.compute(
            (18, (T + 1) // 2), lambda f, t: te.sum(padded[c, 2 * t + r] * w[f, c, r], [c, r])
        ),
    ]


def causal(T):
    x, k = te.placeholder((T, 19), name="X"), te.reduce_axis((0, T), "k")
    return [x, te.compute((T, 19), lambda t, j: te.sum(x[k, j], k, where=k <= t))]


def running_sum(T):
    x = te.placeholder((T, 19), name="X")

    def element(t, j):
        k = te.reduce_axis((0, t + 1), "k")
        return te.sum(x[k, j], k)

    return [x, te.compute((T, 19), element)]


def of_one(operator, *shape):
    return lambda T: [x := te.placeholder([T if n is None else n for n in shape]), operator(x)]


def backwards(x):
    return te.compute(x.shape, lambda i, t: x[i, x.shape[1] - 1 - t] * 2)


OPERATORS = {
    "rows": lambda T: workloads.dense_gelu(T, 40, 21),
    "columns": lambda T: workloads.matmul(9, T, 21),
    "terms": lambda T: workloads.matmul(9, 35, T),
    "all three": lambda T: workloads.matmul(T, T, T),
    "bytes": lambda T: workloads.matmul(T, 33, T, "int8"),
    "batch": lambda T: workloads.batch_matmul(T, 3, 17, 5),
    "matvec": lambda T: workloads.matvec(7, T),
    "int4": lambda T: workloads.dense_int4(T, 35, 96),
    "softmax": lambda T: workloads.softmax(5, T),
    "layer norm": lambda T: workloads.layer_norm(3, T),
    "rms norm": lambda T: workloads.rms_norm(T, 37),
    "rope": lambda T: workloads.rope(T, 3, 40),
    "attention": lambda T: workloads.attention(2, T, 20),
    "decode attention": lambda T: workloads.decode_attention(T, 2, 3, 32),
    "images": lambda T: workloads.conv2d_bias_relu(T, 5, 6, 3, 17, 3, 1, 1),
    "convolution": convolution,
    "causal": causal,
    "running sum": running_sum,
    "transpose": of_one(topi.transpose, 18, None),
    "backwards": of_one(backwards, 3, None),
    "maximum": of_one(lambda x: topi.max(x, axis=1), 20, None),
}
RANGES = [(1, 2), (2, 4), (5, 16), (17, 64), (1, 37), (65, 150)]


def attention(B, T, P, heads=6, group=3, width=24):
    """Causal, with shared key heads and with positions outermost. P is no dimension."""
    q = te.placeholder((B, T, heads, width), name="Q")
    k, v = (te.placeholder((P + T, B, heads // group, width), name=name) for name in "KV")
    d, rows = te.reduce_axis((0, width), "d"), (B, heads, T)
    p, r, s = (te.reduce_axis((0, P + T), name) for name in "prs")
    square = (*rows, P + T)
    dots = te.compute(
        square, lambda b, h, t, j: te.sum(q[b, t, h, d] * k[j, b, h // group, d], d), "dots"
    )
    scores = te.compute(
        square,
        lambda b, h, t, j: tirx.Select(j <= t + P, dots[b, h, t, j] * width**-0.5, -1e9),
        "scores",
    )
    peak = te.compute(rows, lambda b, h, t: te.max(scores[b, h, t, p], p), "peak")
    power = te.compute(square, lambda b, h, t, j: te.exp(scores[b, h, t, j] - peak[b, h, t]), "exp")
    total = te.compute(rows, lambda b, h, t: te.sum(power[b, h, t, r], r), "total")
    mixed = te.compute(
        q.shape, lambda b, t, h, j: te.sum(power[b, h, t, s] * v[s, b, h // group, j], s), "mixed"
    )
    return [q, k, v, te.compute(q.shape, lambda b, t, h, j: mixed[b, t, h, j] / total[b, h, t])]


def image(stride):
    def define(B, T, P):
        x, w = te.placeholder((B, T, P + 1, 5), name="X"), te.placeholder((3, 3, 5, 18), name="W")
        r, s, c = (te.reduce_axis((0, n), name) for n, name in zip((3, 3, 5), "rsc", strict=True))
        padded = topi.nn.pad(x, [0, 1, 1, 0])
        y = te.compute(
            (B, (T - 1) // stride + 1, P // stride + 1, 18),
            lambda b, i, j, f: te.sum(
                padded[b, stride * i + r, stride * j + s, c] * w[r, s, c, f], [r, s, c]
            ),
        )
        return [x, w, topi.nn.relu(y)]

    return define


def mean(B, T, P):
    """Two sizes are reduced over, and are values."""
    x = te.placeholder((B, T, P + 1), name="X")
    i, j = te.reduce_axis((0, T), "i"), te.reduce_axis((0, P + 1), "j")
    total = te.compute((B,), lambda b: te.sum(x[b, i, j], [i, j]))
    return [x, te.compute((B,), lambda b: total[b] / (T * (P + 1)).astype("float32"))]


def folded(B, T, P):
    """It divides by a size."""
    x = te.placeholder((B, T, P + 1), name="X")
    return [x, te.compute((B * T, P + 1), lambda i, j: te.exp(x[i // T, i % T, j]))]


def long_sum(B, T, P):
    x, k = te.placeholder((B, T, 99 * (P + 1)), name="X"), te.reduce_axis((0, 99 * (P + 1)), "k")
    return [x, te.compute((B, T), lambda b, t: te.sum(x[b, t, k], k))]


OF_SEVERAL = {
    "decoder": attention,
    "product": lambda B, T, P: workloads.batch_matmul(B, T, P + T, P + 2),
    "product of bytes": lambda B, T, P: workloads.matmul(T, P + 1, 12 * B, "int8"),
    "multiples": lambda B, T, P: workloads.matmul(12 * B, 4 * T, P + 1),
    "padded image": image(1),
    "strided image": image(2),
    "planes": lambda B, T, P: workloads.conv2d_bias_relu(B, T, P + 1, 3, 17, 3, 2, 1),
    "mean": mean,
    "long sum": long_sum,
    "folded": folded,
}
# The tops are far above the point, and above every call.
SIZINGS = [
    ({"B": (1, 32), "T": (2, 16), "P": (0, 4000), "P + T": (2, 4000)}, {"B": 2, "T": 12, "P": 30}),
    ({"B": (1, 3), "T": (17, 512), "P": (0, 70)}, {"B": 2, "T": 20, "P": 9}),
    ({"B": (1, 200), "T": (1, 1), "P": (0, 8191)}, {"B": 2, "T": 1, "P": 127}),
    ({"B": (1, 8), "T": (1, 900), "P": (0, 900)}, {"B": 3, "T": 4, "P": 2}),
]
_REACH = {"B": 4, "T": 40, "P": 140}
_WALL = 64 * mmap.PAGESIZE


def before_a_wall(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, (size // mmap.PAGESIZE + 1) * mmap.PAGESIZE + _WALL)
    wall, array = len(memory) - _WALL, np.frombuffer(memory, np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(array.ctypes.data + wall), _WALL, 0) == 0
    array[:wall] = 0xFF
    return array[wall - size : wall].view(dtype).reshape(shape)


class Walled:
    """A compiled function whose scratch buffers end at a wall. `largest` is the last call's."""

    def __init__(self, func, target="llvm"):
        self._held, self.largest = {}, 0
        head = (ctypes.c_int, ctypes.c_int)
        self._hooks = {
            "Alloc": ctypes.CFUNCTYPE(ctypes.c_void_p, *head, ctypes.c_uint64)(self._allocate),
            "Free": ctypes.CFUNCTYPE(ctypes.c_int, *head, ctypes.c_void_p)(self._free),
        }
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "walled.so")
            link_objects([compile_function(func, sp.Target(target).config)], path)
            self._function = tvm.runtime.load_module(str(path))["main"]
            library = ctypes.CDLL(str(path))
        for name, hook in self._hooks.items():
            if hasattr(library, symbol := f"__TVMBackend{name}Workspace"):
                address = ctypes.cast(hook, ctypes.c_void_p).value
                ctypes.c_void_p.in_dll(library, symbol).value = address

    def _allocate(self, kind, device, size):
        array = before_a_wall([-(-size // 64) * 64], "uint8")
        self._held[array.ctypes.data], self.largest = array, max(self.largest, size)
        return array.ctypes.data

    def _free(self, kind, device, address):
        del self._held[address]
        return 0

    def __call__(self, *arrays):
        self.largest = 0
        self._function(*arrays)


def _setting(name, seed):
    """The definition, its sizes, and the point at which it is scheduled."""
    if name in OF_SEVERAL:
        sizes, point = SIZINGS[seed % len(SIZINGS)]
        return OF_SEVERAL[name](*map(te.var, "BTP")), Sizing.of(sizes, True), point
    ends = RANGES[seed % len(RANGES)]
    return OPERATORS[name](te.var("T")), Sizing.of({"T": ends}), {"T": ends[1]}


def _points(sizing, rng):
    reach = _REACH if len(sizing.ranges) > 1 else {"T": sizing["T"].high}
    ends = [(each.low, min(each.high, reach[each.name])) for each in sizing.ranges]
    rows = zip(*([*pair, *rng.integers(pair[0], pair[1] + 1, 8)] for pair in ends), strict=True)
    return [dict(zip(sizing.dims, map(int, row), strict=True)) for row in sorted({*rows})]


def random_call(definition, rng):
    """Arrays for a call, and what the last should become."""
    arrays = [before_a_wall(t.shape, t.dtype) for t in definition.arguments]
    for array in arrays[:-1]:
        signed = rng.integers(1, 9, array.shape) * rng.choice([-1, 1], array.shape)
        array[...] = signed / 4 if array.dtype.kind == "f" else signed
    inputs = dict(zip(definition.arguments, arrays[:-1], strict=False))
    return arrays, evaluate(definition, inputs, rng)[definition.arguments[-1]]


def check(name, seed, schedules=2, target="llvm", cache="hot"):
    """Returns how many calls were compared."""
    rng, (what, sizing, point) = np.random.default_rng(seed), _setting(name, seed)
    tuned, whole = sp.ComputeDAG(what, sizing.at(point)), sp.ComputeDAG(what, sizing)
    inputs = tuned.definition.inputs
    fixed = [t.name for t in inputs if t.name in ("W", "scales")] * (seed // 2 % 2)
    task = sp.SearchTask(compute_dag=tuned, target=target, constants=fixed)
    task, calls = task.on(replace(task.device, cache=cache)), 0
    for space, row in proposals(task, seed, schedules):
        state = with_ranges(whole.replay(state_of(task, space, row)))
        func = lower_varying(sizing, whole.definition, {sizing["T"]: state})
        function = Walled(func, target)
        packers = {n: (sp.build(f), f.params[1].shape) for n, f in CpuLoops.packers(state).items()}
        for point in _points(sizing, rng):
            arrays, expected = random_call(sp.ComputeDAG(what, sizing.at(point)).definition, rng)
            for n, (packer, shape) in packers.items():
                packer(arrays[n], packed := before_a_wall([*map(int, shape)], arrays[n].dtype))
                arrays[n] = packed
            function(*arrays)
            given = arrays[-1].reshape(-1)[... if expected.sample is None else expected.sample]
            where = f"{name}, seed {seed}, at {point}:\n{state}"
            np.testing.assert_allclose(given, expected.data, rtol=1e-4, atol=1e-4, err_msg=where)
            calls += 1
    return calls


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3] or (0, 12))
    for seed in range(first, first + count):
        target = "llvm -mcpu=haswell" if seed % 5 == 4 else "llvm"
        for name in sys.argv[3:] or [*OF_SEVERAL, *OPERATORS]:
            print(f"Seed {seed}, {name}:", end=" ", flush=True)
            print(check(name, seed, 2, target, "cold" if seed % 3 else "hot"), "calls agree")
