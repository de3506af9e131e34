"""The GPU cost models, on 40 published schedules that were timed on a real A100."""

import numpy as np
import pytest
from public_logs import NAMED

import searchpolicy as sp
from cost_models.metrics import rank_correlation

WORKLOADS = ("conv2d_layer", "depthwise_conv2d_layer", "reduction_layer", "matmul_layer")
FOLDS = 3


@pytest.fixture
def workloads(corpus, monkeypatch):
    """For each workload: its task, and the inputs and results of its successful trials."""
    records = [*sp.load_records(corpus / "public-logs" / "bennu-kernels-cuda.json")]
    found = []
    for name in WORKLOADS:
        monkeypatch.setitem(sp.workload_registry.WORKLOAD_FUNC_REGISTRY, name, NAMED[name])
        good = [
            (measured, result)
            for measured, result in records
            if measured.task.workload_key.startswith(f'["{name}"') and result.is_good
        ]
        inputs, results = zip(*good, strict=True)
        found.append((sp.measure.recover_measure_input(inputs[0]).task, inputs, results))
    assert sum(len(inputs) for _, inputs, _ in found) == 40
    return found


class OneScale(sp.XGBModel):
    """Its scores compare across folds."""

    def seconds_at_one(self, task):
        return 1.0


def held_out_correlation(workloads, train):
    """The mean rank correlation with speed. No record is scored by a model that was given it."""
    scores = [np.full(len(inputs), np.nan) for _, inputs, _ in workloads]
    for fold in range(FOLDS):
        model = train(
            [
                [pair for n, pair in enumerate(zip(*records, strict=True)) if n % FOLDS != fold]
                for _, *records in workloads
            ]
        )
        for row, (task, inputs, _) in zip(scores, workloads, strict=True):
            row[fold::FOLDS] = model.predict(task, [each.state for each in inputs[fold::FOLDS]])
    assert all(np.isfinite(row).all() for row in scores)
    speeds = [[1 / result.mean_cost for result in results] for *_, results in workloads]
    return np.mean([*map(rank_correlation, scores, speeds)])


def test_held_out_records_are_ranked_well(workloads, tmp_path):
    rng = np.random.default_rng(0)

    def in_memory(groups):
        model = OneScale()
        for records in groups:
            model.update(*zip(*records, strict=True))
        return model

    def reloaded(groups):
        model = sp.XGBModel()
        in_memory(groups).save(tmp_path / "model")
        model.load(tmp_path / "model")  # It has the trees alone.
        return model

    def shuffled(records):
        inputs, results = zip(*records, strict=True)
        return zip(inputs, [results[n] for n in rng.permutation(len(results))], strict=True)

    analytic = held_out_correlation(workloads, lambda _: sp.AnalyticModel())
    learned, saved = (held_out_correlation(workloads, train) for train in (in_memory, reloaded))
    misled = held_out_correlation(workloads, lambda groups: in_memory(map(shuffled, groups)))
    assert analytic > 0.7
    # So few records add nothing to the analytic model. They must not spoil it, and a model
    # that ignored them would do as well on shuffled times.
    assert min(learned, saved) > analytic - 0.05
    assert learned > misled + 0.05, (learned, misled)
