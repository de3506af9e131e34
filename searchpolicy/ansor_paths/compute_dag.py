"""Ansor's `compute_dag` module."""

from searchpolicy.tasks.compute_dag import ComputeDAG, LayoutRewriteOption

__all__ = ["ComputeDAG", "LayoutRewriteOption"]
