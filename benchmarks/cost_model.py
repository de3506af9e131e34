"""Judge the cost models on recorded timings. With --train, first fit the shipped correction anew.

Operators with many recorded schedules are never trained on. Searches are replayed on those.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import recordings
from random_operators import FAMILIES

import searchpolicy as sp
from cost_models import correction, process
from cost_models.analytic import CPU_FEATURES
from cost_models.coordinates import axes_of, over_stages, stage_points
from cost_models.features import Features
from searchpolicy.codegen.features.batch import Batch
from searchpolicy.ir.schedule.replay import replay
from searchpolicy.ir.schedule.steps import step_from_json
from searchpolicy.search import picking
from searchpolicy.search.evolution import group_of

MANY, NEAR = 100, 1.03
CENTRES, RIDGE = 96, 40.0
TRUST = 0.5  # A search seeks out the fit's errors, and lowering changes after timings are taken.
# The timings are of one thread, so these are left to the analytic model.
OF_THREADS = {"tasks", "threads", "launches", "divisions", "task_bytes", "handed_bytes"}
OF_THREADS |= {"shared_packs", "shared_pack_bytes"}
_ROUND, _OFFERED = 8, 0.8  # Each seed's search can find this share of the schedules.
_OUTLIER = 0.7  # In standard deviations.


class Timed:
    """A recording, with today's features. Schedules with as many stages form one batch."""

    def __init__(self, recording: recordings.Recording) -> None:
        self.task, self.group = recording.task(), FAMILIES[recording.family].group
        self.name, self.width = f"{recording.family} {recording.shape}", recording.vector_bytes
        batches = defaultdict(dict)
        for n, steps in enumerate(recording.steps):
            state = replay(self.task.compute_dag.init_state, [*map(step_from_json, steps)])
            values = self.task.generator_of(state).feature_values(Batch.of_state(state))
            batches[len(values)][n] = values
        self.batches = [Features(CPU_FEATURES, np.dstack([*b.values()])) for b in batches.values()]
        self.points = [stage_points(batch, self.task.machine) for batch in self.batches]
        self.samples = np.array(recording.microseconds)[[n for b in batches.values() for n in b]]
        self.samples /= 1e6
        self.seconds = recordings.typical(self.samples)
        self.estimates = self.each(lambda batch, _: batch.seconds)

    def each(self, function: Callable[[Features, np.ndarray], np.ndarray]) -> np.ndarray:
        return np.concatenate([*map(function, self.batches, self.points)])

    def corrected(self, model: correction.Correction) -> np.ndarray:
        return self.estimates * np.exp(self.each(lambda *b: model(*b, self.task.machine)))


def _centres(operators: list[Timed], columns: list[int]) -> np.ndarray:
    heavy = [
        points[(cycles := batch.cycles.sum(axis=0)) > cycles.sum(axis=0) / 5]
        for timed in operators
        for batch, points in zip(timed.batches, timed.points, strict=True)
    ]
    return np.random.default_rng(0).choice(np.concatenate(heavy)[:, columns], CENTRES, False)


def _equations(timed: Timed, model: correction.Correction) -> np.ndarray:
    """Rows of bumps, estimate and error, with what is peculiar to this operator taken out."""
    points = timed.each(over_stages)
    peculiar = process.covariance(points, points) + 1
    peculiar += np.diag(process.noise_variance(timed.seconds / timed.seconds.min()))
    bumps = timed.each(lambda batch, points: over_stages(batch, model.bumps(points)))
    # The estimate overstates all differences. That changes no order, so no bump should learn it.
    rows = np.c_[bumps, np.log(timed.estimates / timed.estimates.min()), np.log(timed.seconds)]
    rows[:, -1] -= np.log(timed.estimates) + np.mean(np.log(timed.seconds / timed.estimates))
    return np.linalg.solve(np.linalg.cholesky(peculiar), rows)


def trained(operators: list[Timed]) -> correction.Correction:
    """Kernel ridge regression on the logarithm of the estimate's error, with Huber's loss."""
    axes = axes_of(CPU_FEATURES)
    columns = [n for n, name in enumerate(axes) if name not in OF_THREADS]
    centres = _centres(operators, columns).astype(float).round(1)
    registers, names = operators[0].task.machine.vector_registers, [axes[n] for n in columns]
    facts = (correction.FORMAT_VERSION, registers, names, centres.tolist())
    blank, points = correction.Correction(*facts, []), np.zeros((CENTRES, len(axes)))
    points[:, columns] = centres
    penalty = RIDGE * (np.pad(blank.bumps(points), (0, 1)) + 0.01 * np.eye(CENTRES + 1))
    equations = np.concatenate([_equations(timed, blank) for timed in operators])
    rows, errors, weights = equations[:, :-1], equations[:, -1], 1.0
    for _ in range(3):
        heights = np.linalg.solve(rows.T * weights @ rows + penalty, rows.T * weights @ errors)
        weights = 1 / np.maximum(np.abs(errors - rows @ heights) / _OUTLIER, 1)
    return correction.Correction(*facts, (TRUST * heights[:-1]).round(4).tolist())


