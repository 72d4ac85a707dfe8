"""A curve that multiplies a plate of unknowns: its tangent is refused where the mode lies far from the mean."""

import numpy as np
import pytest
from scipy import optimize

import fgdsl


def test_a_log_normal_discrimination_is_refused_and_its_respelling_runs():
    rng = np.random.default_rng(0)
    y = rng.logistic(size=(30, 4)) < np.outer(rng.normal(size=30), [1, 1.5, 1, 2])
    model = "z[p] ~ Normal(0, 1); a[q] ~ Normal(0, 0.25); y[p, q] ~ Logit(exp(a[q]) * z[p])"
    with pytest.raises(fgdsl.Error, match=r"y\[p, q\] ~ Logit.*constrain a\[q\] > 0"):
        fgdsl.parse(model).infer({"y": y})
    respelled = "z[p] ~ Normal(0, 1); a[q] ~ Normal(1, 0.25); constrain a[q] > 0; y[p, q] ~ Logit(a[q] * z[p])"
    assert fgdsl.parse(respelled).infer({"y": y}).converged


@pytest.mark.parametrize("reads", ["constrain y[t] == {}", "y[t] = {}; w[t] ~ Normal(e[t], 1)"])
def test_scaled_noise_is_refused_but_has_a_mode(reads):
    model = fgdsl.parse("h[t] ~ Normal(0, 2); e[t] ~ Normal(0, 1); " + reads.format("exp(h[t] / 2) * e[t]"))
    data = {name: np.random.default_rng(0).normal(size=30) for name in ("y", "w") if f"{name}[t]" in reads}
    with pytest.raises(fgdsl.Error, match=r"var=exp\(h\[t\]\)"):
        model.infer(data)
    mode = model.most_probable(data)
    assert np.exp(mode["h"] / 2) * mode["e"] == pytest.approx(data["y"], abs=1e-4)


def test_well_observed_curves_keep_their_tangent():
    rng, t = np.random.default_rng(0), np.linspace(0, 3, 6)
    y = rng.normal(rng.normal(3, 0.5, (10, 1)) * np.exp(-rng.normal(1, 0.2, (10, 1)) * t), 0.2)
    model = "A[g] ~ Normal(3, 4); k[g] ~ Normal(1, 0.25); y[g, i] ~ Normal(A[g] * exp(-k[g] * t[i]), sd=0.2)"
    post = fgdsl.parse(model).infer({"y": y, "t": t})
    best = optimize.least_squares(
        lambda v: np.r_[(y[0] - v[0] * np.exp(-v[1] * t)) / 0.2, (v - [3, 1]) / [2, 0.5]], [3, 1]
    )
    assert [post["A"].mean[0], post["k"].mean[0]] == pytest.approx(best.x, rel=1e-4)


def test_correlated_scales_drift_together():
    t = np.arange(60)
    data = {"y": np.random.default_rng(0).normal(size=60), "K": 0.3 * 0.95 ** abs(t - t[:, None])}
    with pytest.raises(fgdsl.Error, match="too few observations"):
        fgdsl.parse("h ~ Normal(0, K); e[t] ~ Normal(0, 1); constrain y[t] == exp(h[t] / 2) * e[t]").infer(data)


def test_scaled_noise_beside_a_chain_has_the_evidence_of_its_plain_spelling():
    chain, data = "h[0] ~ Normal(0, 1); h[t] ~ Normal(0.9 * h[t - 1], 0.25); ", {"y": [0.1, -2, 3, 0.5, -0.2, 4]}
    plain = fgdsl.parse(chain + "y[t] ~ Normal(0, var=exp(h[t]))").infer(data)
    post = fgdsl.parse(chain + "e[t] ~ Normal(0, 1); constrain y[t] == exp(h[t] / 2) * e[t]").infer(data)
    assert post.log_evidence == pytest.approx(plain.log_evidence, abs=0.15)
    assert post["h"].mean == pytest.approx(plain["h"].mean, abs=0.1)
