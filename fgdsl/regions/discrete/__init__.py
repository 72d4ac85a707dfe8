"""The finite-discrete region."""

from fgdsl.regions.discrete.factors import clamp, parity, query, site, table, together, total, variable

__all__ = ["clamp", "parity", "query", "site", "table", "together", "total", "variable"]
