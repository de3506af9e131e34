"""Whole tuning runs, and the kernels that come of them."""
