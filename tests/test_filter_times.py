"""A filter's answer at a step reads nothing later, however the chain is spelled."""

import pytest
from numpy.testing import assert_allclose

import fgdsl

GAUSSIAN = "x[0] ~ Normal(0, 1); x[t] ~ Normal(x[t-1], 1); "
DISCRETE = "x[0] ~ Bernoulli(0.5); x[t] ~ Flip(x[t-1], 0.2); "


@pytest.mark.parametrize(
    ("chain", "statement"),
    [
        (GAUSSIAN, "y[{now}] ~ Normal(x[{now}] - 0.5 * x[{before}], 1)"),
        (GAUSSIAN, "y[{now}] ~ Poisson(exp(x[{now}] - 0.5 * x[{before}]))"),
        (GAUSSIAN, "factor exp(-(x[{before}] - y[{now}])^2)"),
        (DISCRETE, "y[{now}] ~ Normal(x[{now}] + x[{before}], 1)"),
    ],
)
def test_a_filter_ignores_the_future_in_either_spelling(chain, statement):
    backwards = fgdsl.parse(chain + statement.format(now="t", before="t-1"))
    forwards = fgdsl.parse(chain + statement.format(now="t+1", before="t"))
    expected = backwards.filter({"y": [0, 2, 1, 0]})["x"].mean
    assert_allclose(forwards.filter({"y": [0, 2, 1, 0]})["x"].mean, expected, atol=1e-6)
    assert_allclose(forwards.filter({"y": [0, 2, 1, 5]})["x"].mean[:3], expected[:3], atol=1e-6)


@pytest.mark.parametrize("factor", ["exp(-(x[t-1] - y[t])^2)", "exp(-(x[t] - y[t+1])^2)"])
def test_particles_do_not_see_a_later_factor(factor):
    post = fgdsl.parse(f"{GAUSSIAN}factor {factor}").filter({"y": [0, 1.5]}, messages={"x": fgdsl.Particles(20_000)})
    assert_allclose(post["x"].mean, [0, 1], atol=0.04)
