"""Whole plans with extreme potentials and constraints."""

import numpy as np
import pytest

from fgdsl.regions import gaussian
from fgdsl.rules.normal import NO_NOISE, covariance, variance


@pytest.mark.parametrize("backend", ["dense", "chain", "sparse", "factorised"])
@pytest.mark.parametrize("precision", [np.array([2.0, 1e-315, 0.0, 1e-140, -0.5]), np.array(2.0), np.array(-0.5)])
def test_potentials_of_any_precision_agree_with_their_integrals(precision, backend):
    x = gaussian.variable("x", (2, 5))
    asked, pull = gaussian.query(x), 3 * precision
    parts = gaussian.define(x, 0.0, variance(1.0)), gaussian.potential(x, precision, pull), asked
    solution = gaussian.plan(*parts, backend=backend).solve()
    logs = np.broadcast_to(pull**2 / (1 + precision) - np.log1p(precision), x.shape)
    assert solution.log_evidence == pytest.approx(logs.sum() / 2)
    np.testing.assert_allclose(solution.marginal(asked).mean - pull / (1 + precision), 0, atol=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_redundant_constraints_do_not_amplify_rounding(seed):
    """The first reading of each step would tell its one noise, but through a recursion that may be unstable."""
    rng, x = np.random.default_rng(seed), gaussian.variable("x", (30, 3))
    turn, drive, readings = np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.normal(size=3), rng.normal(size=(2, 3))
    path = [rng.normal(size=3)]
    for noise in rng.normal(size=29):
        path.append(turn @ path[-1] + noise * drive)
    start = gaussian.define(x[0], 0.0, variance(1.0))
    steps = gaussian.define(x[1:], np.matvec(turn, x[:-1]), covariance(np.outer(drive, drive)))
    seen, asked = gaussian.observe(path @ readings.T, np.matvec(readings, x), NO_NOISE, "y"), gaussian.query(x)
    solution = gaussian.plan(start, steps, seen, asked, backend="dense").solve()
    np.testing.assert_allclose(solution.marginal(asked).mean, path, atol=1e-9)
