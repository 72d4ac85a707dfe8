"""A user's node is treated like a built-in one."""

import numpy as np
import pytest
from scipy import stats

import fgdsl

DATA = {"x": [1, 2, 3, 4], "y": [1.1, 1.9, None, 9], "s": 0.5}


@fgdsl.node(checks={"scale": "positive"})
class Lorentz(fgdsl.Law):
    loc: float
    scale: float

    def log_density(self, value):
        return stats.cauchy.logpdf(value, self.loc, self.scale)


@fgdsl.node()
class UnitNormal(fgdsl.Law):
    loc: float

    def log_density(self, value):
        raise AssertionError("its own rule should be used")

    def tilt(self, value):
        mean, var = self.loc
        return stats.norm.logpdf(value, mean, np.sqrt(var + 1)), (mean + var * value) / (var + 1), var / (var + 1)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("b ~ Normal(0, 1); y[i] ~ {}b * x[i], s)", {}),
        ("b ~ Normal(0, 1); y[i] ~ {}b * x[i], s)", {"learn": "s"}),
        ("b ~ {}0, s); y[i] ~ Normal(b * x[i], 1)", {}),
        ("b ~ Bernoulli(0.5); y[i] ~ {}b * x[i], s)", {"learn": "s"}),
    ],
)
def test_it_agrees_with_the_built_in_node(text, options):
    own, built_in = (
        fgdsl.parse(text.format(law)).infer(DATA, query="b", **options) for law in ("Lorentz(", "StudentT(1, ")
    )
    assert own["b"].mean == pytest.approx(built_in["b"].mean, abs=1e-4)
    assert own.log_evidence == pytest.approx(built_in.log_evidence, abs=1e-4)


def test_its_own_rule_replaces_quadrature():
    data = {"x": [1, 2], "y": [1, 3]}
    belief = fgdsl.parse("b ~ Normal(0, 1); y[i] ~ UnitNormal(b * x[i])").infer(data)["b"]
    assert (belief.mean, belief.var) == pytest.approx((7 / 6, 1 / 6))


def test_mistakes_are_named():
    model = fgdsl.parse("b ~ Normal(0, 1); y[i] ~ Lorentz(b * x[i], scale=s)")
    with pytest.raises(fgdsl.DataError, match="s is -1"):
        model.infer(DATA | {"s": -1})
    with pytest.raises(fgdsl.InferenceError, match="Lorentz defines no moments"):
        model.infer(DATA)
    with pytest.raises(fgdsl.OptionError, match="define log_density"):
        fgdsl.node()(type("Empty", (fgdsl.Law,), {}))
