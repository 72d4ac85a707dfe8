"""Draws from models and posteriors, and what is derived from them."""

import pickle

import numpy as np
import pytest
from scipy import stats

import fgdsl

HMM = "s[0] ~ Bernoulli(0.5); s[t] ~ Flip(s[t-1], 0.1); y[t] ~ Normal(3 * s[t], var=1)"
LEVEL = "x[0] ~ Normal(0, var=2); x[t] ~ Normal(x[t-1], var=1); y[t] ~ Normal(x[t], var=0.5)"
SCHOOLS = "tau ~ Gamma(shape=2, rate=0.5); a[j] ~ Normal(0, sd=tau); y[j] ~ Normal(a[j], var=4); twice = 2 * tau"


def assert_like(draws, belief):
    """Within five standard errors."""
    np.testing.assert_array_less(np.abs(draws.mean(axis=0) - belief.mean), 5 * belief.sd / np.sqrt(len(draws)) + 1e-9)
    np.testing.assert_allclose(draws.std(axis=0), belief.sd, rtol=8 / np.sqrt(len(draws)), atol=1e-9)


def test_a_simulated_chain_has_its_covariance():
    drawn = fgdsl.parse(LEVEL).simulate({"t": 4}, draws=40_000)
    np.testing.assert_allclose(np.cov(drawn["y"].T), 2 + np.minimum.outer(*[range(4)] * 2) + np.eye(4) / 2, atol=0.15)


def test_simulation_is_seeded_and_keeps_what_is_given():
    model = fgdsl.parse("y[t] ~ Normal(y[t-1] + y[t-2], var=0); big[t] = y[t] > 2")
    drawn = model.simulate({"y": [1, 1, None, None, None]})
    assert (drawn["y"].tolist(), drawn["big"].tolist()) == ([1, 1, 2, 3, 5], [False, False, False, True, True])
    one, same, other = (fgdsl.parse(HMM).simulate({"t": 9}, query=["y"], rng=seed)["y"] for seed in (1, 1, 2))
    assert (one == same).all() and (one != other).all()


def test_simulation_follows_a_tree_and_names_states():
    text = 'c[0] = "a"; c[n] ~ Categorical([[0, 1], [1, 0]][c[parent[n-1]]]); c[n] in {"a", "b"}'
    assert fgdsl.parse(text).simulate({"parent": [3, 0, 2, 1]})["c"].tolist() == ["a", "b", "b", "a"]


def test_a_constraint_cannot_be_simulated():
    with pytest.raises(fgdsl.ModelError, match="sample"):
        fgdsl.parse("a ~ Normal(0, var=1); constrain a > 0").simulate()


@pytest.mark.parametrize(
    ("text", "data"),
    [
        (LEVEL + "; step[t] = x[t] - x[t-1]", {"y": [0.0, None, 2.0, 1.0]}),
        (LEVEL, {"y": np.sin(np.arange(400))}),
        (HMM, {"y": [0, 1.5, None, 3]}),
        (SCHOOLS, {"y": [5, -1, 3]}),
        ("p ~ Beta(2, 3); k ~ Binomial(10, p); q = 1 - p", {"k": 4}),
        ("s[p] ~ Normal(0, 1); d[g] ~ Normal(s[w[g]] - s[l[g]], 2); constrain d[g] > 0", {"w": [*"ab"], "l": [*"bc"]}),
    ],
)
def test_draws_have_the_posterior_moments(text, data):
    posterior = fgdsl.parse(text).infer(data)
    drawn = posterior.sample(1000, rng=1)
    assert drawn.keys() == posterior.keys()
    for name, belief in posterior.items():
        assert_like(drawn[name], belief)


def test_draws_are_joint():
    line = "a ~ Normal(0, 100); b ~ Normal(0, 100); y[i] ~ Normal(a + b * x[i], 1); at = a + 15 * b"
    posterior = fgdsl.parse(line).infer({"x": [10, 11, 12], "y": [1, 2, 2]})
    drawn = posterior.sample(4000)
    np.testing.assert_allclose(drawn["at"], drawn["a"] + 15 * drawn["b"])
    assert_like(drawn["at"], posterior["at"])


def test_a_latent_label_follows_the_drawn_weight():
    posterior = fgdsl.parse("b ~ Normal(0, 100); z ~ Probit(b); y ~ Flip(z, 0.4)").infer({"y": 1})
    drawn = posterior.sample(300)
    assert np.mean(drawn["z"] == (drawn["b"] > 0)) > 0.9


def test_a_derived_quantity_leaves_the_fit_unchanged():
    data = {"y": [0, 0.5, 3, None, None]}
    plain, extended = (fgdsl.parse(HMM + more).infer(data) for more in ("", "; big[t] = y[t] > 1.5"))
    np.testing.assert_array_equal(extended["s"].probs, plain["s"].probs)
    assert extended.log_evidence == plain.log_evidence
    np.testing.assert_allclose(
        extended["big"].probs[3:, 1], plain["s"].probs[3:] @ stats.norm.sf([1.5, -1.5]), atol=0.01
    )


