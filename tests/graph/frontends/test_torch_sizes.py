"""A PyTorch program whose sizes vary is right all over their ranges, or is refused."""

import pytest
from torch_models import UNTUNED, evaluated, exported, kinds, random

import searchpolicy as sp

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
F, Dim = torch.nn.functional, torch.export.Dim


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def imported(function, shape, **sizes):
    sample = random(*(n if isinstance(n, int) else sizes[n][0] or 1 for n in shape))
    return sp.import_model(Calls(function), {"x": shape}, sample, sizes=sizes, verbose=0)


def ranges(model):
    return {each.name: (each.low, each.high) for each in model.operators.sizing.ranges}


def assert_like(model, function, *inputs, **tolerances):
    with torch.no_grad():
        wanted = torch.utils._pytree.tree_leaves(function(*inputs))
    tolerances = {"rtol": 1e-4, "atol": 1e-4} | tolerances
    torch.testing.assert_close(evaluated(model, inputs), wanted, equal_nan=True, **tolerances)


def test_a_program_brings_its_ranges_and_its_names():
    def function(a, b):
        return a + b[::2]

    n = Dim("n", max=64)
    program = exported(function, random(8), random(16), dynamic_shapes=({0: n}, {0: 2 * n}))
    model = sp.import_model(program, verbose=0)
    assert ranges(model) == {"n": (2, 64)}  # A guard of the slice's rules out 1.
    assert_like(model, function, random(2), random(4))
    symbol = str(min(program.range_constraints, key=lambda formula: len(str(formula))))
    for name in ("n", symbol, "args_0.0"):
        assert ranges(sp.import_model(program, sizes={name: (3, 9)}, verbose=0)) == {name: (3, 9)}
    assert not sp.import_model(program, sizes={"n": 5}, verbose=0).operators.sizing
    refusals = {
        "exported for 0 to 64, not 1 to 65": {"n": (1, 65)},
        "no size 'm'. Its sizes are n": {"m": (1, 8)},
        r"exported as 2\*n for a whole n": {"args_1.0": (2, 8)},
    }
    for words, sizes in refusals.items():
        with pytest.raises(sp.UsageError, match=words):
            sp.import_model(program, sizes=sizes, verbose=0)


def test_a_size_with_no_limit_needs_one_and_guards_must_hold():
    def function(x):
        return x * 2 if x.shape[0] < 20 else x

    sizes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    program = exported(function, random(8, 4), dynamic_shapes=sizes)
    with pytest.raises(sp.DefinitionError, match=r"open shape .*sizes=\{'args_0.1': \(1, 512\)"):
        sp.import_model(program, verbose=0)
    model = sp.import_model(program, sizes={"args_0.1": (1, 5)}, verbose=0)
    assert ranges(model) == {"args_0.1": (1, 5), "args_0.0": (2, 19)}
    program = exported(
        lambda x: x * (2 if len(x.shape) and x.shape[0] % 4 else 3),
        random(8, 4),
        dynamic_shapes=sizes,
    )
    with pytest.raises(sp.UsageError, match="exported.*(4|T = )"):
        sp.import_model(program, {"args_0": ("T", 4)}, sizes={"T": (4, 16)}, verbose=0)
    assert sp.import_model(program, {"args_0": ("4*T", 4)}, sizes={"T": (1, 16)}, verbose=0)


def test_operators_take_sizes_that_vary():
    table = random(12, 4)

    def function(x):
        batch, length, _ = x.shape
        places, rows = torch.arange(length), torch.zeros(12, 4)
        rows[:length] = x[0]
        return (
            x + table[:length] + table[places] + F.embedding(places + 2, table),
            x.reshape(batch * length, 4).T.flip(1),
            x[:, -1] / length + x.mean(1) * length**-0.5,
            (x.var(1), x.cumsum(1), x.argmax(1), x.softmax(1), F.layer_norm(x, [4])),
            torch.cat([x, x.repeat(1, 2, 1)], 1).split([length + 1, 2 * length - 1], 1),
            (x @ x.mT).tril().masked_fill(places[:, None] - places > 1, 7),
            F.pad(x, (0, 0, 0, 12 - length), value=2),
            torch.full((batch, length), batch) + torch.ones_like(x[..., 0]),
            table.index_copy(0, places + 1, x[0]),
            rows,
        )

    model = imported(function, ("B", "T", 4), B=(1, 3), T=(1, 9))
    for shape in ((1, 1, 4), (3, 9, 4), (2, 5, 4)):
        assert_like(model, function, random(*shape))


def test_windows_take_sides_that_vary():
    weight = random(2, 2, 3, 3)

    def function(x):
        return (
            F.max_pool2d(F.conv2d(x, weight, stride=2, padding=1), 3, 2, 1),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, 1),
            F.interpolate(x, scale_factor=2),
            F.conv_transpose2d(x, weight, stride=2),
        )

    model = imported(function, (1, 2, "H", "W"), H=(3, 12), W=(4, 17))
    for shape in ((1, 2, 3, 4), (1, 2, 12, 9)):
        assert_like(model, function, random(*shape))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.sort(1).values, r"aten.sort.* needs fixed sizes, and T varies"),
        (lambda x: x.squeeze(0), "aten.squeeze.* only when T is 1"),
        (lambda x: x[:2], r"aten.slice.* not always 2|At T = 1"),
        (lambda x: x * 2 if x.shape[0] > 1 else x, "At T = 1 the module does something else"),
        (lambda x: x * 2 if x.shape[0] != 4 else x, "needs T != 4, which fails at T = 4"),
        (lambda x: x * int(x.shape[0]), "must be 6 for this program, not T"),
    ],
)
def test_what_holds_only_for_some_sizes_is_refused(function, words):
    with pytest.raises(sp.UsageError, match=words):
        imported(function, ("T", 3), T=(1, 9))


