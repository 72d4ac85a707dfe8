"""The dense back end: one joint Gaussian over all unknowns. It suits regressions, kernels and anything small.

`solver` multiplies the `joint` of the definitions (`prior`) by sites on blocks of `rows`, with `kernels` for long
plates. `running` takes in sites a block at a time, and `score` gives gradients where a covariance is singular.
"""
