"""torch.compile with our backend gives what eager PyTorch does, and says what it left out."""

import copy
import gc
import logging
import threading
import time
from importlib.metadata import entry_points

import psutil
import pytest

import searchpolicy as sp

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:searchpolicy leaves")]

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from searchpolicy.apps.torch_backend import library, part, weights  # noqa: E402
from searchpolicy.apps.torch_backend.backend import searchpolicy  # noqa: E402


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend=searchpolicy, dynamic=dynamic, options=options)


def same(got, wanted, tolerance=1e-4):
    torch.testing.assert_close(
        got, wanted, rtol=tolerance, atol=tolerance, check_stride=True, equal_nan=True
    )


def left():
    return {fallback.operator: fallback.reason for fallback in sp.torch_report().fallbacks}


def libraries():
    return len(sp.torch_report().executables)


def notes():
    return " ".join(note for graph in sp.torch_report().graphs for note in graph.notes)


def test_the_entry_point():
    (point,) = entry_points(group="torch_dynamo_backends", name="searchpolicy")
    assert point.load() is searchpolicy


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"options": {"time_buget": 1}}, "no option 'time_buget'.*time_budget"),
        ({"options": {"weights": "frozn"}}, "weights cannot be 'frozn'"),
        ({"options": {"weights": "int8"}}, "Only import_model rounds"),
        ({"options": {"threads": 2}}, "torch.set_num_threads"),
        ({"options": {"trials": 0}}, "trials"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
    ],
)
def test_bad_options_are_named(settings, words):
    with pytest.raises(Exception, match=words):
        torch.compile(lambda x: x + 1, backend=searchpolicy, **settings)(torch.ones(2))


def test_a_function_is_one_library_that_can_be_exported(tmp_path, caplog):
    def attention(q, k, v):
        return (q @ k.transpose(-1, -2) / 4).softmax(-1) @ v

    fast, (q, k, v) = compiled(attention), torch.randn(3, 2, 8, 16)
    with caplog.at_level(logging.INFO, "searchpolicy.torch"), torch.inference_mode():
        same(fast(q, k, v), attention(q, k, v))
        with torch.profiler.profile() as profile:
            fast(q, k, v)
    assert not {"aten::bmm", "aten::_softmax"} & {event.name for event in profile.events()}
    assert "attention (test_torch_backend.py" in caplog.text and not left()
    (built,) = sp.torch_report().executables
    built.export(tmp_path / "attention.so")
    same(sp.load_library(tmp_path / "attention.so").run(v=v, q=q, k=k)[0], attention(q, k, v))


def test_strides_aliases_changes_and_empty_tensors():
    def function(image, gaps, wide, total, nothing, scale):
        y = torch.cat([nothing, gaps * wide * scale])
        total.add_(y)
        return image.relu() + 1, y, y[1:].t(), gaps[0], total, nothing * 2

    def arguments():
        torch.manual_seed(0)
        image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        gaps = torch.randn(9, 12)[1::2, 2::2]
        return image, gaps, gaps[0].expand(4, 5), torch.ones(5, 4).t(), torch.empty(0, 5), 1.5

    ours, theirs = arguments(), arguments()
    got = compiled(function)(*ours)
    same(got, function(*theirs))
    same(ours[3], theirs[3])
    assert got[2].data_ptr() == got[1][1].data_ptr() and got[3].data_ptr() == ours[1].data_ptr()
    assert got[4] is ours[3] and libraries() == 1 and not left()


def test_what_we_cannot_compile_runs_in_pytorch_and_is_listed():
    def function(x):
        y = torch.fft.fft((x * 2).sin() + 1).real
        y = F.dropout(y + 1, 0.5)
        torch._dynamo.graph_break()
        bits = ((y * y + 1) * 3).view(torch.int32)
        return torch.cummax(bits, 0).values, torch.ones(2, device="meta") + 1

    x, results = torch.randn(8), []
    for each in (compiled(function), function):
        torch.manual_seed(1)
        results.append((each(x)[0].view(torch.float32), torch.rand(1)))
    same(*results)
    reasons = str(sp.torch_report())
    assert libraries() == 2 and "aten.cummax.default" in left()
    assert all(word in reasons for word in ("complex64", "random", "too little", "meta"))


