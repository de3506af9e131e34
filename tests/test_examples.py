"""The Python examples of the README and the docs run as they are printed, on smaller budgets."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: blocks
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
    if (blocks := re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8")))
}
# By how they begin, the blocks that are only a part of a program, or need a server or a download.
NOT_RUN = (
    "from transformers import AutoModelForCausalLM",
    "code = (W[",
    "import searchpolicy as sp\n\nclient = ",
)
# What a page takes for granted, by the first words of the block that needs it.
GIVEN = {
    'import numpy as np\nimport searchpolicy as sp\n\nmodel = sp.import_model("net.onnx"': """
import onnx, onnx.parser
onnx.save(onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
    net (float[batch, 3, 224, 224] image) => (float[batch, 3, 1, 1] scores) {
        scores = GlobalAveragePool(image) }'''), "net.onnx")""",
    'model = sp.import_model("encoder.onnx", sizes={"batch": (1, 32), "tokens"': """
onnx.save(onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
    net (int64[batch, tokens] ids) => (float[batch, tokens] states) {
        states = Cast<to = 1>(ids) }'''), "encoder.onnx")""",
    'sizes = {"batch": 1, "new": (1, 64)': """
onnx.save(onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
    net (int64[batch, new] ids, float[batch, past] keys) => (float[?, 1] y, float[?, ?] all) {
        rows = Cast<to = 1>(ids)
        all = Concat<axis = 1>(keys, rows)
        y = ReduceMax<axes = [1]>(all) }'''), "decoder.onnx")""",
    "tasks, counts = sp.extract_tasks": """
import tvm
from tvm.relax.frontend.onnx import from_onnx
module = from_onnx(onnx.load("net.onnx"), {"image": [1, 3, 224, 224]})""",
    "rule = sp.PreloadCustomSketchRule": "meet_condition = apply = lambda *arguments: 0",
    'kernel.export("op.so")': """
import numpy as np, searchpolicy as sp
norm = kernel = sp.tune(sp.workloads.matmul(8, 8, 8), trials=1)
built = sp.Program(sp.workloads.matmul(8, 8, 8)).build(on_miss="default")
a = b = np.ones((8, 8), "float32")""",
    "op = kernel.as_torch_op": """
import torch
kernel = sp.tune(sp.workloads.dense(8, 8, 8), constants=["W"], trials=1)
x, w, bias = torch.ones(8, 8), torch.ones(8, 8), torch.ones(8)""",
}
PRINTED = {
    "python.md": "\n256.0 ",
    "pytorch.md": "True True",
    "serving.md": "True\nTrue\n",
    "torch-compile.md": "1 library, nothing in PyTorch",
}


def script(page):
    """A page's examples in order, each after what it takes for granted."""
    parts = []
    for block in (block for block in BLOCKS[page] if not block.startswith(NOT_RUN)):
        parts += [code for start, code in GIVEN.items() if block.startswith(start)]
        block = re.sub(r'time_budget=("\w+"|\d+)', "time_budget=3", block)
        parts.append(re.sub(r"num_measure_trials=\d+", "num_measure_trials=4", block))
    return "\n".join(parts)


def test_every_example_parses_and_every_exception_here_has_its_example():
    blocks = [block for page in BLOCKS.values() for block in page]
    for block in blocks:
        compile(block, "an example", "exec")
    assert all(any(block.startswith(start) for block in blocks) for start in (*NOT_RUN, *GIVEN))


def test_the_pytest_example(tune_task):
    (block,) = (block for block in BLOCKS["python.md"] if "def test_" in block)
    exec(block, names := {})
    names["test_my_operator"](tune_task)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in BLOCKS if script(page)])
def test_a_pages_examples_run(python, page):
    if re.search("torch|huggingface", re.sub(r"#.*", "", script(page))):
        pytest.importorskip("torch")
    done = python("-c", script(page), timeout=900)
    assert done.returncode == 0 and PRINTED.get(page, "") in done.stdout, done.stderr
