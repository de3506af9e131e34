"""The cost models that learn nothing, and the base of those that do."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cost_models.features import Features
from searchpolicy.ir.definition.flops import count_points
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.records.record import MeasureInput, MeasureResult
from searchpolicy.support.errors import ScheduleError, require_count
from searchpolicy.tasks.task import Task

AnyState = State | StateObject


def features_of(task: Task, state: AnyState) -> Features:
    """The features of one schedule. Raises ScheduleError if it describes no program."""
    replayed = task.compute_dag.replay(state)
    return task.generator_of(replayed).state_features(replayed)


def named_features(task: Task, state: AnyState) -> dict[str, np.ndarray]:
    """What our own models see: by name, a number for each stage, or on a GPU for each kernel."""
    return {name: values[::-1, 0] for name, values in features_of(task, state).named.items()}


class Scores(NamedTuple):
    """For each candidate: the score that is expected, and what it may be with some luck."""

    expected: np.ndarray
    hoped: np.ndarray


class CostModel:
    """The base of cost models. A higher score means a faster program, and -inf an invalid one."""

    def update(self, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        raise NotImplementedError

    def predict(self, task: Task, states: Sequence[AnyState]) -> Iterable[float]:
        raise NotImplementedError

    def predict_stages(self, task: Task, states: Sequence[AnyState]) -> Iterable[float]:
        raise NotImplementedError


class PythonBasedModel(CostModel):
    """The base of users' models: define `predict(task, states)`, and `update` if it learns."""


class FeatureModel(PythonBasedModel):
    """Scores features, so the search need not make a State of each candidate."""

    def score_features(self, task: Task, features: Features) -> np.ndarray:
        """One score for each candidate."""
        raise NotImplementedError

    def scores(self, task: Task, features: Features) -> Scores:
        """What the search goes by. Only a model that knows its own doubt hopes for more."""
        return Scores(*[self.score_features(task, features)] * 2)

    def seconds_at_one(self, task: Task) -> float:
        """The time that a score of 1 stands for, or 0 if scores are not speeds."""
        return 0.0

    def update(self, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        pass

    def _scored(self, task: Task, state: AnyState) -> tuple[float, np.ndarray]:
        try:
            features = features_of(task, state)
        except ScheduleError:
            return -np.inf, np.zeros(0)
        if not features.can_run[0]:
            return -np.inf, np.zeros(0)
        score, cycles = self.score_features(task, features)[0], features.cycles.sum((0, 2))
        return float(score), score * cycles[::-1] / cycles.sum()

    def predict(self, task: Task, states: Sequence[AnyState]) -> np.ndarray:
        return np.array([self._scored(task, state)[0] for state in states])

    def predict_stages(self, task: Task, states: Sequence[AnyState]) -> np.ndarray:
        """The totals; then for each state, its number of stages and their shares of its score."""
        scored = [self._scored(task, state) for state in states]
        shares = [number for _, parts in scored for number in (len(parts), *parts)]
        return np.array([*(total for total, _ in scored), *shares])


class RandomModel(FeatureModel):
    """Scores uniformly in [0, 1). Without a seed of its own, it takes the policy's."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed = None if seed is None else require_count("seed", seed, 0)
        self._random = np.random.default_rng(seed)

    def seed_from_policy(self, seed: int) -> None:
        if self.seed is None:
            self._random = np.random.default_rng(seed)

    def score_features(self, task: Task, features: Features) -> np.ndarray:
        return self._random.random(len(features))

    def predict(self, task: Task, states: Sequence[AnyState]) -> np.ndarray:
        return self._random.random(len(states))


def least_seconds(task: Task) -> float:
    """A time that no kernel beats, so that scores relative to it are about 0 to 1."""
    points = sum(map(count_points, task.compute_dag.definition.ops))
    return 1e-8 + points / max(generator.points_a_second for generator in task.generators)


class AnalyticModel(FeatureModel):
    """Scores by an estimate from the machine's vectors, registers, caches and cores."""

    def score_features(self, task: Task, features: Features) -> np.ndarray:
        return least_seconds(task) / features.seconds

    def seconds_at_one(self, task: Task) -> float:
        return least_seconds(task)


def reads_features(model: object) -> bool:
    """Whether the model scores features. A user's does not, even if it subclasses one of ours."""
    ours = (FeatureModel.predict, RandomModel.predict)
    return isinstance(model, FeatureModel) and getattr(model.predict, "__func__", None) in ours