def test_an_operator_that_only_the_importer_refuses(monkeypatch):
    from searchpolicy.graph.frontends.torch.converters import CONVERTERS

    def refuse(*arguments):
        raise ValueError("not with these settings")

    def function(x):
        return (x * 2).sin().add(1).flip(0)

    monkeypatch.setitem(CONVERTERS, "flip", refuse)
    fast, x = compiled(function), torch.randn(8)
    for _ in range(2):
        same(fast(x), function(x))
    assert left() == {"aten.flip.default": "not with these settings"} and libraries() == 1


def test_a_subclass_runs_in_pytorch():
    class Mine(torch.Tensor):
        pass

    x = torch.ones(2).as_subclass(Mine)
    assert type(compiled(lambda x: x + 1)(x)) is Mine and "Mine" in str(left())


def test_a_wrong_library_is_not_used(monkeypatch):
    usual = library.Library.at

    def off_by_a_little(self, point):
        return lambda arguments: [y + 0.01 for y in usual(self, point)(arguments)]

    monkeypatch.setattr(library.Library, "at", off_by_a_little)
    fast, x = compiled(lambda x: (x * 2).sin() + 1), torch.randn(8)
    with pytest.warns(UserWarning, match="On the first inputs"):
        same(fast(x), (x * 2).sin() + 1)
    same(fast(x), (x * 2).sin() + 1)
    assert not libraries() and "first inputs" in left()["aten.sin.default"]


def test_a_bad_index_raises_pytorchs_error():
    fast, table = compiled(lambda table, ids: F.embedding(ids, table) * 2), torch.randn(5, 4)
    for _ in range(2):
        with pytest.raises(IndexError, match="out of range in self"):
            fast(table, torch.tensor([1, 5]))
        same(fast(table, torch.tensor([1, 4])), table[[1, 4]] * 2)
    assert libraries() == 1


def test_sizes_and_numbers_that_vary():
    def function(x, n, scale):
        return (x * scale + n).reshape(-1), x.shape[0] * 2

    fast = compiled(function, dynamic=True)
    for rows, n, scale, count in ((5, 4, 0.5, 1), (2, 9, 2.5, 1), (33, 2, 1.5, 1), (99, 3, 3.5, 2)):
        x = torch.randn(rows, 3)
        torch._dynamo.mark_static(x, 1)
        same(fast(x, n, scale), function(x, n, scale))
        assert libraries() == count and not left() and not notes()


def test_sizes_that_cannot_vary_are_fixed_up_to_a_limit(monkeypatch):
    usual = library.Library.imported

    def only_fixed(self, *arguments):
        if self.sizes:
            raise sp.DefinitionError("It needs a fixed size.")
        return usual(self, *arguments)

    monkeypatch.setattr(library.Library, "imported", only_fixed)
    monkeypatch.setattr(part, "MOST_LIBRARIES", 2)
    fast = compiled(lambda x: (x * 2).sin() + 1, dynamic=True)
    for x in map(torch.randn, (8, 9, 10, 8)):
        same(fast(x), (x * 2).sin() + 1)
    assert libraries() == 2 and "needs a fixed size" in notes() and "PyTorch runs" in notes()


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(96, 96), nn.BatchNorm1d(96)

    def forward(self, x):
        return self.norm(self.linear(x)).relu()


def inputs_of(built):
    return sum(not argument.output for argument in built.manifest.arguments)


@torch.no_grad()
def test_weights_may_change_in_any_way(monkeypatch):
    monkeypatch.setattr(weights, "_MOST_LOSSES", 99)
    model, other, x = Dense().eval(), Dense().eval(), torch.randn(4, 96)
    view, fast = model.linear.weight.detach().numpy(), compiled(model)
    for change in (
        lambda: None,
        lambda: view.__setitem__((48, slice(None)), 0.5),
        lambda: model.norm.running_var.data.mul_(4),
        lambda: setattr(model.linear.weight, "data", torch.randn(96, 96)),
    ):
        change()
        same(fast(x), model(x))
    for each in (other, model, other):
        same(compiled(each)(x), each(x))
    assert len(sp.torch_report().graphs) == 1
    assert [*map(inputs_of, sp.torch_report().executables)][-2:] == [1, 1]


