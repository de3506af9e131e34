"""Take a language model's decoder layer from its definitions into a C++ program."""

import subprocess
from pathlib import Path

import numpy as np
from tvm import te

import searchpolicy as sp
from searchpolicy import workloads

HEADS, HEAD, PROMPT, LONGEST = 2, 64, 5, 20
WIDTH = HEADS * HEAD


# Your own operators are plain te. T is the number of tokens, which varies at run time.
def swiglu(T):
    gate, up = te.placeholder((T, WIDTH), name="gate"), te.placeholder((T, WIDTH), name="up")
    return [gate, up, te.compute(up.shape, lambda *i: gate[i] * te.sigmoid(gate[i]) * up[i], "Y")]


# A trial or two at each length keeps this short. For speed, leave `trials` out.
quick = {"trials": 1, "log": "decoder.jsonl", "verbose": 0}
tokens = {"T": (1, PROMPT)}
kernels = {
    "rms_norm": sp.tune(lambda T: workloads.rms_norm(T, WIDTH), sizes=tokens, **quick),
    "rope": sp.tune(lambda T: workloads.rope(T, HEADS, HEAD), sizes=tokens, **quick),
    "swiglu": sp.tune(swiglu, sizes=tokens, **quick),
    # The int4 weights are packed once, in one layout for the prompt and for single tokens.
    # In a whole model they come from memory, so that is how they are timed.
    "project": sp.tune(
        lambda T: workloads.dense_int4(T, WIDTH, WIDTH),
        sizes=tokens,
        constants=["W", "scales"],
        cache="cold",
        **quick,
    ),
    # Here the size that varies is the length of the cache, which the kernel sums over.
    "attend": sp.tune(
        lambda T: workloads.decode_attention(T, HEADS, 1, HEAD), sizes={"T": (1, LONGEST)}, **quick
    ),
}

# One library and its header. Neither needs Python or TVM.
print(sp.export("libdecoder.so", kernels).read_text())
source = Path(__file__).with_suffix(".cpp")
subprocess.run(
    ["c++", source, "-I.", "-L.", "-ldecoder", "-Wl,-rpath,$ORIGIN", "-o", "decode"], check=True
)

# The program reads weights and tokens, takes the prompt at once and the rest one by one.
rng = np.random.default_rng(0)
codes = rng.integers(256, size=(7, WIDTH, WIDTH // 2), dtype=np.uint8)
scales = rng.random((7, WIDTH, WIDTH // 32), "float32") / 30
x = rng.standard_normal((LONGEST, WIDTH), "float32")
angles = np.arange(LONGEST)[:, None] * 10000.0 ** -np.linspace(0, 1, HEAD // 2, endpoint=False)
data = [codes, scales, np.float32(np.cos(angles)), np.float32(np.sin(angles)), x]
done = subprocess.run(
    "./decode", input=b"".join(a.tobytes() for a in data), stdout=subprocess.PIPE, check=True
)
result = np.frombuffer(done.stdout, "float32").reshape(x.shape)


# The same layer in NumPy.
def normalised(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def turned(x):
    low, high = np.split(x.reshape(-1, HEADS, HEAD), 2, axis=-1)
    pairs = (low + 1j * high) * np.exp(1j * angles)[:, None]
    return np.concatenate([pairs.real, pairs.imag], axis=-1)


weights = np.stack([codes & 15, codes >> 4], -1).reshape(7, WIDTH, WIDTH) - 8.0
wq, wk, wv, wo, gate, up, down = (weights * scales.repeat(32, -1)).transpose(0, 2, 1)
q, k, v = (normalised(x) @ w for w in (wq, wk, wv))
powers = np.tril(np.exp(np.einsum("thd,shd->hts", turned(q), turned(k)) / HEAD**0.5))
mixed = np.einsum(
    "hts,shd->thd", powers / powers.sum(-1, keepdims=True), v.reshape(-1, HEADS, HEAD)
)
x = x + mixed.reshape(x.shape) @ wo
gates = normalised(x) @ gate
x = x + (gates / (1 + np.exp(-gates)) * (normalised(x) @ up)) @ down
np.testing.assert_allclose(result, x, atol=1e-3)
print("The C++ program matches NumPy.")
