"""Learned inputs against scipy's maximum of a likelihood written here."""

import numpy as np
import pytest
from examples_learning import EXAMPLES, LEARNED, states, sticky
from scipy import optimize, special, stats

import fgdsl


def fitted(name, n):
    data = EXAMPLES[name](np.random.default_rng(0), n)
    return data, fgdsl.load(f"models/{name}.fg").infer(data, learn=LEARNED[name])


def assert_maximum(post, log_likelihood, free, within=1e-5):
    """`free` stands for the learned values. The search starts a little way off."""
    free = np.concatenate(free, axis=None)
    assert post.converged and post.log_evidence == pytest.approx(log_likelihood(free), abs=within)
    assert post.history[-1] == pytest.approx(post.log_evidence) and np.diff(post.history).min() > -1e-8
    start, bounds = free + 0.03 * np.cos(np.arange(len(free))), optimize.Bounds(free - 0.1, free + 0.1)
    found = optimize.minimize(lambda z: -log_likelihood(z), start, bounds=bounds)
    assert post.log_evidence == pytest.approx(-found.fun, abs=within)


def gaussian(y, covariance):
    seen = ~np.isnan(y)
    root = np.linalg.cholesky(covariance[seen][:, seen])
    return stats.norm.logpdf(np.linalg.solve(root, y[seen])).sum() - np.log(root.diagonal()).sum()


def lower(covariance):
    return np.linalg.cholesky(covariance)[..., [0, 1, 1], [0, 0, 1]]


def covariances(entries):
    root = np.insert(entries.reshape(-1, 3), 1, 0, axis=1).reshape(-1, 2, 2)
    return root @ root.mT


