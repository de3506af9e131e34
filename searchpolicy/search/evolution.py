"""Evolution over the integer matrices of several spaces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..features.extract import batch_features
from ..spaces.space import Space

REJECTED = -1e10  # A score this low removes a candidate.
# Each space costs a fixed time in each generation, so only the best few breed.
_BREEDING_SPACES = 5
_SPACE_SHARPNESS, _PARENT_SHARPNESS = 4, 12
_LARGEST_BATCH = 1024

# From a space, its settled rows and their features, to their scores.
Scorer = Callable[[Space, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Group:
    """Distinct candidates of one space, best first. Equal signatures suggest equal programs."""

    rows: np.ndarray
    scores: np.ndarray
    signatures: np.ndarray


def signatures_of(features: np.ndarray) -> np.ndarray:
    flat = features.reshape(-1, features.shape[2]).astype(np.float32)
    return _hashes(flat.view(np.uint32).T)


def _hashes(rows: np.ndarray) -> np.ndarray:
    mixers = np.random.default_rng(0).integers(2**62, size=rows.shape[1], dtype=np.uint64) * 2 + 1
    hashes: np.ndarray = rows.astype(np.uint64) @ mixers
    return hashes


class Population:
    """Every candidate that has been scored in one round."""

    def __init__(self, scorer: Scorer, rng: np.random.Generator) -> None:
        self._scorer, self._rng = scorer, rng
        self.groups: dict[Space, Group] = {}
        self.scored = self.rejected = 0

    def add(self, space: Space, rows: np.ndarray) -> None:
        for start in range(0, len(rows), _LARGEST_BATCH):
            part = rows[start : start + _LARGEST_BATCH]
            features = batch_features(space.settle(part, self._rng), space.machine)
            scores = self._scorer(space, part, features)
            self.scored += len(part)
            self.rejected += int((~(scores > REJECTED)).sum())
            self._merge(space, Group(part, scores, signatures_of(features)))

    def _merge(self, space: Space, new: Group) -> None:
        parts = [self.groups[space], new] if space in self.groups else [new]
        rows, scores, signatures = (
            np.concatenate(p) for p in zip(*map(_fields, parts), strict=True)
        )
        kept = np.unique(_hashes(rows), return_index=True)[1]
        kept = kept[scores[kept] > REJECTED]
        kept = kept[np.argsort(-scores[kept], kind="stable")]
        if len(kept):
            self.groups[space] = Group(rows[kept], scores[kept], signatures[kept])

    def sample(self, spaces: Sequence[Space], size: int) -> None:
        for space in spaces:
            self.add(space, space.sample(-(-size // len(spaces)), self._rng))

    def breed(self, size: int) -> None:
        """One generation. Parents come from all earlier ones, the better the likelier."""
        ranked = sorted(self.groups.items(), key=lambda item: -item[1].scores[0])[:_BREEDING_SPACES]
        shares = _chances((group.scores[0] for _, group in ranked), _SPACE_SHARPNESS)
        for (space, group), share in zip(ranked, shares, strict=True):
            if count := round(size * share):
                chances = _chances(group.scores, _PARENT_SHARPNESS)
                parents = group.rows[self._rng.choice(len(chances), count, p=chances)]
                children = space.mutate(parents, self._rng)
                # Some moves only pay in pairs, such as a wider and shorter tile.
                children[: count // 2] = space.mutate(children[: count // 2], self._rng)
                self.add(space, children)


def _fields(group: Group) -> tuple[np.ndarray, ...]:
    return group.rows, group.scores, group.signatures


def _chances(scores: Iterable[float], sharpness: int) -> np.ndarray:
    """Scores are best first. Where none is positive, only their order counts."""
    values = np.minimum(np.fromiter(scores, np.float64), 1e300)
    if not len(values):
        return values
    if values[0] > 0:
        weights = (np.maximum(values, 0) / values[0]) ** sharpness
    else:
        weights = 1 / (1 + np.arange(len(values)))
    chances: np.ndarray = weights / weights.sum()
    return chances
