"""A model from PyTorch keeps PyTorch's arithmetic: its special values, roundings and errors."""

import numpy as np
import psutil
import pytest
from torch_models import UNTUNED, assert_like_torch, exported, outputs_of, random

import searchpolicy as sp

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
F, inf, nan = torch.nn.functional, torch.inf, torch.nan
EXACT = {"rtol": 0, "atol": 0}


def test_a_quotient_is_exact_before_a_step():
    def function(x):
        return (x / 41).floor(), (x / 7).ceil(), (x / 41).long(), x / 41 >= torch.arange(256)

    assert_like_torch(function, torch.arange(256.0) * 41, **EXACT)


def test_nan_and_infinity_go_where_they_do_in_torch():
    def function(x):
        kept = x.relu(), x.sign(), x.clamp(-1, 1), x.maximum(x.flip(0)), x.minimum(x.flip(0))
        return *kept, torch.where(x != x, 0, x), x - x, x * 0, ~(x < 1), (x + 12582912) - 12582912

    assert_like_torch(function, torch.tensor([nan, inf, -inf, 0.3, -2, 0]), **EXACT)


def test_extremes_of_rows_with_special_values():
    def function(x):
        return x.argmax(1), x.argmin(1), x.amax(1), F.max_pool1d(x, 3), x.sort(stable=True).indices

    lowest = torch.finfo(torch.float32).min
    rows = torch.tensor([[-inf] * 3, [lowest] * 3, [1, nan, 2], [nan, 5, nan]])
    assert_like_torch(function, rows, **EXACT)


def test_halves_are_summed_in_float32():
    def function(x):
        return x.mean(), F.avg_pool2d(x, 16), F.adaptive_avg_pool2d(x, 2), x.bfloat16().sum()

    assert_like_torch(function, torch.full((1, 1, 32, 32), 1000).half(), **EXACT)


def test_norms_of_data_with_a_large_mean():
    def function(x):
        return F.group_norm(x, 2), F.layer_norm(x, [16, 16]), F.instance_norm(x)

    x = torch.stack([torch.full((4, 16, 16), 77.7), 300 + random(4, 16, 16) * 0.1])
    truth = function(x.double())
    built = sp.import_model(exported(function, x)).build(**UNTUNED)
    for ours, theirs, true in zip(outputs_of(built, [x], [x] * 3), function(x), truth, strict=True):
        assert (ours - true).abs().max() <= 2 * (theirs - true).abs().max()


def test_functions_reach_their_limits():
    assert_like_torch(
        lambda x, y: (x.erf(), F.gelu(y)),
        torch.tensor([inf, -inf]),
        torch.tensor([-1e9, 1e9]),
        **EXACT,
    )


def test_a_power_of_a_half_is_a_root_where_torchs_is():
    def function(x):
        types = (torch.float32, torch.float16, torch.bfloat16)
        return [x.to(dtype) ** power for dtype in types for power in (0.5, -0.5)]

    assert_like_torch(function, torch.tensor([-inf, -0.0, 4, 16, 64]))


def test_an_infinity_at_the_edge_of_an_interpolation():
    def function(x):
        return [F.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("bilinear", "bicubic")]

    x = random(1, 2, 6, 6)
    x[0, 0, 0, 0], x[0, 1, -1, -1] = inf, -inf
    assert_like_torch(function, x)


def test_integers_wrap():
    def function(x):
        return (x * 65536) // 65536, (x * 1103515245 + 12345) % 5

    assert_like_torch(function, torch.arange(40000, 40008, dtype=torch.int32))


def test_a_convolution_keeps_an_outlier_to_its_windows():
    x, weight = random(1, 64, 28, 28), random(64, 64, 3, 3) / 24
    module = torch.nn.Conv2d(64, 64, 3, padding=1, bias=False).requires_grad_(False)
    module.weight.copy_(weight)
    built = sp.import_model(torch.export.export(module, (x,))).build(**UNTUNED)
    assert any("winograd" in layer["kernel"] for layer in built.layers)
    for outlier in (nan, 1e8):
        x[0, 5, 9, 9] = outlier
        wanted = [F.conv2d(x.double(), weight.double(), padding=1).float()]
        found = outputs_of(built, [x], wanted)
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3, equal_nan=True)


def test_sample_inputs_may_hold_nan():
    x = torch.tensor([nan, 1, -2, 3])
    program = exported(lambda x: x.relu() * 2, x)
    assert sp.import_model(program, inputs={"args_0": x}).build(**UNTUNED).facts()["verified"]


def test_what_is_an_error_in_torch_fails_the_call():
    def function(table, *indices):
        tokens, column, subscript, target, label, count = indices
        torch._assert_async(count.sum() < 5)
        picked = F.embedding(tokens, table), table.gather(1, column[None]), table[subscript]
        return *picked, table.index_fill(0, target, 0), F.one_hot(label, 4)

    table, fine = random(4, 4), [torch.tensor([0, 3]) for _ in range(6)]
    built = sp.import_model(exported(function, table, *fine)).build(**UNTUNED)
    wanted = [*function(table, *fine)]
    for position, bad in [(0, 4), (0, -1), (1, -1), (2, 4), (2, -5), (3, 2**32), (4, 4), (5, 9)]:
        inputs = [table, *fine[:position], torch.tensor([0, bad]), *fine[position + 1 :]]
        with pytest.raises((IndexError, RuntimeError)):
            function(*inputs)
        with pytest.raises(sp.ArgumentError, match="out of range"):
            outputs_of(built, inputs, wanted)
    torch.testing.assert_close(outputs_of(built, [table, *fine], wanted), wanted)


def test_a_table_of_bfloat16():
    table, tokens = random(4, 4).bfloat16(), torch.tensor([0, 3])
    assert_like_torch(lambda table, tokens: [F.embedding(tokens, table)], table, tokens)


def test_a_call_that_fails_changes_nothing_and_keeps_no_memory():
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x, row):
            self.calls += 1
            x += 1
            return x.cumsum(0)[row] + self.calls

    x, y = torch.zeros(512, 512), torch.empty(1, 512)
    program = torch.export.export(Cache(), (x.clone(), torch.tensor([0])))
    built = sp.import_model(program).build(**UNTUNED)
    built(x, np.array([0]), y)
    before = psutil.Process().memory_info().vms
    for _ in range(100):
        with pytest.raises(sp.ArgumentError, match="out of range"):
            built(x, np.array([512]), y)
    assert psutil.Process().memory_info().vms - before < 20 * x.nbytes
    built(x, np.array([0]), y)
    assert x.unique().tolist() == [2] and y.unique().tolist() == [4]


def test_a_norm_that_is_more_accurate_than_torchs_own_passes_the_check():
    class Shifted(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.instance_norm(x - 70000)

    x, y = torch.linspace(-1, 1, 20).reshape(2, 1, 2, 5), torch.empty(2, 1, 2, 5)
    built = sp.import_model(torch.export.export(Shifted(), (x,))).build(
        on_miss="default", verbose=0
    )
    built(x, y)
    wanted = torch.nn.functional.instance_norm((x - 70000).double())
    assert built.verified and (y - wanted).abs().max() < 1e-5