def test_attention_is_one_layer_with_one_pass_to_mask():
    def function(x):
        y = x.sin()
        keys, sees = y[:, :2], x[:, :1, :, :1] > 0  # Some queries see no key at all.
        attend = F.scaled_dot_product_attention
        return attend(x, keys, keys, is_causal=True, enable_gqa=True), attend(x, y, y, sees)

    model = imported(function, ("B", 4, "T", 8), B=(1, 2), T=(1, 9))
    assert kinds(model)["attention"] == 2 and not {"softmax", "matmul", "repeat"} & {*kinds(model)}
    for layer in (layer for layer in model.graph.layers if layer.name.startswith("attention")):
        assert sum(bool(op.reducer) for op in layer.dag.definition.ops) == 4
    for shape in ((1, 4, 1, 8), (2, 4, 7, 8)):
        assert_like(model, function, random(*shape))


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta"])
def test_text_encoders(family):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=40, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=24, hidden_dim=24, max_position_embeddings=20,
    )  # fmt: skip
    module = getattr(transformers, f"{family}Model")(config).eval()
    ids = torch.randint(40, (3, 18), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids[:1, :4], "attention_mask": torch.ones(1, 4, dtype=torch.int64)}
    shapes, sizes = dict.fromkeys(inputs, ("B", "T")), {"B": (1, 3), "T": (1, 18)}
    model = sp.import_model(module, shapes, inputs, sizes=sizes, verbose=0)
    assert kinds(model)["attention"] == 1
    for some in (ids, ids[:1, :1]):
        assert_like(model, module, some, (some > 8).long())


def test_image_encoders():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
    resnet, sizes = (
        transformers.ResNetModel(config).eval(),
        {"B": (1, 3), "H": (8, 40), "W": (8, 40)},
    )
    shapes = {"pixel_values": ("B", 3, "H", "W")}
    model = sp.import_model(resnet, shapes, random(1, 3, 8, 8), sizes=sizes, verbose=0)
    for shape in ((1, 3, 8, 8), (2, 3, 21, 34)):
        assert_like(model, resnet, random(*shape))
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24,
        image_size=8, patch_size=4,
    )  # fmt: skip
    vit, sizes = transformers.ViTModel(config).eval(), {"pixel_values.0": (1, 3)}
    model = sp.import_model(vit, inputs=random(1, 3, 8, 8), sizes=sizes, verbose=0)
    assert_like(model, vit, random(3, 3, 8, 8))


def test_one_build_serves_the_range():
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU(inplace=True))
    program = torch.export.export(module, (random(5, 4),), dynamic_shapes=({0: Dim("n", max=9)},))
    built = sp.import_model(program, verbose=0).build(**UNTUNED)
    assert built.verified
    for rows in (1, 9):
        torch.testing.assert_close(built.run(random(rows, 4)), [module(random(rows, 4))])
    with pytest.raises(sp.ArgumentError, match="n must be from 1 to 9"):
        built.run(random(10, 4))


def test_state_goes_with_sizes_and_the_module_is_kept():
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += x.sum(0)
            return x + self.total

    module = Total()
    model = sp.import_model(module, inputs=random(1, 4), sizes={"x.0": (1, 5)}, verbose=0)
    x = random(5, 4)
    torch.testing.assert_close(evaluated(model, [x, x[0]]), [x + x[0] + x.sum(0), x[0] + x.sum(0)])
    assert not module.total.any()


def test_like_blocks_are_traced_once_and_the_model_keeps_its_own_weights(monkeypatch):
    from searchpolicy.graph.frontends.torch import sharing

    calls, traced = [], sharing.traced
    monkeypatch.setattr(sharing, "traced", lambda *args: calls.append(0) or traced(*args))

    def traces(blocks):
        parts = (x for _ in range(blocks) for x in (torch.nn.Linear(40, 40), torch.nn.ReLU(True)))
        module, x = torch.nn.Sequential(*parts), random(2, 40)
        calls.clear()
        model = sp.import_model(module, inputs=x, verbose=0)
        wanted = module(x).detach()
        torch.nn.init.zeros_(module[0].weight)
        torch.testing.assert_close(evaluated(model, [x]), [wanted])
        return len(calls)

    assert traces(1) == traces(6) > 0


def test_a_graph_of_dynamos_needs_no_export():
    from searchpolicy.graph.frontends.torch.captured import captured_graph

    def function(x):
        y = F.batch_norm(x, mean, mean * mean + 1).relu_()
        return y.view(x.shape[0] * 2, 2) * x.shape[0], y.T

    def backend(graph, examples):
        nodes = graph.graph.find_nodes(op="placeholder")
        fakes = [node.meta["example_value"] for node in nodes]
        held = {n: x for n, x in enumerate(examples) if x is mean}
        sizes = {str(x): (2, 9) for x in fakes if isinstance(x, torch.SymInt)}
        models.append(sp.import_model(captured_graph(graph, fakes, held), sizes=sizes, verbose=0))
        return graph.forward

    models, mean, x = [], random(4), random(5, 4)
    torch._dynamo.mark_dynamic(x, 0)
    torch.compile(function, backend=backend)(x)
    assert_like(models[0], function, random(9, 4))
