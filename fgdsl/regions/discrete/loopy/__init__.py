"""The approximate back ends.

`solver` runs belief propagation: a `graph` takes its `weights`, and the `iteration` sweeps messages that are `odds` or
`logs`. A maximum ends with `decoding`. `stars` is max-product for selections; both use `counting` for sums of bits.
"""
