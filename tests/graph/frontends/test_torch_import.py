"""A model from PyTorch computes what PyTorch does, or is refused with the cause."""

import pytest
from torch_models import UNTUNED, assert_like_torch, exported, outputs_of, random

import searchpolicy as sp

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
F, Dim = torch.nn.functional, torch.export.Dim


def test_torchs_own_rules_hold():
    def function(x):
        return (
            x[:, -1],
            x[[-1, 0], [0, -2]],
            x * (torch.arange(4) / 4),
            torch.add(x, x[0], alpha=2),
            (x + torch.full((4, 4), -torch.inf).triu(1)).softmax(-1),
            x.double() @ x.double(),
            torch.cat([x[:0], x]),
            x.max(1).indices,
            x.T.index_fill(0, torch.tensor([1]), 2),
            None,
        )

    assert_like_torch(function, random(4, 4))


def test_operators_that_relax_lacks():
    def function(x):
        return x.amax((1, 2)), x.logsumexp(-1), F.selu(x), F.group_norm(x, 2)

    assert_like_torch(function, random(2, 4, 3))


def test_every_argument_of_a_window_counts():
    def function(x):
        return (
            F.avg_pool2d(x, 2, divisor_override=1),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            *F.max_pool2d(x, 2, 2, 1, 2, ceil_mode=True, return_indices=True),
            F.adaptive_avg_pool2d(x, (3, 4)),
            F.interpolate(x, size=(8, 7)),
            F.interpolate(x, scale_factor=0.6, mode="bilinear"),
            F.interpolate(x, size=(3, 2), mode="bicubic", antialias=True),
            F.conv_transpose2d(x, x[0, :, None, :2, :3], None, 2, 1, 1, 2, 2),
        )

    assert_like_torch(function, random(1, 2, 7, 6))


def test_transposed_convolutions_with_constant_weights():
    square, row = random(4, 3, 3, 4), random(4, 2, 7)

    def function(x):
        return (
            F.conv_transpose2d(x, square, None, 2, (1, 2), (1, 0), 2),
            F.conv_transpose1d(x[:, :, 0], row, row[0, :, 0], 3, 2),
        )

    assert_like_torch(function, random(2, 4, 3, 5))


def test_a_composite_that_works_in_place_inside():
    def function(x):
        return F.pad(x, (1, 2), "circular"), F.rms_norm(x, [3]), F.cosine_similarity(x, x.flip(0))

    assert_like_torch(function, random(2, 2, 3))


def test_a_recurrent_layer_and_large_constants():
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(4, 3).requires_grad_(False)
    assert_like_torch(lambda x: [lstm(x)[0] + torch.eye(400).sum()], random(2, 1, 4))
    assert torch.backends.mkldnn.enabled


def test_small_values_keep_their_digits():
    def function(x):
        unary = (torch.log1p, torch.expm1, torch.sinh, torch.atanh, torch.asinh, F.elu, F.selu)
        far = x * 1e10  # Here it is the results that are small.
        composed = F.softplus(far), F.logsigmoid(-far), torch.logaddexp(far, x * 0)
        return *(f(x) for f in unary), *composed

    assert_like_torch(function, torch.tensor([1e-9, -1e-9, -1.9e-9]), rtol=1e-5, atol=0)


