"""Tuning logs: their records, their files and the choice of the best. Needs no TVM to read."""
