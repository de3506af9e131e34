"""What builds and searches take from the user cache, and what they must not."""

import inspect
import json
from collections import Counter

import numpy as np
import onnx
import pytest
import tvm
from helpers import task_of
from sized_models import DECODER_SIZES, WEIGHT, decoder, dense
from small_models import encoder, expected, perceptron, saved

import searchpolicy as sp
from measure.local import BuildPool, KernelRunner
from measure.outcome import MeasureErrorNo, Outcome
from searchpolicy import workloads
from searchpolicy.graph.backends import scheduled
from searchpolicy.graph.models import built as built_module
from searchpolicy.graph.models import model as model_module
from searchpolicy.graph.tactics import preparing, profiling
from searchpolicy.records.user_cache import tuned
from searchpolicy.search.evolution import Population

X = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")


@pytest.fixture
def work(monkeypatch):
    """Counts the slow things that this process does."""
    counts = Counter()

    def count(holder, name, word):
        original = getattr(holder, name)

        def counted(*args, **options):
            counts[word] += 1
            return original(*args, **options)

        monkeypatch.setattr(holder, name, counted)

    count(scheduled, "estimated_picks", "picks")
    count(BuildPool, "_take_worker", "compiles")
    count(tvm.tirx, "build", "compiles")
    count(KernelRunner, "verify", "checks")
    count(KernelRunner, "run", "trials")
    count(model_module, "operators_of", "imports")
    count(sp.BuiltModel, "verify", "whole checks")
    monkeypatch.setattr(built_module, "_TIMING_SECONDS", 0.01)
    return counts


def built(model, **options):
    return sp.import_model(model, verbose=0).build(**{"on_miss": "default", "verbose": 0} | options)


def other_weights(model):
    tensor = model.graph.initializer[0]
    tensor.raw_data = (np.frombuffer(tensor.raw_data, "float32") + 1).tobytes()
    return model


def assert_right(library, model):
    np.testing.assert_allclose(library.run(X)[0], expected(model, x=X)[0], atol=1e-4)


def test_a_model_is_built_once_and_is_still_whole(user_cache, work, tmp_path):
    first = built(path := saved(perceptron(8), tmp_path / "m.onnx"))
    work.clear()
    model = sp.import_model(path, verbose=0)
    path.unlink()
    again = model.build(on_miss="default", verbose=0)
    again.export(tmp_path / "again.so")
    assert_right(again, perceptron(8))
    assert_right(sp.load_library(tmp_path / "again.so"), perceptron(8))
    assert isinstance(again, sp.BuiltModel)
    assert again.verified
    assert (again.facts(), again.layers, repr(again)) == (first.facts(), first.layers, repr(first))
    assert again.cache.list() == first.cache.list()
    assert all(hasattr(again, name) for name in vars(first) if not name.startswith("_"))
    assert not work
    assert again.source(name := model.layers[0]) == first.source(name)
    assert work == {"imports": 1}

    work.clear()
    assert_right(built(changed := other_weights(perceptron(8))), changed)
    assert work == {"imports": 1, "whole checks": 1}

    for entry in user_cache.entries():
        entry.path.write_bytes(entry.path.read_bytes()[:-2] + b"?\n")
    work.clear()
    assert_right(built(perceptron(8)), perceptron(8))
    assert {"picks", "compiles", "checks", "whole checks"} <= {*work}


def test_the_search_for_a_default_ends_when_it_stops_gaining(monkeypatch):
    task, breed, generations = task_of(workloads.matmul(128, 96, 64)), Population.breed, []
    monkeypatch.setattr(Population, "breed", lambda *args: generations.append(breed(*args)))

    def estimate():
        generations.clear()
        return scheduled.estimate_of(task, scheduled.best_estimated(task, 1)[0]), len(generations)

    early, few = estimate()
    monkeypatch.setattr(scheduled, "_LEAST_GAIN", 0.0)
    full, many = estimate()
    assert few < many == 8
    assert early < 1.03 * full


def test_every_argument_of_an_import_is_in_its_key(user_cache, tmp_path):
    def key(model=None, **given):
        origin = sp.import_model(model or encoder(), **{"shapes": {"ids": (1, 2)}} | given).origin
        return origin.key(), origin.data_digest()

    ids = np.ones((1, 2), "int64")
    changes = [
        {"what": other_weights(encoder())},
        {"shapes": {"ids": (1, 3)}},
        {"inputs": {"ids": ids}},
        {"inputs": {"ids": 2 * ids}},
        {"layout": "as-given"},
        {"tolerance": 0.1},
        {"weights": "bfloat16"},
        {"sizes": {"tokens": (2, 2)}},
    ]
    named = {"verbose", *(name for change in changes for name in change)}
    assert named == {*inspect.signature(sp.import_model).parameters}
    found = [key(change.pop("what", None), **change) for change in changes]
    assert len({key(), key(verbose=0), *found}) == 1 + len(changes)


