"""Kernels as operators of PyTorch."""

import psutil
import pytest
from helpers import best_estimated, result
from tvm import te

import searchpolicy as sp
from searchpolicy.tuning.short_api import make_task

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def dense():
    what = sp.workloads.dense(te.var("T"), 64, 32)
    kernel = sp.tune(what, sizes={"T": (2, 20)}, constants=["W"], trials=1, seed=1, verbose=0)
    w, bias = torch.rand(64, 32), torch.rand(64)
    return kernel.as_torch_op("dense"), w, torch.from_numpy(kernel.pack(w)), bias


def test_it_runs_eagerly_and_passes_torchs_own_checks(dense):
    op, w, pack, bias = dense
    x = torch.rand(32, 7).T
    torch.testing.assert_close(op(x, pack, bias), x @ w.T + bias)
    torch.library.opcheck(torch.ops.searchpolicy.dense, (x, pack, bias))
    for args, words in [((x, w, bias), "kernel.pack"), ((x.repeat(3, 1), pack, bias), "2 to 20")]:
        with pytest.raises(sp.ArgumentError, match=words):
            op(*args)


def test_it_compiles_into_one_graph_for_any_length(dense):
    op, w, pack, bias = dense
    compiled = torch.compile(lambda x: op(x * 2, pack, bias).relu(), fullgraph=True, dynamic=True)
    for x in (torch.randn(5, 32), torch.randn(17, 32)):
        torch.testing.assert_close(compiled(x), (2 * x @ w.T + bias).relu(), atol=1e-4, rtol=1e-4)


def test_several_outputs_and_no_threads_but_torchs():
    x = te.placeholder((512, 512))
    tensors = [x, *(te.compute(x.shape, f) for f in (lambda *i: x[i] + 1, lambda *i: x[i] * 2))]
    task = make_task(tensors, "llvm", None)
    kernel = sp.Kernel(task, (sp.MeasureInput(task, best_estimated(task)), result(1)))
    op, data = kernel.as_torch_op(), torch.rand(512, 512).exp()
    threads = psutil.Process().num_threads()
    torch.testing.assert_close(op(data), (data + 1, data * 2))
    assert "parallel" in kernel.source() or task.threads == 1
    assert psutil.Process().num_threads() == threads


def test_bfloat16_weights_are_packed_for_torch():
    task = make_task(sp.workloads.dense(4, 32, 16, "bfloat16"), "llvm", None, None, ["W"])
    kernel = sp.Kernel(task, (sp.MeasureInput(task, best_estimated(task)), result(1)))
    x, w, bias = (torch.rand(*shape).bfloat16() for shape in ((4, 16), (32, 16), (32,)))
    found = kernel.as_torch_op()(x, torch.as_tensor(kernel.pack(w)), bias)
    torch.testing.assert_close(found.float(), (x @ w.T + bias).float(), atol=0.1, rtol=0.05)