def test_quotients_round_as_torchs_do():
    def function(a, b, x):
        modes = (torch.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc", None))
        return *modes, a // b, a % b, a.fmod(b), x // 0.1, x % -3, x.fmod(-3)

    a, b = torch.tensor([-9, 9, -9, 8]), torch.tensor([4, -4, -4, 4], dtype=torch.int32)
    assert_like_torch(function, a, b, torch.tensor([1.0, -7.5, 1e9, 0.3]), rtol=0, atol=0)


def test_types_are_promoted_as_torchs_are():
    def function(half, whole, flag):
        scaled = half * 1e-9, half / 1e6, half * 70000, half + 0.3
        return *scaled, whole + 0.5, whole * half, whole > 2.5, flag + flag, flag.sum(), whole + 200

    half, whole = torch.tensor([60000, 0.5]).half(), torch.tensor([2, 100], dtype=torch.int8)
    assert_like_torch(function, half, whole, torch.tensor([True, False]), rtol=0, atol=0)


def test_python_values_are_arguments():
    def function(x, times, shift, flips, mask):
        return (x.flip(0) if flips and mask is None else x) * times + shift

    x, values = random(4), (3, 0.5, True, None)
    program = exported(function, x, *values)
    built, wanted = sp.import_model(program).build(**UNTUNED), [function(x, *values)]
    torch.testing.assert_close(outputs_of(built, [x], wanted), wanted)
    torch.testing.assert_close(outputs_of(built, [x, *values], wanted), wanted)
    with pytest.raises(sp.ArgumentError, match="args_1 is 4, but the model was made for 3"):
        outputs_of(built, [x, 4, *values[1:]], wanted)
    with pytest.raises(sp.UsageError, match="args_1 was exported as 3, not 4"):
        sp.import_model(program, inputs={"args_1": 4})


def test_numbers_from_data_and_an_open_int():
    def function(x, n, k):
        return x[:n] * (k.item() + 1)

    x, k = random(6), torch.tensor(2)
    program = exported(function, x, 3, k, dynamic_shapes=(None, Dim.DYNAMIC, None))
    built, wanted = sp.import_model(program, inputs={"args_1": 4}).build(**UNTUNED), [x[:4] * 3]
    torch.testing.assert_close(outputs_of(built, [x, k], wanted), wanted)


def test_sizes_must_be_those_that_were_exported():
    n, x = Dim("n", min=2, max=64), torch.ones(8)
    sizes = ({0: n}, {0: 2 * n})
    program = exported(lambda a, b: a + b[::2], x, torch.ones(16), dynamic_shapes=sizes)
    refusals = {
        "'args_0' in dimension 0 was exported for 2 to 64, not 100": {"args_0": [100]},
        "exported for 2 to 64, not 1": {"args_0": [1]},
        "exported for 4 to 128, not 130": {"args_1": [130]},
        r"exported as 2\*n for a whole n, not 9": {"args_1": [9]},
        "must be 10 to go with the size of 'args_0'": {"args_0": [5], "args_1": [12]},
    }
    for words, shapes in refusals.items():
        with pytest.raises(sp.UsageError, match=words):
            sp.import_model(program, shapes)
    model = sp.import_model(program, {"args_1": [128]})
    assert [tensor.shape for tensor in model.graph.arguments] == [(64,), (128,), (64,)]


@pytest.mark.parametrize("is_deferred", [False, True])
def test_the_exports_guards_hold(is_deferred):
    def function(x):
        return x * 2 if len(x.shape) and x.shape[0] % 4 == 0 else x

    options = {"prefer_deferred_runtime_asserts_over_guards": is_deferred}
    program = exported(function, torch.ones(8), dynamic_shapes=({0: Dim.AUTO},), **options)
    assert sp.import_model(program, {"args_0": [12]}).graph.outputs[0].shape == (12,)
    with pytest.raises(sp.UsageError, match="not exported for these sizes.*4"):
        sp.import_model(program, {"args_0": [10]})


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: F.dropout(x), r"draws random numbers.*eval\(\)"),
        (lambda x: x[x > 0], "aten.index.Tensor .* depends on its data"),
        (lambda x: x.digamma(), "aten.digamma.default .* not supported"),
        (lambda x: x[:0], "output 0 is an empty tensor"),
    ],
)
def test_a_refusal_names_its_cause(function, words, capfd):
    with pytest.raises(sp.DefinitionError, match=words):
        sp.import_model(exported(function, torch.ones(4)), verbose=0)
    assert not capfd.readouterr().err


def test_too_many_operators_are_refused_before_tracing(monkeypatch):
    program = exported(lambda x: x.sin().cos().clone().t().exp(), torch.ones(2, 2))
    monkeypatch.setattr("searchpolicy.graph.graph.MOST_LAYERS", 2)
    with pytest.raises(sp.DefinitionError, match="has 3 operators, and the limit is 2"):
        sp.import_model(program)


def test_random_programs_agree_with_torch():
    from differential_models import run_case
    from model_cases import GOOD

    found = {seed: run_case("torch", seed) for seed in range(1, 13)}
    assert not {seed: why for seed, (outcome, why) in found.items() if outcome not in GOOD}