@torch.no_grad()
def test_a_deleted_module_takes_its_library_along():
    for _ in range(2):
        model, x = Dense().eval(), torch.randn(4, 96)
        same(compiled(model)(x), model(x))
        gc.collect()
        assert libraries() == 1
        del model
        gc.collect()
        gc.collect()  # The first frees the weights, which then let go of the library.
        assert libraries() == 0


@torch.no_grad()
def test_weights_that_keep_changing_are_inputs_until_they_rest(monkeypatch):
    monkeypatch.setattr(weights, "_MOST_LOSSES", 0)
    model, x = Dense().eval(), torch.randn(4, 96)
    fast, seen = compiled(model), []

    def call():
        same(fast(x), model(x))
        seen.append(sp.torch_report().executables[-1])

    for _ in range(4):
        call()
        model.linear.bias.add_(1)
    assert [*map(inputs_of, seen)] == [1, 2, 2, 2] and seen[1] is seen[3]
    for later in (1e4, 2e4):
        clock = type("Clock", (), {"monotonic": lambda later=later: time.monotonic() + later})
        monkeypatch.setattr(weights, "time", clock)
        call()
    assert [*map(inputs_of, seen[4:])] == [2, 1]


@pytest.mark.parametrize("training", [True, False])
def test_gradients_and_running_statistics(training):
    model, x = Dense().train(training), torch.randn(4, 96)
    twin, fast = copy.deepcopy(model), compiled(model)
    for _ in range(2 if training else 1):
        for call in (fast, twin):
            call(x).square().sum().backward()
        same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()], 2e-3)
        for each in (model, twin):
            torch.optim.SGD(each.parameters(), 1e-3).step()
        same(model.state_dict(), twin.state_dict())
    forward, backward = sp.torch_report().graphs
    assert forward.executables and backward.executables and not left()
    assert inputs_of(forward.executables[0]) > 1 if training else not notes()


@torch.no_grad()
def test_autocast_and_threads():
    model, xs, results = nn.Linear(16, 8), torch.randn(4, 3, 16), {}
    fast, before = compiled(model), torch.get_num_threads()

    def call(n):
        # Torch can deadlock if one thread clears autocast's cache while Dynamo traces in another.
        with torch.no_grad(), torch.autocast("cpu", cache_enabled=False):
            results[n] = [fast(xs[n]) for _ in range(50)][-1], model(xs[n])

    threads = [threading.Thread(target=call, args=(n,)) for n in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        [*map(step, threads)]
    torch.set_num_threads(1)
    try:
        call(3)
    finally:
        torch.set_num_threads(before)
    for n in range(4):
        same(*results[n], 2e-2)
    assert results[0][0].dtype == torch.bfloat16 and libraries() and not left()


@torch.no_grad()
def test_tuning_is_logged_and_is_not_repeated_for_new_weights(tmp_path):
    model, x, log = nn.Linear(32, 32), torch.randn(32, 32), tmp_path / "ops.jsonl"
    fast = compiled(model, trials=2, log=log, verbose=0)
    same(fast(x), model(x))
    records = log.read_text()
    model.weight.mul_(2)
    same(fast(x), model(x))
    assert records and log.read_text() == records
    assert not sp.torch_report().executables[-1].untuned


def test_a_call_uses_as_many_threads_as_torch_is_set_to():
    fast, x = compiled(lambda x: (x * 2).sin() + 1), torch.randn(512, 512)
    before, started = torch.get_num_threads(), []
    fast(x)

    def call(count):  # A new thread gets a team of its own.
        torch.set_num_threads(count)
        known = {thread.id for thread in psutil.Process().threads()}
        fast(x)
        started.append(len({thread.id for thread in psutil.Process().threads()} - known))

    for count in (1, 5):
        (thread := threading.Thread(target=call, args=(count,))).start()
        thread.join()
    torch.set_num_threads(before)
    assert started == [0, 4]


@torch.no_grad()
@pytest.mark.parametrize(("way", "is_seen"), [("frozen", False), ("inputs", True)])
def test_the_other_ways_to_take_weights(way, is_seen):
    model, x = nn.Linear(16, 8), torch.randn(3, 16)
    fast = compiled(model, weights=way)
    first = fast(x)
    model.bias.data.add_(1)
    same(fast(x), first + is_seen)
    assert libraries() == 1
