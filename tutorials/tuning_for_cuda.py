"""Tune for CUDA, with a GPU or without one.

It needs `pip install ".[cuda]"`, and with no GPU also g++. The command line does the same:
    searchpolicy tune matmul --target cuda
"""

import numpy as np
import tvm

import searchpolicy as sp

definition = sp.workloads.dense(48, 96, 64, "float16")
has_gpu = tvm.cuda().exist

# With a GPU, "cuda" means its architecture and its limits, and every candidate is timed on it.
# Without one, ask for the emulator. It runs the real CUDA C on the CPU, which shows whether a
# kernel is right but not how fast it is. The log then holds estimates, and marks them as such.
runner = "local" if has_gpu else sp.EmulatingRunner(finalists=1)
kernel = sp.tune(definition, "cuda", trials=4, log="cuda.jsonl", runner=runner)

print(kernel)
print(f"Check: {kernel.check}. Resources: {kernel.resources}")
print(kernel.source("loops"))
print(kernel.source("cuda")[-1500:])

# The library holds a cubin, so the machine that runs it needs only TVM's runtime and a driver.
kernel.export("dense.so")

if has_gpu:
    x, w, bias, y = (np.random.rand(*map(int, t.shape)).astype("float16") for t in definition)
    arrays = [tvm.runtime.tensor(array, tvm.cuda()) for array in (x, w, bias, y)]
    kernel(*arrays)  # torch's CUDA tensors do as well.
    np.testing.assert_allclose(arrays[-1].numpy(), x @ w.T + bias, rtol=2e-2)
    print("The kernel matches NumPy.")
else:
    # The check compared the emulator's outputs with NumPy's evaluation of the definition.
    assert kernel.seconds is None and kernel.check.endswith("emulated")
    print("On the emulator the kernel matches NumPy. `searchpolicy remeasure` times it on a GPU.")
