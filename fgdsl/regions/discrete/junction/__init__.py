"""The back end for any graph whose treewidth allows.

An `elimination` order gives the `cliques`, over which `solver` sends the `kernels`. Checks become `parity_tables`.
"""
