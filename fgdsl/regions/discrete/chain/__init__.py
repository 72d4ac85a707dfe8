"""The back end for nodes of one size that pair tables join into paths.

`paths` puts the nodes and tables in order, and `solver` sends the `kernels` along them.
"""
