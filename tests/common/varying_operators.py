"""Hold random schedules of operators with a varying size against their fixed-size definitions.

Every array ends at a page that cannot be read, so a load past the size crashes this process.
"""

import ctypes
import mmap
import sys

import numpy as np
from differential import proposals
from helpers import state_of
from tvm import te, topi

import searchpolicy as sp
from searchpolicy import workloads
from searchpolicy.codegen.cpu.generator import CpuLoops
from searchpolicy.codegen.cpu.lowering.functions import lower_varying
from searchpolicy.ir.definition.dims import dims_of, shape_at
from searchpolicy.ir.definition.sizing import SizeRange, Sizing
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


def before_a_wall(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, (size // mmap.PAGESIZE + 65) * mmap.PAGESIZE)
    wall, array = len(memory) - 64 * mmap.PAGESIZE, np.frombuffer(memory, np.uint8)
    address = ctypes.c_void_p(array.ctypes.data + wall)
    assert ctypes.CDLL(None).mprotect(address, 64 * mmap.PAGESIZE, 0) == 0
    array[:wall] = 0xFF
    return array[wall - size : wall].view(dtype).reshape(shape)


def check(name, seed, schedules=2, target="llvm"):
    """Returns how many calls were compared."""
    rng, what = np.random.default_rng(seed), OPERATORS[name](te.var("T"))
    part = SizeRange("T", *RANGES[seed % len(RANGES)])
    top, whole = (
        sp.ComputeDAG(what, Sizing.of({"T": (low, part.high)})) for low in (part.high, part.low)
    )
    fixed = [t.name for t in top.definition.inputs if t.name in ("W", "scales")] * (seed // 2 % 2)
    task = sp.SearchTask(compute_dag=top, target=target, constants=fixed)
    plain = sp.build(lower_varying(part, whole.definition, {part: whole.init_state}))
    lengths = {part.low, part.high, *rng.integers(part.low, part.high + 1, 14).tolist()}
    calls = 0
    for space, row in proposals(task, seed, schedules):
        state = with_ranges(whole.replay(state_of(task, space, row)))
        function = sp.build(lower_varying(part, whole.definition, {part: state}), None, target)
        packers = {n: (sp.build(f), f.params[1].shape) for n, f in CpuLoops.packers(state).items()}
        for length in lengths:
            arrays = [
                before_a_wall(shape_at(dims_of(t), {"T": length}), t.dtype)
                for t in whole.definition.arguments
            ]
            for array in arrays[:-1]:
                signed = rng.integers(1, 9, array.shape) * rng.choice([-1, 1], array.shape)
                array[...] = signed / 4 if array.dtype.kind == "f" else signed
            expected = np.empty_like(arrays[-1])
            plain(*arrays[:-1], expected)
            for n, (packer, shape) in packers.items():
                packer(arrays[n], packed := before_a_wall([*map(int, shape)], arrays[n].dtype))
                arrays[n] = packed
            function(*arrays)
            where = f"{name}, seed {seed}, T = {length}:\n{state}"
            np.testing.assert_allclose(arrays[-1], expected, rtol=1e-4, atol=1e-4, err_msg=where)
            calls += 1
    return calls


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3] or (0, 12))
    for seed in range(first, first + count):
        target = "llvm -mcpu=haswell" if seed % 5 == 4 else "llvm"
        for name in sys.argv[3:] or OPERATORS:
            print(f"Seed {seed}, {name}:", end=" ", flush=True)
            print(check(name, seed, 2, target), "calls agree")
