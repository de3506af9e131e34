import json
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from helpers import TESTS, result

import searchpolicy as sp
from cost_models.coordinates import stage_points
from cost_models.correction import LIMIT, shipped
from cost_models.metrics import rank_correlation, top_share
from searchpolicy.cost import xgb_model
from searchpolicy.cost.models import features_of

FIXTURES = TESTS / "fixtures"


@pytest.fixture(scope="module")
def data():
    """Made-up times, which the analytic model misjudges: packs take ten times as long."""
    task = sp.SearchTask(func="matmul", args=(128, 128, 128), target="llvm")
    states = sp.SketchPolicy(
        task, params={"sample_init_min_population": 100}, seed=1
    ).sample_initial_population()
    scores = sp.AnalyticModel().predict(task, states)
    seconds = 1e-4 * np.array([10 if "pack" in str(s) else 1 for s in states]) / scores
    return task, states, seconds


def trained(data, count=100, **options):
    task, states, seconds = data
    model = sp.XGBModel(**options)
    model.update(
        [sp.MeasureInput(task, s) for s in states[:count]], list(map(result, seconds[:count]))
    )
    return model


def test_xgb_learns_what_the_analytic_model_misses(data):
    task, states, seconds = data
    learned, untrained = (1 / m.predict(task, states[100:]) for m in (trained(data), sp.XGBModel()))
    assert (
        rank_correlation(learned, seconds[100:]) > rank_correlation(untrained, seconds[100:]) + 0.05
    )
    assert top_share(learned, seconds[100:], 5) > 0.8


def test_warm_up_is_honoured(data):
    task, states, _ = data
    waiting = trained(data, num_warmup_sample=100)
    ratios = waiting.predict(task, states[:9]) / sp.XGBModel().predict(task, states[:9])
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-5)


def test_save_load_and_update_from_file(data, tmp_path, tuning_log):
    task, states, seconds = data
    saved = trained(data, model_file=tmp_path / "model")
    loaded, refitted = sp.XGBModel(), sp.XGBModel()
    loaded.load(tmp_path / "model")
    sp.save_records(
        tuning_log, [sp.MeasureInput(task, s) for s in states], list(map(result, seconds))
    )
    refitted.update_from_file(tuning_log, n_lines=100)
    expected = saved.predict(task, states[100:130])
    np.testing.assert_allclose(refitted.predict(task, states[100:130]), expected, rtol=1e-3)
    trees, untrained = (m.predict(task, states[100:130]) for m in (loaded, sp.XGBModel()))
    truth = 1 / seconds[100:130]
    assert rank_correlation(trees, truth) > rank_correlation(untrained, truth) + 0.05
    loaded.update([sp.MeasureInput(task, states[0])], [result(seconds[0])])
    assert rank_correlation(loaded.predict(task, states[100:130]), trees) > 0.99


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_opens_and_corrects_the_estimate_that_it_was_trained_on(
    data, version, tmp_path, monkeypatch
):
    task, states, model = data[0], data[1][:20], sp.XGBModel()
    model.load(FIXTURES / f"model-v{version}.json")
    model.save(tmp_path / "again")
    model.load(tmp_path / "again")
    scores = model.predict(task, states)
    ratios = scores / (sp.AnalyticModel() if version == 1 else sp.XGBModel()).predict(task, states)
    assert np.isfinite(ratios).all() and ratios.max() > 1.01 * ratios.min()
    monkeypatch.setattr(xgb_model, "shipped", lambda: lambda features, *_: np.zeros(len(features)))
    assert np.allclose(model.predict(task, states), scores, atol=0) == (version == 1)


def test_it_hopes_most_of_what_is_unlike_its_trials(data):
    task, states, _ = data

    def hope(model, state):
        expected, hoped = model.scores(task, features_of(task, state))
        return float((hoped / expected)[0])

    model = trained(data, 8)
    tried, others = ([hope(model, s) for s in part] for part in (states[:8], states[8:40]))
    assert 1 < min(tried) < 1.05 < 1.12 < max(others) < 1.5
    assert hope(sp.XGBModel(), states[0]) == 1


def test_one_task_teaches_another(data):
    other = sp.SearchTask(func="matmul", args=(96, 160, 128), target="llvm")
    states = sp.SketchPolicy(other, seed=1).sample_initial_population()[:40]
    gains = np.log(trained(data).predict(other, states) / sp.XGBModel().predict(other, states))
    packs = np.array(["pack" in str(state) for state in states])
    assert gains[~packs].mean() > gains[packs].mean() + 0.3


def test_the_shipped_correction_is_bounded_and_fades(data):
    task, correct = data[0], shipped()
    machine = replace(task.machine, vector_registers=correct.vector_registers)
    features = features_of(task, sp.SketchPolicy(task, seed=1).first_picks(1)[0])
    points = stage_points(features, machine)
    (usual,) = correct(features, points, machine)
    assert 0 < abs(usual) < LIMIT
    assert abs(correct(features, points + 5, machine)[0]) < 1e-6
    wider = replace(machine, vector_registers=2 * machine.vector_registers)
    assert correct(features, points, wider)[0] == pytest.approx(usual / 2)
    wild = msgspec.structs.replace(correct, heights=[100.0] * len(correct.heights))
    assert wild(features, points, machine)[0] == pytest.approx(LIMIT)


def test_an_untrained_model_saves(data, tmp_path):
    task, states, _ = data
    model = sp.XGBModel()
    model.save(tmp_path / "model")
    model.load(tmp_path / "model")
    np.testing.assert_allclose(
        model.predict(task, states[:3]), sp.XGBModel().predict(task, states[:3]), rtol=1e-5
    )


def test_files_that_are_no_model(tmp_path):
    document = json.loads((FIXTURES / "model-v1.json").read_text())
    attributes = document["learner"]["attributes"]
    attributes["searchpolicy"] = attributes["searchpolicy"].replace('"format": 1', '"format": 99')
    for content, message in [
        (None, "No such file"),
        (b"\x80\x04K\x01.", "not a searchpolicy model"),
        (json.dumps(document).encode(), "newer"),
    ]:
        if content:
            (tmp_path / "model").write_bytes(content)
        with pytest.raises(sp.ModelError, match=message):
            sp.XGBModel().load(tmp_path / "model")


def test_scores_by_stage_and_of_invalid_states(data):
    task = data[0]
    unfilled = sp.SketchPolicy(task).generate_sketches()[0]
    assert sp.XGBModel().predict(task, [unfilled]).tolist() == [-np.inf]
    state = task.compute_dag.get_init_state()
    state.cache_write(2, "local")
    total, count, *shares = sp.XGBModel().predict_stages(task, [state])
    assert count == len(shares) == 2 and sum(shares) == pytest.approx(total)


def test_random_and_base_models(data):
    scores = sp.RandomModel().predict(data[0], data[1])
    assert len(set(scores)) == len(data[1]) and 0 <= scores.min() <= scores.max() < 1
    with pytest.raises(NotImplementedError):
        sp.cost_model.cost_model.PythonBasedModel().predict(data[0], data[1])
