"""The sparse back end: exact, by a Cholesky factor of the precision and its selected inverse.

`solver` lowers the form to `rows`, less its `equalities`, finds an `order`, and reads the `covariance` from a
`cholesky` factor. The factorised back end works on the same rows.
"""
