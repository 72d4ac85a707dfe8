"""Any function of one Gaussian real, by quadrature that adapts to the tilted density.

A row goes through rules of rising cost until one passes its own error check: ever more Gauss-Hermite points on
the cavity, points round a lone bend, a uniform grid that follows the tilted density, and adaptive panels. Functions are
called with u of shape (Q, m) and their parameters cut to the same m rows. `cuts`, (C, n) or (C, 1) in any order, mark
known kinks, jumps and peaks.
"""

from fgdsl.rules.quadrature.stages import moments, tilt

__all__ = ["moments", "tilt"]
