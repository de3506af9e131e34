"""A model names its phases, and what will fail does so before the long work."""

from types import SimpleNamespace

import numpy as np
import pytest
from small_models import perceptron, saved

import searchpolicy as sp
from searchpolicy.apps.cli import task_choice
from searchpolicy.graph.frontends.onnx.file import OnnxSource
from searchpolicy.graph.models import model as models
from searchpolicy.graph.tactics.search import LayerSearch
from searchpolicy.support import progress


def too_late(*args, **kwargs):
    pytest.fail("The long work has begun.")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune --size T=1:8 --size T=1:9", "two ranges"),
        ("show --size T=1:8 --log ops.jsonl", "is a program"),
        ("tune --constant W", "only for an operator"),
        ("tune -o net.dll", "must end in .so"),
        ("tune --target lvm", "lvm"),
        ("build -o net.so --target lvm", "lvm"),
        ("build -o net.so --backend blass", "blass"),
        ("build -o net.so --retune --on-miss default", "Retuning"),
    ],
)
def test_flags_are_refused_before_the_import(cli, monkeypatch, words, message):
    monkeypatch.setattr(task_choice, "import_model", too_late)
    command, *flags = words.split()
    status, _, err = cli(command, saved(perceptron(), "net.onnx"), *flags)
    assert status == 2 and message in err


def test_a_build_is_refused_before_the_source_runs(monkeypatch, tmp_path):
    model, notes = sp.import_model(perceptron()), tmp_path / "notes"
    notes.write_text("some notes\n")
    monkeypatch.setattr(models, "ModelCheck", too_late)
    for options, message in (
        ({"log": notes}, "not a tuning log"),
        ({"dump_dir": notes}, "Cannot write"),
        ({"on_miss": "error"}, "these layers miss"),
    ):
        with pytest.raises(sp.SearchPolicyError, match=message):
            model.build(**options)
    monkeypatch.setattr("measure.host.memory_bytes", lambda: 1000)
    with pytest.raises(sp.DefinitionError, match="GiB of memory"):
        model.build(time_budget=10)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(sp.SearchPolicyError, match="has room for 0. Make room there"):
        model.build()


def test_a_fault_of_the_import_precedes_a_long_search(monkeypatch):
    def zeros(self, inputs):
        return [np.zeros((32, 32), "float32")]

    monkeypatch.setattr(OnnxSource, "run", zeros)
    monkeypatch.setattr(OnnxSource, "run_reference", zeros)
    monkeypatch.setattr(LayerSearch, "run", too_late)
    with pytest.raises(sp.DefinitionError, match="disagrees with ONNX Runtime"):
        sp.import_model(perceptron(), layout="as-given").build(time_budget="1h")


def test_importing_and_building_name_their_phases_and_layers():
    seen = []

    class Noting(dict):
        def __setitem__(self, key, words):
            super().__setitem__(key, words)
            seen.append(": ".join(self.values()))

    with progress.showing(1):
        progress._display.get().phases = Noting()
        sp.import_model(perceptron()).build(on_miss="default")
    assert "importing: converting operators" in seen
    assert "building: checking kernels, 2 of 2 (matmul_2)" in seen
    assert seen[-1].startswith("building: checking and timing the whole")
