"""Runs on data that stays in partitions: Dask collections, or memory-mapped arrays.

Each partition runs the whole generated program on its own rows. The other rows reach it as one Gaussian factor on the
shared unknowns. The hub is the same program on no rows, so whatever P partitions have in common is counted once in
their sum less P − 1 hubs.
"""
