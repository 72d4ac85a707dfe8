"""A few states tied to a Gaussian region, against sums over dense Gaussians."""

from itertools import product

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import fgdsl

PAIR = "c ~ Bernoulli(0.5); x ~ Normal(5 * c, 1); y ~ Normal(x, 1)"
SPIKE = "on[j] ~ Bernoulli(0.5); w[j] ~ Normal(0, 4); y[i] ~ Normal(dot(X[i], on * w), var=r)"


def regression(columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, columns))
    return {"X": X, "y": X[:, :3] @ [2, 0, 0.25] + rng.normal(size=40), "r": 1.0}


def subsets(X, y, r):
    ons = np.array(list(product([0, 1], repeat=X.shape[1])))
    covs = [4 * (X * on) @ (X * on).T + r * np.eye(len(y)) for on in ons]
    logs = np.array([stats.multivariate_normal.logpdf(y, cov=cov) for cov in covs]) - np.log(len(ons))
    return ons, logs, np.array([4 * (X * on).T @ np.linalg.solve(cov, y) for on, cov in zip(ons, covs, strict=True)])


def test_one_state():
    post, weights = fgdsl.parse(PAIR).infer({"y": 3.0}), stats.norm.pdf(3, [0, 5], 2**0.5) / 2
    p = weights[1] / weights.sum()
    assert post.exact and post.log_evidence == pytest.approx(np.log(weights.sum()))
    assert (post["c"].mean, post["x"].mean, post["x"].var) == pytest.approx(
        (p, 1.5 + 2.5 * p, 0.5 + 6.25 * p * (1 - p))
    )
    drawn = post.sample(4000)
    assert (drawn["c"].mean(), drawn["x"][drawn["c"]].mean()) == pytest.approx((p, 4), abs=0.04)
    assert not fgdsl.parse(PAIR).infer({"y": 3.0}, factorize="c").exact


@pytest.mark.parametrize("query", [None, "w"])
def test_a_vector_of_states_and_its_predictions(query):
    data, new = regression(3), np.array([[1.0, 2, 3]])
    post, (ons, logs, means) = fgdsl.parse(SPIKE).infer(data, query=query), subsets(**data)
    assert post.exact and post.log_evidence == pytest.approx(special.logsumexp(logs))
    assert query or post["on"].mean == pytest.approx(special.softmax(logs) @ ons)
    assert post.predict({"X": new})["y"].mean == pytest.approx(new @ (special.softmax(logs) @ means))


def test_a_program_suits_the_number_of_states():
    few, many = regression(3), regression(11)
    assert not fgdsl.parse(SPIKE).compile(few).run(many).exact
    assert fgdsl.parse(SPIKE).compile(many).run(few).exact


def test_learning_encloses_the_enumeration():
    data = regression(3)
    best = optimize.minimize_scalar(lambda r: -special.logsumexp(subsets(**data | {"r": r})[1]), bounds=(0.1, 5))
    assert fgdsl.parse(SPIKE).infer(data, learn="r").params["r"] == pytest.approx(best.x, 1e-3)


def test_named_states_as_subscripts_beside_a_grid():
    model = fgdsl.parse("""
        c in {"low", "high"}; c ~ Categorical([0.3, 0.7]); s ~ Gamma(shape=2, rate=1)
        x[i] ~ Normal([0, 2][c], sd=s); y[i] ~ Normal(x[i], 1)
    """)
    y = np.array([0.5, 1.5, -1, 2.5])

    def weight(mean):
        return integrate.quad(lambda s: stats.gamma.pdf(s, 2) * stats.norm.pdf(y, mean, np.hypot(1, s)).prod(), 0, 40)[
            0
        ]

    post, weights = model.infer({"y": y}), np.array([0.3 * weight(0), 0.7 * weight(2)])
    assert post["c"].probs == pytest.approx(weights / weights.sum(), abs=1e-3)
    assert post.predict({"i": 1})["y"].mean == pytest.approx(2 * post["c"].probs[1])
    assert (post.sample(2000)["c"] == "high").mean() == pytest.approx(post["c"].probs[1], abs=0.04)


def test_impossible_states_have_no_weight_and_illegal_ones_are_refused():
    text = "c in 0:3; x ~ Normal(c, var=c + v); y ~ Normal(x, 1); constrain c != 1"
    weights = stats.norm.pdf(1, [0, 1, 2], np.sqrt([2, 3, 4])) * [1, 0, 1]
    assert fgdsl.parse(text).infer({"y": 1, "v": 1})["c"].probs == pytest.approx(weights / weights.sum())
    with pytest.raises(fgdsl.DataError):
        fgdsl.parse(text).infer({"y": 1, "v": -0.5})
