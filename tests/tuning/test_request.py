"""Every way into the tuner makes the same request."""

import ctypes
import json
from collections import Counter

import numpy as np
import pytest
import small_models
from helpers import needs_emulator

import searchpolicy as sp
from searchpolicy.graph.tactics.search import LayerSearch
from searchpolicy.trials.callbacks import RecordToFile
from searchpolicy.tuning.budget import default_seconds
from searchpolicy.tuning.operators import Operator
from searchpolicy.tuning.request import Request
from searchpolicy.tuning.result import tune
from searchpolicy.tuning.run import TuningRun
from searchpolicy.tuning.search_task import local_device

SMALL = (8, 8, 8)


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=needs_emulator)])
def test_the_api_and_the_command_have_one_default_budget(target, cli, monkeypatch):
    asked = []

    def interrupted(run):
        asked.append(run.options)
        raise KeyboardInterrupt

    monkeypatch.setattr(TuningRun, "run", interrupted)
    runner = sp.EmulatingRunner() if target == "cuda" else "local"
    with pytest.raises(KeyboardInterrupt):
        sp.tune(sp.workloads.matmul(*SMALL), target, runner=runner)
    assert cli("tune", "matmul", "--shape", "8,8,8", "--target", target)[0] == 130
    api, command = asked
    assert api.time_budget - 1 < command.time_budget < api.time_budget == default_seconds(target)
    assert api.num_measure_trials == command.num_measure_trials == (12 if target == "cuda" else 0)


def test_a_result_keeps_the_trials_of_a_run_that_was_cut_short(tuning_log):
    class LosesDevice(RecordToFile):
        def callback(self, policy, inputs, results):
            super().callback(policy, inputs, results)
            raise sp.DeviceError("It was unplugged.")

    operator = Operator(sp.workloads.matmul(*SMALL))
    recorder = LosesDevice(tuning_log)
    result = tune(Request(operator, trials=50, log=tuning_log, recorder=recorder, verbose=0))
    assert 0 < result.trials == len([*sp.load_records(tuning_log)]) < 50
    with pytest.raises(sp.DeviceError, match="unplugged"):
        result.require()

    again = tune(Request(operator, trials=0, log=tuning_log, verbose=0))
    assert (again.trials, again.facts()["resumed_trials"]) == (0, result.trials)
    a = np.ones((8, 8), "float32")
    np.testing.assert_array_equal(again.require().run(a, a)[0], a @ a)


def test_each_layer_of_a_program_gets_its_trials(tuning_log):
    program = sp.Program()
    x, w = program.input("x", (24, 24)), program.input("w", (24, 24))
    product = program.layer("product", sp.workloads.matmul(24, 24, 24), x, w)
    program.layer("softmax", sp.workloads.softmax(24, 24), product)
    program.build(trials=9, log=tuning_log, seed=1, verbose=0)
    counts = Counter(measured.task.workload_key for measured, _ in sp.load_records(tuning_log))
    assert [*counts.values()] == [9, 9]
    assert all("naive:full" in sp.load_best_record(tuning_log, key)[1].check for key in counts)


def test_a_build_with_no_log_keeps_its_best_in_the_cache_when_it_is_interrupted(monkeypatch):
    program, cache = sp.Program(sp.workloads.matmul(24, 24, 24)), sp.TimingCache()

    def interrupted(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TuningRun, "finish", interrupted)
        program.build(trials=2, cache=cache, seed=1, verbose=0)
    ((found,),) = (entry["tactics"] for entry in cache.list())
    assert found["backend"] == "search" and found["measured"]
    program.build(time_budget=0.01, cache=cache, verbose=0)
    assert found["hash"] in [tactic["hash"] for tactic in cache.list()[0]["tactics"]]


def test_a_program_with_time_for_few_of_its_layers_searches_the_heaviest(monkeypatch):
    searched = []

    def interrupted(search, compiler, layers, closing):
        searched.extend(layer.name for layer in layers)
        raise KeyboardInterrupt

    monkeypatch.setattr(LayerSearch, "run", interrupted)
    monkeypatch.setattr(Request, "seconds_left", lambda request: 5.0)
    program = sp.Program()
    for rows in range(1, 21):
        x = program.input(f"x{rows}", (rows, 8))
        program.layer(f"sum{rows}", sp.workloads.row_reduce(rows, 8), x)
    with pytest.raises(KeyboardInterrupt):
        program.build(verbose=0)
    assert searched == ["sum19", "sum20"]


def test_a_tuned_model_comes_out_as_plain_c(cli, tmp_path):
    model = small_models.perceptron(8)
    small_models.saved(model, tmp_path / "net.onnx")
    flags = ("--trials", 2, "-o", "libnet.so", "--standalone", "--json")
    status, out, err = cli("tune", "net.onnx", *flags)
    assert status == 0 and json.loads(out)["header"] == "net.h", err
    x, y = np.random.default_rng(0).random((2, 8, 8), "float32")
    assert ctypes.CDLL(str(tmp_path / "libnet.so")).net(x.ctypes, y.ctypes) == 0
    np.testing.assert_allclose(y, small_models.expected(model, x=x)[0], atol=1e-5)


def test_test_data_as_lists_is_cut_to_each_length():
    data = np.arange(24, dtype="float32").reshape(8, 3)
    operator = Operator(
        lambda T: sp.workloads.rms_norm(T, 3), sizes={"T": (1, 8)}, inputs=[list(data), None]
    )
    task = operator.family(local_device("llvm", 1)).task_at({"T": 4}, {})
    np.testing.assert_array_equal(task.problem.inputs[0], data[:4])
