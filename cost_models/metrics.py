"""How well estimates rank candidates."""

from __future__ import annotations

import numpy as np


def rank_correlation(estimated: np.ndarray, measured: np.ndarray) -> float:
    """Spearman's coefficient: 1 for the right order, about 0 for a random one."""
    from scipy import stats

    return float(stats.spearmanr(estimated, measured).statistic)


def top_share(estimated: np.ndarray, measured: np.ndarray, count: int) -> float:
    """The speed of the best of the `count` favourites, as a share of the best speed of all."""
    favourites = np.argsort(estimated, kind="stable")[:count]
    return float(measured.min() / measured[favourites].min())