def test_baum_welch():
    rng = np.random.default_rng(0)
    y = rng.poisson(np.array([2, 7])[states(rng, 80, sticky(2, 0.85))])
    post = fgdsl.load("models/hmm_poisson.fg").infer(
        {"y": y, "p0": [0.5, 0.5], "A": sticky(2, 0.5), "rate": [3, 3]}, learn=["A", "rate"]
    )

    def log_likelihood(z):
        weights, stay = np.array([0.5, 0.5]), special.expit(z[:2])
        for likelihoods in stats.poisson.pmf(y[:, None], np.exp(z[2:])):
            weights = weights * likelihoods @ [[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]
        return np.log(weights.sum())

    assert_maximum(post, log_likelihood, [special.logit(post.params["A"].diagonal()), np.log(post.params["rate"])])


@pytest.mark.parametrize("gaps", [0, 0.15])
def test_mixture(gaps):
    rng = np.random.default_rng(0)
    data = EXAMPLES["mixture"](rng, 100, 2)
    y = data["y"] = np.where(rng.random((100, 2)) < gaps, np.nan, data["y"])
    post, seen = fgdsl.load("models/mixture.fg").infer(data, learn=LEARNED["mixture"]), ~np.isnan(y)

    def log_likelihood(z):
        errors, V = np.nan_to_num(y[:, None] - z[1:5].reshape(2, 2)), covariances(z[5:])
        V = np.where((seen[:, :, None] & seen[:, None])[:, None], V, np.eye(2) / (2 * np.pi))
        densities = (
            np.exp(-np.vecdot(errors, np.matvec(np.linalg.inv(V), errors)) / 2) / np.linalg.det(2 * np.pi * V) ** 0.5
        )
        return np.log(densities @ [z[0], 1 - z[0]]).sum()

    assert_maximum(post, log_likelihood, [post.params["w"][0], post.params["mu"], lower(post.params["V"])])


def test_linear_dynamics():
    data, post = fitted("linear_dynamics", 40)
    lags = np.subtract.outer(np.arange(40), np.arange(40))

    def log_likelihood(z):
        (Q, R), powers = (
            covariances(z[4:]),
            np.array([np.linalg.matrix_power(z[:4].reshape(2, 2), n) for n in range(40)]),
        )
        response = (powers[lags] * (lags >= 0)[..., None, None]).swapaxes(1, 2).reshape(80, 80)
        inputs = np.kron(np.eye(40), Q)
        inputs[:2, :2] = 10 * np.eye(2)
        return gaussian(data["y"].ravel(), response @ inputs @ response.T + np.kron(np.eye(40), R))

    assert_maximum(post, log_likelihood, [post.params["A"], lower(post.params["Q"]), lower(post.params["R"])])


def test_a_matrix_in_a_mean_takes_one_step_when_the_states_are_known():
    x = np.cumsum(np.random.default_rng(0).normal(size=(30, 2)), axis=0) + 10
    model = fgdsl.parse("x[0] ~ Normal(0, var=100); x[t] ~ Normal(A @ x[t-1], Q); y[t] ~ Normal(x[t], var=1e-10)")
    post = model.infer({"y": x, "A": np.eye(2) / 2, "Q": [[1, 0.5], [0.5, 1]]}, learn="A")
    np.testing.assert_allclose(post.params["A"], np.linalg.lstsq(x[:-1], x[1:])[0].T, atol=1e-6)
    assert post.history[1] == pytest.approx(post.log_evidence, abs=1e-6)


def test_variance_components_are_those_of_balanced_anova():
    data, post = fitted("variance_components", 100)
    groups = data["y"].reshape(-1, 5)
    within = groups.var(axis=1, ddof=1).mean()
    assert post.params == pytest.approx(
        {"between": groups.mean(axis=1).var(ddof=1) - within / 5, "within": within}, rel=1e-4
    )


def test_a_length_scale_in_a_singular_kernel():
    data, post = fitted("gp_length_scale", 40)
    squares = np.subtract.outer(data["x"], data["x"]) ** 2

    def log_likelihood(z):
        return gaussian(data["y"], np.exp(z[0] - squares / (2 * np.exp(2 * z[1]))) + np.exp(z[2]) * np.eye(40))

    assert_maximum(post, log_likelihood, np.log(list(post.params.values())))


def test_the_flip_probability_under_expectation_propagation():
    rng = np.random.default_rng(0)
    x = 2 * rng.normal(size=400)
    y, beta = (x + rng.normal(size=400) > 0) ^ (rng.random(400) < 0.1), np.arange(0, 5, 0.02)
    post = fgdsl.load("models/corrupted_labels.fg").infer(
        {"x": x[:, None], "y": y, "S": 1, "alpha": 0.3}, learn="alpha"
    )
    right = special.ndtr(np.outer(beta, (2 * y - 1) * x))

    def loss(alpha):
        return -special.logsumexp(np.log(alpha + (1 - 2 * alpha) * right).sum(axis=1) + stats.norm.logpdf(beta), b=0.02)

    exact = optimize.minimize_scalar(loss, bounds=(0, 0.5))
    assert post.params["alpha"] == pytest.approx(exact.x, abs=1e-3) and not post.exact
    assert post.log_evidence == pytest.approx(-exact.fun, abs=0.05)


def test_inputs_with_no_closed_form():
    y = 1 + 2 * np.random.default_rng(0).standard_t(3, 200)
    post = fgdsl.parse("y[i] ~ StudentT(df=nu, loc=m, scale=s)").infer(
        {"y": y, "nu": 10, "m": 0, "s": 1}, learn=["nu", "m", "s"]
    )
    assert_maximum(post, lambda z: stats.t.logpdf(y, *z).sum(), list(post.params.values()))


def test_the_scale_of_a_site():
    y, m = 1 + 2 * np.random.default_rng(0).standard_t(4, 200), np.arange(-1, 3, 0.01)
    post = fgdsl.parse("m ~ Normal(0, var=1); y[i] ~ StudentT(df=4, loc=m, scale=s)").infer({"y": y, "s": 1}, learn="s")

    def log_likelihood(z):
        return special.logsumexp(stats.t.logpdf(y, 4, m[:, None], z[0]).sum(axis=1) + stats.norm.logpdf(m), b=0.01)

    assert_maximum(post, log_likelihood, [post.params["s"]], within=2e-3)


def test_a_conjugate_prior_s_own_parameters():
    rng = np.random.default_rng(0)
    k = rng.binomial(50, rng.beta(3, 7, 30))
    post = fgdsl.parse("p[j] ~ Beta(a, b); k[j] ~ Binomial(50, p[j])").infer({"k": k, "a": 1, "b": 1}, learn=["a", "b"])
    assert_maximum(post, lambda z: stats.betabinom.logpmf(k, 50, *np.exp(z)).sum(), np.log(list(post.params.values())))


@pytest.mark.parametrize(
    "spread, start, limit", [("S", 1.0, "infinite"), ("S", np.eye(2), "infinite"), ("precision=S", 1.0, "zero")]
)
def test_separated_labels_have_no_best_prior(spread, start, limit):
    rng = np.random.default_rng(0)
    x, model = rng.normal(size=(40, 2)), fgdsl.parse(f"beta ~ Normal(0, {spread}); z[i] ~ Probit(dot(x[i], beta))")
    separated, mixed = (
        model.infer({"x": x, "z": x @ [1, -1] > noise * rng.normal(size=40), "S": start}, learn="S") for noise in (0, 1)
    )
    assert f"best value is {limit}" in separated.remarks[0] and not mixed.remarks


@pytest.mark.parametrize("start", [0.1, 0.0, -0.1])
@pytest.mark.parametrize(
    "covariance",
    [
        "K = s * eye(2) + c * [[0, 1], [1, 0]]",
        "K = s * ((1 - c) * eye(2) + c)",
        "K[j, k] = s * ifelse(t[j] == t[k], 1, c)",
        "K[j, k] = s * (t[j] == t[k]) + c * (t[j] != t[k])",
        "K[j, k] = s * c^abs(t[j] - t[k])",
    ],
)
def test_a_correlation_may_turn_negative(covariance, start):
    y = np.random.default_rng(0).multivariate_normal([0, 0], [[1, -0.8], [-0.8, 1]], 100)
    data = {"y": y, "s": 1, "c": start} | ({"t": [0, 1]} if "t[" in covariance else {})
    post = fgdsl.parse(f"{covariance}; y[i] ~ Normal([0, 0], K)").infer(data, learn=["s", "c"])
    s, c = np.mean(y**2), np.mean(y[:, 0] * y[:, 1])
    assert post.log_evidence == pytest.approx(stats.multivariate_normal(cov=[[s, c], [c, s]]).logpdf(y).sum(), abs=1e-4)


def test_loadings_in_a_covariance_take_either_sign():
    y = np.random.default_rng(0).multivariate_normal([0, 0], [[1, -0.8], [-0.8, 1]], 100)
    model = fgdsl.parse("K[j, k] = w[j] * w[k]; y[i] ~ Normal([0, 0], K + s * eye(2))")
    post = model.infer({"y": y, "s": 1, "w": [1, 0.1]}, learn=["s", "w"])
    assert post.log_evidence == pytest.approx(stats.multivariate_normal(cov=y.T @ y / 100).logpdf(y).sum(), abs=1e-4)


@pytest.mark.parametrize("start", [1, 0])
@pytest.mark.parametrize("spread", [1, 10])
def test_a_summand_of_a_variance_stays_non_negative(start, spread):
    y, v = spread * np.array([0.1, -0.2, 0.3, 0, 0.2]), np.arange(1, 6) / 10
    post = fgdsl.parse("y[i] ~ Normal(m, var=v[i] + t2)").infer(
        {"y": y, "v": v, "m": 0, "t2": start}, learn=["m", "t2"]
    )
    found = optimize.minimize(
        lambda z: -stats.norm.logpdf(y, z[0], np.sqrt(v + z[1])).sum(), [0, 1], bounds=[(None, None), (0, None)]
    )
    assert post.converged and post.log_evidence == pytest.approx(-found.fun, abs=1e-4)


def test_the_slope_of_a_variance_may_turn_negative():
    x = np.repeat([0.0, 1.0], 2)
    model = fgdsl.parse("y[i] ~ Normal(0, var=a + b * x[i])")
    post = model.infer({"y": [2, -2, 1, -1], "x": x, "a": 1, "b": 1}, learn=["a", "b"])
    assert post.params == pytest.approx({"a": 4, "b": -3}, abs=0.01)


@pytest.mark.parametrize("x_unit, y_unit", [(0.03, 1), (0.001, 1), (1, 1e-3)])
def test_a_kernel_is_learned_in_any_units(x_unit, y_unit):
    x = np.linspace(0, 10, 50)
    y = np.sin(x) + 0.2 * np.random.default_rng(1).normal(size=50)
    model, start = fgdsl.load("models/gp_length_scale.fg"), {"height": 1, "length": 1, "noise": 1}
    plain, post = (
        model.infer({"x": x * a, "y": y * b, **start}, learn=list(start)) for a, b in [(1, 1), (x_unit, y_unit)]
    )
    assert post.log_evidence + 50 * np.log(y_unit) == pytest.approx(plain.log_evidence, abs=1e-3) and not post.remarks


X = np.random.default_rng(1).normal(size=30)


@pytest.mark.parametrize(
    "text, data, start, remark",
    [
        ("y[i] ~ Logit(a + b * x[i])", {"x": X, "y": X > 0}, {"a": 0, "b": 0}, "a and b grow together"),
        (
            "p[i] ~ Beta(a, b); k[i] ~ Binomial(20, p[i])",
            {"k": [5, 6, 5, 6]},
            {"a": 1, "b": 1},
            "a and b grow together",
        ),
        ("y[i] ~ Normal(0, var=v)", {"y": [np.nan] * 4}, {"v": 1}, "does not depend on v"),
        ("y[i] ~ Normal(0, var=4 + v)", {"y": X}, {"v": 1}, "v shrinks: its best value is zero"),
        (
            "m[i] ~ Normal(0, var=v); y[i] ~ Normal(m[i], var=4)",
            {"y": X},
            {"v": 1},
            "v shrinks: its best value is zero",
        ),
    ],
)
def test_inputs_without_a_best_value_are_named(text, data, start, remark):
    (found,) = fgdsl.parse(text).infer(data | start, learn=list(start)).remarks
    assert remark in found
