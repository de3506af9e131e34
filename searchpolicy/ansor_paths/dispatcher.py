"""Ansor's `dispatcher` module."""

from searchpolicy.models.dispatch import ApplyHistoryBest, ApplyHistoryBestOrSample, DispatchContext

__all__ = ["ApplyHistoryBest", "ApplyHistoryBestOrSample", "DispatchContext"]
