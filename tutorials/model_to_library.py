"""From an ONNX file to a library that runs where there is only TVM's runtime.

It needs `pip install ".[models]"`. On the command line, the same is:

    searchpolicy tune net.onnx --input pixels=4x64 --time 5m -o net.so
    searchpolicy run net.so --profile
"""

import subprocess
import sys

import numpy as np
import onnx
import onnx.parser

import searchpolicy as sp

# Any ONNX file will do. This one is a small classifier whose batch size is left open.
rng = np.random.default_rng(0)
first, second = rng.standard_normal((64, 128), "float32"), rng.standard_normal((128, 10), "float32")
proto = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    classifier (float[batch, 64] pixels) => (float[batch, 10] scores) {
        product = MatMul(pixels, first)
        hidden = Relu(product)
        scores = MatMul(hidden, second)
    }""")
for name, weight in (("first", first), ("second", second)):
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
onnx.save(proto, "net.onnx")

# Sample inputs fix the open size, and are what the whole model is checked on.
pixels = rng.random((4, 64), "float32")
model = sp.import_model("net.onnx", inputs={"pixels": pixels})
tasks, counts = sp.extract_tasks(model)
print("Distinct layers:", {task.desc: count for task, count in zip(tasks, counts, strict=True)})

# For a real model, give time_budget="5m" instead. Another run would go on from the log.
built = model.build(trials=3, log="net.jsonl")
print(f"{built.seconds * 1e6:.1f} us a call. Passed: {built.check}.")
built.export("net.so")

# The library holds the packed weights. Whoever deploys it needs neither ONNX nor searchpolicy.
np.save("pixels.npy", pixels)
DEPLOYED = """
import numpy as np, tvm.runtime
scores = np.empty((4, 10), "float32")
tvm.runtime.load_module("./net.so")["main"](np.load("pixels.npy"), scores)
np.save("scores.npy", scores)
"""
subprocess.run([sys.executable, "-c", DEPLOYED], check=True)
np.testing.assert_allclose(np.load("scores.npy"), np.maximum(pixels @ first, 0) @ second, atol=1e-3)
print("The deployed library matches NumPy.")