@pytest.mark.parametrize(
    ("text", "mean"),
    [
        ("u ~ Normal(0, 1); a ~ Probit(3 * u); b ~ Probit(3 * u); c = a == b", 0.5 + np.arcsin(0.9) / np.pi),
        ("z ~ Bernoulli(0.5); u ~ Normal(3 * z, var=0.01); c = (u > 1.5) == z", 1),
        ("index t < 4; x[t] ~ Normal(0, 1); e[t] = exp(x[t] / 2); c = sum(e) / 4", np.exp(1 / 8)),
        ("index t < 4; x[t] ~ Normal(0, 1); d[0] = 0; d[t] = d[t-1] + (x[t] > 0); c = d[3]", 1.5),
        ("index t < 3; x ~ Normal(0, 1); k[t] ~ Poisson(exp(x / 2)); c = sum(k) / 3", np.exp(1 / 8)),
    ],
)
def test_any_function_of_predictions_is_derived(text, mean):
    assert fgdsl.parse(text).infer()["c"].mean == pytest.approx(mean, abs=0.015)


def test_derived_draws_use_learned_inputs():
    model = fgdsl.parse("y[i] ~ Poisson(rate); new[i] ~ Poisson(rate); total = sum(new)")
    assert model.infer({"y": [4, 6], "rate": 1}, learn="rate")["total"].mean == pytest.approx(10, abs=0.1)


def test_models_programs_and_results_can_be_pickled():
    model, data = fgdsl.parse(SCHOOLS), {"y": [5, -1, 3]}
    posterior = model.infer(data)
    copied_model, program, copied = pickle.loads(pickle.dumps((model, model.compile(data), posterior)))
    assert copied_model.infer(data).log_evidence == program.run(data).log_evidence == copied.log_evidence
    np.testing.assert_allclose(copied["tau"].interval(0.9), posterior["tau"].interval(0.9), rtol=1e-3)


def test_a_constrained_variable_keeps_to_its_side():
    model = fgdsl.parse("a ~ Normal(0, 1); d[i] ~ Normal(a, 1); constrain d[i] > 0")
    np.testing.assert_allclose(
        np.ravel(model.infer({"i": 1})["d"].interval(0.9)), stats.halfnorm.ppf([0.05, 0.95], 0, 2**0.5)
    )
    assert model.infer({"i": 2}, method="gibbs", draws=200).draws["d"].min() > 0


CLOSE = np.array([[1, 0.95], [0.95, 1]])


@pytest.mark.parametrize(
    "text, data",
    [
        ("y[i] ~ Normal([0, 0], V)", {"V": CLOSE}),
        (
            "c[i] ~ Categorical([0.5, 0.5]); y[i] ~ Normal(mu[c[i]], V[c[i]])",
            {"mu": [[0, 0], [20, 20]], "V": [CLOSE] * 2},
        ),
    ],
)
def test_draws_of_missing_entries_follow_the_seen_ones(text, data):
    post = fgdsl.parse(text).infer(data | {"y": [[2, np.nan], [1, 1], [np.nan, -1]]})
    y = post.sample(4000, rng=0)["y"]
    np.testing.assert_allclose(y.mean(axis=0), [[2, 1.9], [1, 1], [-0.95, -1]], atol=0.02)
    np.testing.assert_allclose(y.std(axis=0), np.sqrt(1 - 0.95**2) * np.array([[0, 1], [0, 0], [1, 0]]), atol=0.02)


def test_simulation_given_part_of_a_singular_vector_in_mixed_units():
    root = np.array([[1e6, 0, 0], [2e6, 0, 0], [0, 1e-6, 0], [0, 0, 0], [1, 1, 1]])
    data = {"y": np.tile([1e6, 2e6, 2e-6, 0, np.nan], (4000, 1)), "V": root @ root.T}
    y = fgdsl.parse("y[i] ~ Normal(zeros(5), V)").simulate(data, rng=0)["y"][:, 4]
    assert y.mean() == pytest.approx(3, abs=0.07) and y.std() == pytest.approx(1, abs=0.05)


def test_draws_from_a_grid_stay_on_a_ridge():
    model = fgdsl.parse(
        "b ~ Gamma(shape=9, rate=3); a ~ Normal(0, sd=1e5); y ~ Normal(a + 100 * b^2, sd=0.1); w ~ Normal(a, sd=1e4)"
    )
    post = model.infer({"y": 0.0, "w": 0.0})
    draws = post.sample(4000, rng=0)
    assert np.std(draws["a"] + 100 * draws["b"] ** 2) == pytest.approx(0.1, rel=0.05)
    alone = post.sample(4000, query=["b"], rng=0)["b"]
    assert_like(draws["b"], post["b"])
    assert_like(alone, post["b"])
    assert len(np.unique(alone)) == 4000


def test_simulation_given_part_of_a_simplex():
    p = fgdsl.parse("p[i] ~ Dirichlet([1, 2, 3])").simulate({"p": [[0.5, np.nan, np.nan]] * 500}, rng=0)["p"]
    np.testing.assert_allclose(p.sum(axis=1), 1)
    assert stats.kstest(2 * p[:, 1], stats.beta(2, 3).cdf).pvalue > 0.01


def test_simulation_given_part_of_a_wishart_is_refused():
    with pytest.raises(fgdsl.InferenceError, match="only some entries"):
        fgdsl.parse("W ~ Wishart(df=3, scale=eye(2))").simulate({"W": [[5, np.nan], [np.nan, np.nan]]})
