"""Scalars on a grid, against plain quadrature over a fixed fine one."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import fgdsl

Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SE = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def check(post, logs, cell, **values):
    weights = special.softmax(logs)
    assert post.converged and post.log_evidence == pytest.approx(special.logsumexp(logs) + np.log(cell), abs=2e-3)
    for name, value in values.items():
        mean = np.sum(weights * value)
        sd = np.sqrt(np.sum(weights * (value - mean) ** 2))
        assert (post[name].mean, post[name].sd) == pytest.approx((mean, sd), abs=3e-3 * sd)


def schools(taus):
    evidence = [stats.multivariate_normal.logpdf(Y, cov=25 + np.diag(tau**2 + SE**2)) for tau in taus]
    return evidence + stats.gamma.logpdf(taus, 2, scale=2)


def test_eight_schools():
    taus = np.arange(0.02, 40, 0.04)
    post, logs = fgdsl.load("models/eight_schools.fg").infer({"y": Y, "se": SE}), schools(taus)
    check(post, logs, 0.04, tau=taus)
    exact = np.interp([0.05, 0.95], np.cumsum(special.softmax(logs)), taus + 0.02)
    np.testing.assert_allclose(post["tau"].interval(0.9), exact, rtol=0.01)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e5])
def test_the_range_finds_itself(scale):
    y = scale * np.random.default_rng(0).normal(size=200)
    post = fgdsl.parse("s ~ Gamma(shape=1, rate=1e-5); y[i] ~ Laplace(loc=0, scale=s + s)").infer({"y": y})
    s = scale * np.arange(0.2, 0.8, 0.001)
    logs = stats.laplace.logpdf(y[:, None], scale=2 * s).sum(axis=0) + stats.expon.logpdf(s, scale=1e5)
    check(post, logs, 0.001 * scale, s=s)


@pytest.mark.parametrize(("centre", "y"), [(0, 9), (0.5, 9), (0.1, 0.3), (0, 0.02)])
def test_two_modes(centre, y):
    model = fgdsl.parse("m ~ Normal(centre, var=4); y ~ Normal(m^2, sd=0.05)")
    post, m = model.infer({"centre": centre, "y": y}, messages={"m": fgdsl.Grid()}), np.arange(-4, 4, 0.001)
    check(post, stats.norm.logpdf(m, centre, 2) + stats.norm.logpdf(y, m**2, 0.05), 0.001, m=m)


def test_two_scalars_with_two_modes():
    model = fgdsl.parse("a ~ Normal(0.3, var=1); b ~ Normal(0, var=1); y ~ Normal(a * b, sd=0.5)")
    post = model.infer({"y": 4.0}, messages={"a": fgdsl.Grid(), "b": fgdsl.Grid()})
    a, b = np.meshgrid(*[np.arange(-7, 7, 0.05)] * 2)
    check(post, stats.norm.logpdf(a, 0.3) + stats.norm.logpdf(b) + stats.norm.logpdf(4, a * b, 0.5), 0.05**2, a=a, b=b)


def test_two_precisions_over_a_chain():
    rng, n = np.random.default_rng(0), 30
    y = np.cumsum(rng.normal(size=n)) + rng.normal(size=n)
    text = """a ~ Gamma(shape=2, rate=2); b ~ Gamma(shape=2, rate=2)
        x[0] ~ Normal(0, precision=a); x[t] ~ Normal(x[t-1], precision=a); y[t] ~ Normal(x[t], precision=b)"""
    values, vectors = np.linalg.eigh(np.minimum.outer(*[np.arange(1.0, n + 1)] * 2))
    a, b = np.exp(np.meshgrid(*[np.arange(-4, 3, 0.1)] * 2))
    logs = stats.norm.logpdf(y @ vectors, 0, np.sqrt(values / a[..., None] + 1 / b[..., None])).sum(axis=-1)
    logs += sum(stats.gamma.logpdf(each, 2, scale=0.5) + np.log(each) for each in (a, b))
    post = fgdsl.parse(text).infer({"y": y})
    check(post, logs, 0.01, a=a, b=b)
    gains = values / (values + (a / b)[..., None])
    np.testing.assert_allclose(
        post["x"].mean, vectors @ (np.tensordot(special.softmax(logs), gains) * (y @ vectors)), atol=2e-3
    )


def test_learning_over_a_grid():
    text = """mu ~ Normal(0, sd=5); tau ~ Gamma(shape=2, rate=r)
        theta[j] ~ Normal(mu, sd=tau); y[j] ~ Normal(theta[j], sd=se[j] / 3)"""
    post, taus = fgdsl.parse(text).infer({"y": Y, "se": SE, "r": 1}, learn="r"), np.arange(0.1, 60, 0.2)
    evidence = [stats.multivariate_normal.logpdf(Y, cov=25 + np.diag(tau**2 + SE**2 / 9)) for tau in taus]
    found = optimize.minimize_scalar(
        lambda r: -special.logsumexp(evidence + stats.gamma.logpdf(taus, 2, scale=1 / r), b=0.2), bounds=(0.01, 2)
    )
    assert (post.params["r"], post.log_evidence) == pytest.approx((found.x, -found.fun), abs=2e-3)


def test_a_grid_refuses_arrays():
    with pytest.raises(fgdsl.ModelError, match="cannot take theta"):
        fgdsl.load("models/eight_schools.fg").infer({"y": Y, "se": SE}, messages={"theta": fgdsl.Grid()})


@pytest.mark.parametrize("order", ["VK", "KV"])
def test_the_grid_takes_the_scalar_that_leaves_the_rest_exact(order):
    x = np.linspace(0, 3, 30)
    y = 2 * x / (0.5 + x) + 0.1 * np.random.default_rng(0).normal(size=30)
    priors = "".join(f"{name} ~ Normal(1, 100); " for name in order)
    post = fgdsl.parse(priors + "y[i] ~ Normal(V * x[i] / (K + x[i]), sd=0.1)").infer({"x": x, "y": y})
    V, K = np.meshgrid(np.arange(1.5, 2.6, 0.01), np.arange(0.1, 1.2, 0.01))
    logs = stats.norm.logpdf(y, V[..., None] * x / (K[..., None] + x), 0.1).sum(axis=-1)
    check(post, logs + stats.norm.logpdf([V, K], 1, 10).sum(axis=0), 1e-4, V=V, K=K)


def test_a_curve_that_no_grid_makes_linear_takes_its_tangent():
    x = np.linspace(0, 3, 30)
    y = 3 / (1 + np.exp(-2 * (x - 1.5))) + 0.1 * np.random.default_rng(0).normal(size=30)
    priors = "A ~ Normal(1, 9); k ~ Normal(1, 1); c ~ Normal(1, 1); d ~ Normal(1, 1); "
    post = fgdsl.parse(priors + "y[i] ~ Normal(A / (d + exp(-k * (x[i] - c))), sd=0.1)").infer({"x": x, "y": y})

    def residuals(v):
        return np.r_[(y - v[0] / (v[3] + np.exp(-v[1] * (x - v[2])))) / 0.1, (v - 1) / [3, 1, 1, 1]]

    assert post.converged and "tangent" in post.approximations[0]
    assert [post[name].mean for name in "Akcd"] == pytest.approx(optimize.least_squares(residuals, np.ones(4)).x, 1e-3)


def test_nodes_whose_loop_diverges_do_not_attract_the_grid():
    x, y = np.array([1.0, 2, 4, 5]), np.array([1.2, 1.9, 4.4, 4.6])
    model = fgdsl.parse("""
        a ~ Normal(0, sd=10); b ~ Normal(0, sd=10); s ~ Gamma(shape=2, rate=2)
        y[i] ~ StudentT(df=4, loc=a + b * x[i], scale=s)
    """)
    post = model.infer({"x": x, "y": y})
    a, b, s = np.meshgrid(np.linspace(-6, 6, 120), np.linspace(-1, 3, 120), np.linspace(0.04, 4, 60), sparse=True)
    logs = stats.gamma.logpdf(s, 2, scale=0.5) - (a**2 + b**2) / 200
    weights = special.softmax(logs + sum(stats.t.logpdf(v, 4, a + b * u, s) for u, v in zip(x, y, strict=True)))
    assert post.converged
    assert [post["b"].mean, post["s"].mean] == pytest.approx([np.sum(weights * b), np.sum(weights * s)], abs=0.03)


@fgdsl.node()
class Ramp(fgdsl.Law):
    low: float
    high: float

    def log_density(self, value):
        return np.log(2 * (value - self.low) / (self.high - self.low) ** 2 * (self.low <= value) * (value <= self.high))


@pytest.mark.parametrize(
    ("prior", "low", "high", "density"),
    [
        ("s ~ Ramp(0, 3)", 0, 3, lambda s: np.log(2 * s / 9)),
        ("s ~ Ramp(100, 101)", 100, 101, lambda s: np.log(2 * (s - 100))),
        ("s ~ Normal(0, 4); constrain s > 2", 2, 20, stats.norm(0, 2).logpdf),
    ],
)
def test_a_scale_with_a_bounded_prior(prior, low, high, density):
    y, cell = np.array([1.0, -2, 0.5, 3]), (high - low) / 5000
    post, s = fgdsl.parse(f"{prior}; y[i] ~ Normal(0, sd=s)").infer({"y": y}), np.arange(low + cell / 2, high, cell)
    check(post, density(s) + stats.norm.logpdf(y[:, None], 0, s).sum(axis=0), cell, s=s)
    assert low < post["s"].interval(0.9)[0] < post["s"].mean < post["s"].interval(0.9)[1] < high


def test_warnings_name_the_cause_where_iterations_cannot_help():
    with pytest.warns(fgdsl.ConvergenceWarning, match="tau collapses.*no mode. Use infer.$"):
        fgdsl.load("models/eight_schools.fg").most_probable({"y": Y, "se": SE})
    with pytest.warns(fgdsl.ConvergenceWarning, match="grid of h is not resolved"):
        fgdsl.parse("h ~ Gamma(shape=1, rate=0.01); y[i] ~ Ramp(0, h)").infer({"y": [1, 5, 3]})
    with pytest.warns(fgdsl.ConvergenceWarning, match="raise max_iterations"):
        fgdsl.parse("b ~ Normal(0, 9); y[i] ~ Probit(b)").infer({"y": [1, 1, 0, 1]}, max_iterations=1)


def test_a_chain_seen_through_a_square_keeps_both_signs():
    text = "x[0] ~ Normal(0, 1); x[t] ~ Normal(0.9 * x[t-1] + 0.1, 0.3); y[t] ~ Normal(x[t]^2, 0.3)"
    y, x = np.array([2.0, 3, 2.5, 4, 3, 2]), np.linspace(-5, 5, 400)
    forward = stats.norm.pdf(x) * stats.norm.pdf(y[0], x**2, 0.3**0.5)
    for seen in y[1:]:
        forward = forward @ stats.norm.pdf(x, 0.9 * x[:, None] + 0.1, 0.3**0.5) * stats.norm.pdf(seen, x**2, 0.3**0.5)
    mean, square = (np.average(x**power, weights=forward) for power in (1, 2))
    post = fgdsl.parse(text).infer({"y": y})["x"]
    assert (post.mean[-1], post.sd[-1]) == pytest.approx((mean, np.sqrt(square - mean**2)), abs=0.15)
    with_ep = fgdsl.parse(text).compile({"y": y}, factorize="x")
    assert "of which one is kept" in with_ep.source


def test_gibbs_starts_off_poles_and_within_bounds():
    model = fgdsl.parse("K ~ Normal(1, 0.1); s ~ Ramp(2, 3); y[i] ~ Normal(x[i] / (K + x[i]), sd=s)")
    data = {"x": [0, 1, 2], "y": [0, 0.5, 0.7]}
    drawn, post = model.infer(data, method="gibbs", draws=100), model.infer(data)
    assert [drawn[name].mean for name in "Ks"] == pytest.approx([post[name].mean for name in "Ks"], abs=0.06)


def test_large_nodes_are_solved_again_when_needed(monkeypatch):
    model = fgdsl.parse(
        "q ~ Gamma(shape=2, rate=2); x[0] ~ Normal(zeros(2), 1); x[t] ~ Normal(x[t-1], q); y[t] ~ Normal(sum(x[t]), 1)"
    )
    data = {"y": np.random.default_rng(0).normal(size=12).cumsum()}
    whole = model.infer(data)
    monkeypatch.setattr("fgdsl.fitting.keeping.LARGE", 0)
    slim = model.infer(data)
    assert not any(isinstance(part.regions, list) for part in slim.parts[1])
    for read in (lambda p: p["x"].cov, lambda p: p.sample(5)["x"], lambda p: p.predict({"t": 2})["y"].var):
        np.testing.assert_allclose(read(slim), read(whole))


def test_nodes_that_run_out_of_iterations_have_not_converged():
    model = fgdsl.parse(
        "b ~ Normal(0, sd=0.2); m[j] ~ Normal(0, var=9); tau[j] ~ Gamma(shape=2, rate=1)\n"
        "y[i, j] ~ Normal(m[j] + sin(b), precision=tau[j])"
    )
    data = {"y": np.random.default_rng(0).normal(size=(4, 3))}
    post = model.infer(data)
    assert post.converged and "grid" in str(post)
    with pytest.warns(fgdsl.ConvergenceWarning):
        assert not model.infer(data, max_iterations=1).converged
