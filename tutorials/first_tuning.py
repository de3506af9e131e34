"""A first tuning: write the maths, get a checked kernel, and ship it.

Run it with `python tutorials/first_tuning.py`. It writes its files in the current folder.
"""

import numpy as np
from tvm import te

import searchpolicy as sp

# 1. Define the operator with TVM's tensor expressions. This one is in no BLAS: the squared
#    distance from each of 200 points to each of 300 others.
X = te.placeholder((200, 64), name="X")
Y = te.placeholder((300, 64), name="Y")
k = te.reduce_axis((0, 64), name="k")
D = te.compute((200, 300), lambda i, j: te.sum((X[i, k] - Y[j, k]) * (X[i, k] - Y[j, k]), k), "D")

# 2. Tune it. Every candidate is checked, and every trial goes to the log. Run this script again
#    and the search resumes from there. `time_budget=20` would bound the seconds instead.
kernel = sp.tune([X, Y, D], trials=16, log="distances.jsonl")
print(kernel)
print(kernel.source("loops"))

# 3. Call it with every argument, the output too. NumPy, torch and other DLPack arrays all do.
rng = np.random.default_rng(0)
x, y = rng.random((200, 64), np.float32), rng.random((300, 64), np.float32)
d = np.empty((200, 300), np.float32)
kernel(x, y, d)
np.testing.assert_allclose(d, ((x[:, None] - y) ** 2).sum(axis=2), rtol=1e-5)
print("The kernel matches NumPy.")

# 4. Later, or on another machine with the same CPU, take it from the log without tuning.
kernel = sp.load([X, Y, D], "distances.jsonl")

# 5. Or export it. `tvm.runtime.load_module("distances.so")["main"]` needs no searchpolicy.
kernel.export("distances.so")