def test_weights_in_another_file_are_in_the_key(user_cache, tmp_path):
    def key():
        return sp.import_model(tmp_path / "m.onnx").origin.key()

    onnx.save(perceptron(64), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    before = key()
    assert key() == before
    (tmp_path / "data").write_bytes(bytes(4) + (tmp_path / "data").read_bytes()[4:])
    assert key() != before


def test_a_failed_check_is_not_kept_and_the_next_default_takes_over(user_cache, work, monkeypatch):
    verify, faults = profiling._verify, [Outcome(MeasureErrorNo.WRONG_ANSWER, "it is wrong")]

    def failing_once(*args):
        outcome, check = verify(*args)
        return faults.pop() if faults else outcome, check

    monkeypatch.setattr(profiling, "_verify", failing_once)
    second_best = built(perceptron(8), seed=0)
    assert_right(second_best, perceptron(8))
    work.clear()
    assert built(perceptron(8), seed=0).layers[0]["hash"] != second_best.layers[0]["hash"]
    assert work["checks"] == 1


def test_tuning_is_found_again_unless_the_user_says_what_to_build(user_cache, work, tmp_path):
    def origins(**options):
        return {layer["origin"] for layer in built(perceptron(8), **options).layers}

    assert origins() == {"default"}
    first = built(perceptron(8), on_miss="tune", trials=2)
    work.clear()
    assert built(perceptron(8), on_miss="tune", trials=2).layers == first.layers
    assert not work
    other = built(other_weights(perceptron(8)), on_miss="tune")
    assert [layer["hash"] for layer in other.layers] == [layer["hash"] for layer in first.layers]
    assert not (other.untuned or work["trials"] or work["compiles"])
    assert origins() == {"tuning"}
    (log := tmp_path / "log.jsonl").touch()
    assert origins(log=log) == origins(cache=tmp_path / "cache.jsonl") == {"default"}
    with pytest.raises(sp.CacheMiss):
        origins(on_miss="error")


@pytest.mark.slow
def test_other_samples_are_checked_but_start_no_other_search(user_cache, work):
    def kernels(x, trials):
        work.clear()
        model = sp.import_model(perceptron(8), inputs={"x": x}, verbose=0)
        assert_right(library := model.build(trials=trials, verbose=0), perceptron(8))
        return [layer["hash"] for layer in library.layers]

    assert kernels(X, 2) == kernels(2 * X, 1)
    assert work == {"imports": 1, "whole checks": 1}
    kernels(2 * X, 2)
    assert not work


@pytest.mark.slow
def test_a_search_starts_from_the_best_so_far_unless_it_has_a_seed(user_cache, tmp_path):
    def first_trial(**options):
        (log := tmp_path / "log.jsonl").unlink(missing_ok=True)
        kernel = sp.tune(workloads.matmul(24, 16, 8), log=log, trials=2, verbose=0, **options)
        return kernel, next(iter(sp.load_records(log)))[0].state.transform_steps

    kernel, seeded = first_trial(seed=1)
    assert tuned.recalled(kernel.task)[0][0].transform_steps == kernel.state.transform_steps
    odd = sp.SketchPolicy(kernel.task, seed=5).sample_initial_population()[-1]
    best = tuned.Measured([step.to_json() for step in odd.transform_steps], 1e-12, "")
    user_cache.keep("tuning", tuned.tuning_key(kernel.task, "hot"), [best])
    assert first_trial()[1] == odd.transform_steps != seeded
    assert first_trial(seed=1)[1] == seeded


@pytest.mark.slow
def test_workers_prepare_cases_that_this_process_then_finds(work, monkeypatch):
    monkeypatch.setattr(preparing, "_LAYERS_A_WORKER", 1)
    monkeypatch.setattr(preparing, "_claim", lambda claims, number: False)
    model = sp.import_model(dense(), sizes={"B": (1, 2), "T": (1, 20)}, verbose=0)
    library = model.build(on_miss="default", workers=2, verbose=0)
    assert len(library.layers) > 1
    assert all("at lengths" in layer["check"] for layer in library.layers)
    assert not (work["picks"] or work["checks"])
    np.testing.assert_allclose(library.run(X[None])[0], X[None] @ WEIGHT, atol=1e-4)


@pytest.mark.slow
def test_a_second_process_compiles_nothing(user_cache, python, tmp_path):
    saved(perceptron(8), tmp_path / "m.onnx")
    command = ["-m", "searchpolicy", "build", "m.onnx", "--on-miss=default", "--json", "-o"]
    first = json.loads(python(*command, "a.so").stdout)
    second = python(*command, "b.so")
    assert "from the cache" in second.stderr
    assert json.loads(second.stdout)["layers"] == first["layers"]
    assert (tmp_path / "a.so").read_bytes() == (tmp_path / "b.so").read_bytes()


@pytest.mark.slow
def test_a_kept_decoder_has_its_sizes_and_its_cache(user_cache, work):
    def steps():
        model = sp.import_model(decoder(), sizes=DECODER_SIZES | {"batch": 1}, verbose=0)
        library, ids = model.build(on_miss="default", verbose=0), np.array([[3, 1]])
        masks = [np.ones((1, 2 + past), "int64") for past in (0, 2)]
        found = [library.run(ids=ids, positions=ids, mask=mask)[0] for mask in masks]
        return library.facts(), np.array(found)

    first = steps()
    work.clear()
    np.testing.assert_equal(steps(), first)
    assert not work


@pytest.mark.slow
def test_a_torch_module_is_kept_with_its_weights_and_its_first_state(user_cache, work, tmp_path):
    torch = pytest.importorskip("torch")

    class Counting(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.calls.add_(1)

    module, x = Counting(8, 8), torch.from_numpy(X)
    module.register_buffer("calls", torch.zeros(8))

    def assert_counts():
        library = sp.import_model(module, inputs=[x], verbose=0).build(on_miss="default", verbose=0)
        for calls in (1, 2):
            wanted = torch.nn.functional.linear(x, module.weight, module.bias).detach() + calls
            torch.testing.assert_close(library.run(x)[0], wanted)
        return library

    assert_counts()
    work.clear()
    kept, before = assert_counts(), torch.nn.Linear.forward(module, x).detach() + 1
    assert work == {"imports": 1}
    module.bias.data += 1
    kept.export(tmp_path / "kept.so", name="linked_again")
    torch.testing.assert_close(sp.load_library(tmp_path / "kept.so").run(x)[0], before)
    work.clear()
    assert_counts()
    assert work == {"imports": 1, "whole checks": 1}
