"""How a plan lowers its potentials."""

import numpy as np
import pytest

from fgdsl.regions import gaussian
from fgdsl.rules.normal import variance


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