def speeds(operators: list[Timed], estimates: list[np.ndarray]) -> str:
    """Those of the first pick and of the best of three, over the best, as geometric means."""
    shares = [
        timed.seconds.min() / np.minimum.accumulate(timed.seconds[np.argsort(estimate)])[[0, 2]]
        for timed, estimate in zip(operators, estimates, strict=True)
    ]
    return "{:.3f}, {:.3f}".format(*np.exp(np.log(shares).mean(axis=0)))


def judge(label: str, operators: list[Timed], folds: list[list[Timed]]) -> None:
    """Print a row for the operators of the folds. Each fold is held out of its model's training."""
    judged, corrected = [timed for fold in folds for timed in fold], []
    for fold in folds:
        model = trained([timed for timed in operators if timed not in fold])
        corrected += [timed.corrected(model) for timed in fold]
    plain = speeds(judged, [timed.estimates for timed in judged])
    print(f"| {label} | {len(judged)} | {plain} | {speeds(judged, corrected)} |", flush=True)


def trials_to_come_near(timed: Timed, model: sp.AnalyticModel | sp.XGBModel, seed: int) -> int:
    """Replay a search. The model learns from single timings, and the typical ones judge it."""
    rng, tried, trials = np.random.default_rng(seed), picking.Tried(), 0
    waiting = rng.random(len(timed.seconds)) < _OFFERED
    goal = NEAR * timed.seconds[waiting].min()
    numbers = np.split(np.arange(len(waiting)), np.cumsum([*map(len, timed.batches)])[:-1])
    while True:
        groups = {}
        for n, (batch, rows) in enumerate(zip(timed.batches, numbers, strict=True)):
            group = group_of(rows[:, None], model.scores(timed.task, batch), batch)
            order = np.argsort(-group.scores, kind="stable")
            groups[n] = group.select(order[waiting[rows[order]]])
        for pick in picking.promising(groups, tried, _ROUND):
            if not waiting[row := int(pick.row[0])]:
                continue
            tried.note(pick)
            waiting[row], trials = False, trials + 1
            if timed.seconds[row] <= goal:
                return trials
            if isinstance(model, sp.XGBModel):
                features = timed.batches[pick.space].select(numbers[pick.space] == row)
                model.add(timed.task, row, features, rng.choice(timed.samples[row]))
            if trials % _ROUND == 0:
                break


def replay_searches(operators: list[Timed], seeds: int) -> None:
    print("\n| Operator | First pick: analytic | XGBModel | Trials to 3%: analytic | XGBModel |")
    means = []
    for timed in operators:
        picks = [timed.estimates.argmin(), timed.corrected(correction.shipped()).argmin()]
        trials = [
            np.mean([trials_to_come_near(timed, model(), seed) for seed in range(seeds)])
            for model in (sp.AnalyticModel, sp.XGBModel)
        ]
        means.append([*timed.seconds.min() / timed.seconds[picks], *trials])
        print("| {} | {:.2f} | {:.2f} | {:.1f} | {:.1f} |".format(timed.name, *means[-1]))
    print("| Mean | {:.2f} | {:.2f} | {:.1f} | {:.1f} |".format(*np.mean(means, axis=0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, default=recordings.TIMINGS)
    parser.add_argument("--train", action="store_true", help=f"write {correction.SHIPPED.name}")
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    operators = [Timed(each) for each in recordings.read(args.file) if len(each.steps) > 2]
    small = [timed for timed in operators if len(timed.seconds) < MANY]
    if args.train:
        correction.SHIPPED.write_bytes(msgspec.json.encode(trained(small)) + b"\n")
    print("| Held out | Operators | Analytic: first pick, best of 3 | Corrected |")
    judge("Shapes", small, [small[n::5] for n in range(5)])
    groups = sorted({timed.group for timed in small})
    judge("Families", small, [[t for t in small if t.group == group] for group in groups])
    if narrow := [t for t in small if t.width < max(timed.width for timed in small)]:
        judge("The narrower vectors", small, [narrow])
    replay_searches([timed for timed in operators if timed not in small], args.seeds)


if __name__ == "__main__":
    main()
