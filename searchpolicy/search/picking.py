"""The order in which a population's candidates are offered for measuring."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..spaces.space import Space
from .evolution import Group

_SHORTLIST = 256
# A near twin of a candidate that is already picked would teach little.
_TWIN_DISCOUNT = 0.06


@dataclass(frozen=True)
class Candidate:
    space: Space
    row: np.ndarray
    signature: int


def _candidate(space: Space, group: Group, index: int) -> Candidate:
    return Candidate(space, group.rows[index], int(group.signatures[index]))


def best_first(groups: Mapping[Space, Group]) -> Iterator[Candidate]:
    places = [(space, n) for space, group in groups.items() for n in range(len(group.scores))]
    scores = np.concatenate([np.zeros(0), *(group.scores for group in groups.values())])
    for space, index in map(places.__getitem__, np.argsort(-scores, kind="stable")):
        yield _candidate(space, groups[space], index)


def at_random(groups: Mapping[Space, Group], rng: np.random.Generator) -> Iterator[Candidate]:
    places = [(space, n) for space, group in groups.items() for n in range(len(group.scores))]
    for space, index in map(places.__getitem__, rng.permutation(len(places))):
        yield _candidate(space, groups[space], index)


def varied(groups: Mapping[Space, Group], tried: Collection[int]) -> Iterator[Candidate]:
    """The best candidates whose signatures are new, spread out; then all others."""
    shortlists: dict[Space, tuple[np.ndarray, np.ndarray]] = {}
    known = np.fromiter(tried, np.uint64, len(tried))
    for space, group in groups.items():
        distinct = np.sort(np.unique(group.signatures, return_index=True)[1])
        indices = distinct[~np.isin(group.signatures[distinct], known)][:_SHORTLIST]
        if len(indices):
            shortlists[space] = (indices, group.scores[indices].copy())
    while shortlists:
        space = max(shortlists, key=lambda space: shortlists[space][1].max())
        (indices, scores), group = shortlists[space], groups[space]
        best = scores.argmax()
        candidate = _candidate(space, group, indices[best])
        if candidate.signature not in tried:
            yield candidate
        differences = (group.rows[indices] != candidate.row).sum(axis=1)
        scores -= np.abs(scores) * _TWIN_DISCOUNT / np.maximum(differences, 1)
        shortlists[space] = (np.delete(indices, best), np.delete(scores, best))
        if len(indices) == 1:
            del shortlists[space]
    yield from best_first(groups)
