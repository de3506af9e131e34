"""Build a program the same way every time, and overrule the tuner for one layer."""

import numpy as np
from tvm import topi

import searchpolicy as sp

# A program is made of named layers. Each is a te operator.
program = sp.Program()
x, w1, w2 = (program.input(name, (128, 128)) for name in ("x", "w1", "w2"))
scores = program.layer("matmul1", topi.nn.matmul, x, w1)
weights = program.layer("softmax", topi.nn.softmax, scores)
program.layer("matmul2", topi.nn.matmul, weights, w2)

# The first build tunes, and fills the timing cache. The two matmuls are identical, so they are
# tuned once. In editable mode each still gets its own entry.
before = program.build(cache="timing.jsonl", editable=True, time_budget=6)

# The cache lists each layer's tactics. `searchpolicy cache list timing.jsonl` prints the same.
cache = sp.TimingCache("timing.jsonl")
entry = cache.show("matmul1")
for tactic in entry["tactics"]:
    print("*" if tactic["selected"] else " ", tactic["hash"], tactic["ratio"], tactic["kernel"])

# Pin another one: `searchpolicy cache set timing.jsonl KEY HASH`.
other = next(tactic for tactic in entry["tactics"] if not tactic["selected"])
cache.set(entry["key"], other["hash"])

# This build measures nothing. Commit the cache, and with on_miss="error" no build ever will.
after = program.build(cache="timing.jsonl", editable=True, on_miss="error")
after.export("attention.so")

# The library itself tells what is in it: `searchpolicy inspect attention.so`.
for old, new in zip(before.layers, sp.inspect("attention.so"), strict=True):
    print(f"{new['layer']}: {old['kernel']} -> {new['kernel']}")
assert before.source("matmul1", "asm") != after.source("matmul1", "asm")
assert before.layers[2]["kernel"] == after.layers[2]["kernel"]

inputs = np.random.default_rng(0).random((3, 128, 128), "float32")
results = np.empty((2, 128, 128), "float32")
before(*inputs, results[0])
after(*inputs, results[1])
np.testing.assert_allclose(*results, rtol=1e-4)
print("The results agree.")
