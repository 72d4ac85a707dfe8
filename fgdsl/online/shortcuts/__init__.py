"""Updates of a stream that skip the whole run.

`plans` are kept for each kind of `batches`. A plan is the `residual` of the generated function, which fills in a region
that was laid out once (`small_gaussian`, `small_discrete`).
"""
