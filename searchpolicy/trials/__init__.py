"""Trials: adapters that take states to the `measure` package and bring back records."""
