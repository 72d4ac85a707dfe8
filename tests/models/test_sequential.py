"""Chains that run step by step, against enumeration, fine grids and the exact regions."""

import itertools
import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from examples_sequential import EXAMPLES, log_variances, swing
from scipy import optimize, special, stats

import fgdsl
from fgdsl import Mixture, Particles

MODELS = Path(__file__).parents[2] / "models"
LEVEL = "x[0] ~ Normal(0, var=1); x[t] ~ Normal(0.9 * x[t-1], var=0.5); "
GROWTH = (
    "x[0] ~ Normal(0, 5); x[t] ~ Normal(x[t-1] / 2 + 25 * x[t-1] / (1 + x[t-1]^2), 10); y[t] ~ Normal(x[t]^2 / 20, 1)"
)
OTHER = "z[0] ~ Normal(0, var=1); z[t] ~ Normal(0.8 * z[t-1] + x[t-1], var=0.4); "


def example(name, n, seed=0):
    return fgdsl.load(MODELS / f"{name}.fg"), EXAMPLES[name](np.random.default_rng(seed), n)


def assert_near(belief, mean, sd, tolerance):
    """In units of the true deviation."""
    assert np.all(np.abs(belief.mean - mean) <= tolerance * sd + 1e-6)
    assert np.all(np.abs(belief.sd - sd) <= tolerance * sd + 1e-6)


def on_grid(grid, prior, mean, var, likelihoods):
    """The log evidence of a scalar chain, and its filtered and smoothed probabilities."""
    width = grid[1] - grid[0]
    moves = stats.norm.pdf(grid, mean(grid)[:, None], np.sqrt(var)) * width
    filtered, ahead, log_evidence = [], prior.pdf(grid) * width, 0.0
    for likelihood in likelihoods:
        log_evidence += np.log(ahead @ likelihood)
        filtered.append(ahead * likelihood / (ahead @ likelihood))
        ahead = filtered[-1] @ moves
    smoothed = [filtered[-1]]
    for belief in filtered[-2::-1]:
        smoothed.insert(0, belief * (moves @ (smoothed[0] / (belief @ moves + 1e-300))))
    return log_evidence, np.array(filtered), np.array(smoothed)


def moments(grid, probs):
    return probs @ grid, np.sqrt(probs @ grid**2 - (probs @ grid) ** 2)


def enumerated(log_priors, slopes, steps, noises, y):
    """Over paths of a scalar linear chain's coefficients (paths, T): the evidence, their weights, x's mean and sd."""
    identity = np.eye(len(y))
    root = np.linalg.inv(identity - slopes[..., None] * np.eye(len(y), k=-1))
    prior = root * steps[:, None] @ root.mT
    inverse = np.linalg.inv(prior + noises[..., None] * identity)
    logs = log_priors + (np.linalg.slogdet(inverse / (2 * np.pi))[1] - inverse @ y @ y) / 2
    means, variances = prior @ inverse @ y, (prior - prior @ inverse @ prior).diagonal(0, 1, 2)
    weights = special.softmax(logs)
    sd = np.sqrt(weights @ (variances + means**2) - (weights @ means) ** 2)
    return special.logsumexp(logs), weights, weights @ means, sd


def regimes(data, n):
    paths = np.array(list(itertools.product([0, 1], repeat=n)))
    log_priors = np.log(0.5) + np.log(data["P"][paths[:, :-1], paths[:, 1:]]).sum(axis=1)
    steps = np.where(np.arange(n), data["q"][paths], 1.0)
    return paths, *enumerated(log_priors, data["a"][paths], steps, np.full(paths.shape, data["r"]), data["y"][:n])


# Mixtures


@pytest.mark.parametrize(
    ("messages", "tolerance"),
    [({"x": Mixture(512)}, 1e-9), (None, 1e-3), ({"x": Mixture(1)}, 0.03), ({"s": Particles(5000)}, 0.06)],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_switching_dynamics_against_enumeration(messages, tolerance, seed):
    model, data = example("switching", 10, seed)
    paths, log_evidence, weights, mean, sd = regimes(data, 10)
    post = model.infer(data, messages=messages)
    assert post.exact == (tolerance == 1e-9)
    assert post.log_evidence == pytest.approx(log_evidence, abs=tolerance)
    assert post["s"].probs[:, 1] == pytest.approx(weights @ paths, abs=tolerance)
    assert_near(post["x"], mean, sd, tolerance)
    paths, _, weights, mean, _ = regimes(data, 8)
    past = model.filter(data, messages=messages)
    assert past["s"].probs[7, 1] == pytest.approx(weights @ paths[:, 7], abs=tolerance)
    assert past["x"].mean[7] == pytest.approx(mean[7], abs=tolerance)


def test_outliers_and_jumps_against_enumeration():
    model, data = example("outliers_and_jumps", 6)
    data["y"] = np.array([0.1, 4.0, -0.2, 0.3, 3.0, 3.4])
    paths = np.array(list(itertools.product([0, 1], repeat=12)))
    jumps, outliers = paths[:, :6], paths[:, 6:]
    steps, noises = np.where(jumps | (np.arange(6) == 0), 25, 0.04), np.where(outliers, 25, 0.25)
    log_priors = stats.bernoulli.logpmf(paths, 0.1).sum(axis=1)
    log_evidence, weights, mean, sd = enumerated(log_priors, np.ones(jumps.shape), steps, noises, data["y"])
    post = model.infer(data)
    assert post.log_evidence == pytest.approx(log_evidence, abs=2e-3)
    assert post["outlier"].mean == pytest.approx(weights @ outliers, abs=5e-3)
    assert post["jump"].mean == pytest.approx(weights @ jumps, abs=5e-3)
    assert_near(post["x"], mean, sd, 0.02)


@pytest.mark.parametrize("messages", [None, {"s": Particles(4000)}])
def test_sums_over_the_chain_leave_the_fit_alone(messages):
    model, data = example("switching", 10)
    paths, _, weights, mean, _ = regimes(data, 10)
    post = fgdsl.parse(f"{model}\nbusy = sum(s); twice[t] = 2 * x[t]; area = sum(twice) / 2").infer(
        data, messages=messages
    )
    assert post.log_evidence == model.infer(data, messages=messages).log_evidence
    assert_near(post["busy"], *moments(paths.sum(axis=1), weights), 0.06)
    assert post["area"].mean == pytest.approx(mean.sum(), abs=0.1 * post["area"].sd)


@pytest.mark.parametrize("messages", [None, {"s": Particles(4000)}, {"x": Particles(8000)}])
def test_joint_draws_against_enumeration(messages):
    model, data = example("switching", 8)
    paths, _, weights, mean, sd = regimes(data, 8)
    draws = model.infer(data, messages=messages).sample(3000)
    assert np.mean(draws["s"][:, 1:] != draws["s"][:, :-1], axis=0) == pytest.approx(
        weights @ np.diff(paths) ** 2, abs=0.04
    )
    assert np.all(np.abs([draws["x"].mean(axis=0) - mean, draws["x"].std(axis=0) - sd]) < 0.1 * sd)


# Sigma points


def test_the_pendulum_filter_is_the_unscented_filter():
    model, data = example("pendulum", 60)
    post, mean, cov = model.filter(data), np.array(data["m0"]), data["V0"]
    weights = np.array([2, 1, 1, 1, 1]) / 6

    def sigma_points():
        return mean + np.sqrt(3) * np.vstack([[0, 0], np.eye(2), -np.eye(2)]) @ np.linalg.cholesky(cov).T

    for t, y in enumerate(data["y"]):
        if t:
            moved = swing(sigma_points())
            mean, cov = weights @ moved, np.cov(moved.T, aweights=weights, bias=True) + data["Q"]
        seen = np.sin(sigma_points()[:, 0])
        joint = np.cov(sigma_points().T, seen, aweights=weights, bias=True)
        gain = joint[2, :2] / (joint[2, 2] + data["r"])
        mean, cov = mean + gain * (y - weights @ seen), cov - np.outer(gain, joint[2, :2])
        assert np.allclose(post["x"].mean[t], mean, atol=1e-10)
        assert np.allclose(post["x"].cov[t], cov, atol=1e-10)


@pytest.mark.parametrize("regimes", ["", "s[t] ~ Bernoulli(0.5); "])
@pytest.mark.parametrize(("text", "function"), [("exp(x[t])", np.exp), ("x[t] + x[t]^3", lambda x: x + x**3)])
def test_a_filter_from_a_very_wide_start_against_a_grid(text, function, regimes):
    grid, y = np.linspace(0, 2, 801), function(1.0) + np.array([0.1, -0.05, 0.15, 0])
    noise = "[0.01, 0.01][s[t]]" if regimes else "0.01"
    model = fgdsl.parse(f"{regimes}x[0] ~ Normal(0, 9); x[t] ~ Normal(x[t-1], 0.002); y[t] ~ Normal({text}, {noise})")
    likelihoods = stats.norm.pdf(y[:, None], function(grid), 0.1)
    log_evidence, filtered, _ = on_grid(grid, stats.norm(0, 3), lambda x: x, 0.002, likelihoods)
    past = model.filter({"y": y}, messages={"x": Mixture()})
    assert_near(past["x"], *moments(grid, filtered), 0.05)
    assert past.log_evidence == pytest.approx(log_evidence, abs=0.05)


def test_tracking_far_from_the_sensor_is_close_to_least_squares():
    model, data = example("tracking", 15)
    start, step = (np.linalg.inv(np.linalg.cholesky(data[name])) for name in ("V0", "Q"))

    def errors(x):
        x = x.reshape(-1, 4)
        distance = np.hypot(x[:, 0], x[:, 1])
        moves, turns = (x[1:] - x[:-1] @ data["A"].T) @ step.T, (x[:, :2] / distance[:, None] - data["bearing"]) / 0.02
        return np.concatenate([start @ (x[0] - data["m0"]), moves.ravel(), distance - data["range"], turns.ravel()])

    fit = optimize.least_squares(errors, np.tile(data["m0"], 15))
    sd = np.sqrt(np.linalg.inv(fit.jac.T @ fit.jac).diagonal())
    assert_near(model.infer(data)["x"], fit.x.reshape(-1, 4), sd.reshape(-1, 4), 0.02)


def test_the_iterated_smoother_agrees_with_particles():
    model, data = example("pendulum", 12)
    post, drawn = model.infer(data), model.infer(data, messages={"x": Particles(40_000)})
    assert post.converged and not post.exact and not post.remarks
    assert post.log_evidence == pytest.approx(drawn.log_evidence, abs=0.2)
    assert_near(post["x"], drawn["x"].mean, drawn["x"].sd, 0.15)


@pytest.mark.parametrize("mean", ["exp(x[t])", "ifelse(on[t], exp(x[t]), 0)"])
def test_a_nonlinear_observation_against_a_grid(mean):
    """The second spelling is more than a tape can hold."""
    rng, grid = np.random.default_rng(0), np.linspace(-3, 3, 1201)
    y = np.exp(0.1 * rng.normal(size=40).cumsum()) + 0.1 * rng.normal(size=40)
    model = fgdsl.parse(f"x[0] ~ Normal(0, sd=0.1); x[t] ~ Normal(x[t-1], sd=0.1); y[t] ~ Normal({mean}, sd=0.1)")
    likelihoods = stats.norm.pdf(y[:, None], np.exp(grid), 0.1)
    log_evidence, _, smoothed = on_grid(grid, stats.norm(0, 0.1), lambda x: x, 0.01, likelihoods)
    post = model.infer({"y": y, "on": np.ones(40)})
    assert post.log_evidence == pytest.approx(log_evidence, abs=0.3)
    assert_near(post["x"], *moments(grid, smoothed), 0.2 if "ifelse" in mean else 0.03)


@pytest.mark.parametrize("text", [GROWTH, GROWTH.replace("10)", "[10, 10][s[t]]); s[t] ~ Bernoulli(0.5)")])
def test_particles_take_over_where_sigma_points_fit_badly(text):
    grid, y = np.linspace(-30, 30, 1201), np.array([0.5, 6.0, 4.1, 1.0, 7.5, 3.0])
    likelihoods, prior = stats.norm.pdf(y[:, None], grid**2 / 20), stats.norm(0, 5**0.5)
    log_evidence, _, smoothed = on_grid(grid, prior, lambda x: x / 2 + 25 * x / (1 + x**2), 10, likelihoods)
    post = fgdsl.parse(text).infer({"y": y})
    assert "sigma points fit badly" in post.back_ends[0] and len(post.approximations) == 1
    assert post.log_evidence == pytest.approx(log_evidence, abs=0.15)
    assert_near(post["x"], *moments(grid, smoothed), 0.1)


def test_a_scalar_with_a_prior_goes_on_a_grid_around_the_smoother():
    model, data = example("pendulum", 80)
    values = np.linspace(0.003, 0.03, 60)
    logs = [model.infer(data | {"r": r}).log_evidence for r in values] + stats.expon.logpdf(values, scale=0.1)
    del data["r"]
    post = fgdsl.parse(f"{model}\nr ~ Gamma(shape=1, rate=10)").infer(data)
    assert post.log_evidence == pytest.approx(special.logsumexp(logs) + np.log(values[1] - values[0]), abs=1e-3)
    assert_near(post["r"], *moments(values, special.softmax(logs)), 0.01)


# Against the exact regions

RNG = np.random.default_rng(1)
GAPS = np.where(np.isin(np.arange(10), [3, 4, 9]), np.nan, RNG.normal(size=10).cumsum())
PAIRS = np.where([[0, 0], [1, 0], [0, 0], [1, 1], [0, 0], [0, 1]], np.nan, RNG.normal(size=(6, 2)))
DATA = {"y": GAPS, "Y": PAIRS, "p": RNG.normal(size=10), "R": [[1, 0.8], [0.8, 1]], "A": [[0.9, 0.1], [0.3, 0.7]]}
SPELLINGS = {
    "derived": ("x", LEVEL + "y[t] ~ Normal(x[t], sd=0.7); d[t] = x[t] - x[t-1]; far = x[1] + x[8]"),
    "lags": ("x", "x[0:2] ~ Normal(0, 1); x[t] ~ Normal(0.5 * x[t-1] + 0.4 * x[t-2], 0.3); y[t] ~ Normal(x[t], 1)"),
    "static": ("x", LEVEL + "w ~ Normal(0, var=4); y[t] ~ Normal(x[t] + w * p[t], var=0.5)"),
    "vectors": ("x", "x[0] ~ Normal(0, R); x[t] ~ Normal(A @ x[t-1], precision=R); Y[t] ~ Normal(x[t], R)"),
    "observed chain": ("Y", LEVEL + "Y[t] ~ Normal(0.5 * Y[t-1] + x[t], R)"),
    "points feed Gaussians": ("x", LEVEL + OTHER + "y[t] ~ Normal(z[t] + x[t], var=1)"),
    "Gaussians feed points": ("z", LEVEL + OTHER + "y[t] ~ Normal(z[t] + x[t], var=1)"),
    "no noise": ("x", LEVEL + OTHER + "y[t] = z[t] + x[t]"),
    "batch": ("x", "x[0, j] ~ Normal(0, 1); x[t, j] ~ Normal(x[t-1, j], 1); Y[t, j] ~ Normal(x[t, j], 1)"),
    "undirected": ("s", "s[t] in {-1, 1}; factor exp(0.5 * s[t] * s[t-1] + p[t] * s[t])"),
    "static state": ("s", "m ~ Bernoulli(0.5); s[0] ~ Bernoulli(0.5); s[t] ~ Flip(s[t-1], ifelse(m, 0.1, 0.5)); "
                     "y[t] ~ Normal(s[t], 1); both[t] = s[t] + s[t-1]"),
}  # fmt: skip


@pytest.mark.parametrize("task", ["filter", "infer"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_linear_and_discrete_chains_match_the_exact_regions(spelling, task):
    name, text = SPELLINGS[spelling]
    run = getattr(fgdsl.parse(text), task)
    data = {key: value for key, value in DATA.items() if f"{key}[" in text or (key in "AR" and key in text)}
    exact = run(data)
    assert exact.exact
    for kind, tolerance in ((Mixture(), 1e-9), (Particles(8000), 0.13)):
        post = run(data, messages={name: kind})
        assert post.log_evidence == pytest.approx(exact.log_evidence, abs=tolerance)
        for each, belief in exact.items():
            assert type(post[each]) is type(belief)
            if hasattr(belief, "probs"):
                assert post[each].probs == pytest.approx(belief.probs, abs=tolerance / 4)
            else:
                assert_near(post[each], belief.mean, belief.sd, tolerance)
        if "R" in data:
            assert post["Y"].cov == pytest.approx(exact["Y"].cov, abs=tolerance * exact["Y"].cov.max())


# Particles


def test_stochastic_volatility_against_a_grid():
    rng, grid = np.random.default_rng(0), np.linspace(-7, 7, 561)
    data = {"y": np.exp(log_variances(rng, 150) / 2) * rng.normal(size=150), "phi": 0.9, "q": 0.16}
    likelihoods = stats.norm.pdf(data["y"][:, None], 0, np.exp(grid / 2))
    log_evidence, filtered, smoothed = on_grid(grid, stats.norm(), lambda h: 0.9 * h, 0.16, likelihoods)
    model, messages = fgdsl.load(MODELS / "stochastic_volatility.fg"), {"h": Particles(10_000)}
    for post, probs in (
        (model.infer(data), smoothed),
        (model.infer(data, messages=messages), smoothed),
        (model.filter(data, messages=messages), filtered),
    ):
        assert post.log_evidence == pytest.approx(log_evidence, abs=0.25)
        assert_near(post["h"], *moments(grid, probs), 0.12)
    sizes = post.effective_sample_size
    assert sizes.shape == (150,) and 100 < sizes.min() < 5000 < np.median(sizes) < 10_000


def test_the_smoother_does_not_degenerate_on_a_long_series():
    rng = np.random.default_rng(0)
    model, data = fgdsl.parse(LEVEL + "y[t] ~ Normal(x[t], var=1)"), {"y": rng.normal(size=1000)}
    exact, post = model.infer(data)["x"], model.infer(data, messages={"x": Particles(500)})["x"]
    assert np.sqrt(np.mean((post.mean - exact.mean)[:100] ** 2 / exact.var[:100])) < 0.1
    assert np.mean(post.var[:100] / exact.var[:100]) == pytest.approx(1, abs=0.05)


def test_static_points_do_not_thin_out_in_a_filter():
    model = fgdsl.parse(LEVEL + "w ~ Normal(0, 4 * eye(3)); y[t] ~ Normal(x[t] + dot(w, p[t]), var=1)")
    inputs = {"p": np.random.default_rng(0).normal(size=(200, 3))}
    data = inputs | model.simulate(inputs, query="y", rng=1)
    exact, past = model.infer(data)["w"], model.filter(data, query="w", messages=dict.fromkeys("xw", Particles()))
    assert_near(past["w"], exact.mean, exact.sd, 0.6)
    assert past["w"].sd == pytest.approx(exact.sd, rel=0.3)
    assert "moved" in past.approximations[1] and "unreliable" in past.remarks[0]


def test_counts_of_a_population_against_a_grid():
    (model, data), grid = example("population", 30), np.linspace(-12, 4, 1281)
    likelihoods = stats.poisson.pmf(data["y"][:, None], 8 * np.exp(grid))
    likelihoods[20], data["y"] = 1, np.where(np.arange(30) == 20, np.nan, data["y"])
    log_evidence, _, smoothed = on_grid(grid, stats.norm(), lambda x: x + 1.5 * (1 - np.exp(x)), 0.09, likelihoods)
    post = model.infer(data)
    assert post.log_evidence == pytest.approx(log_evidence, abs=0.2)
    assert_near(post["x"], *moments(grid, smoothed), 0.15)
    rate, spread = moments(8 * np.exp(grid), smoothed[20])
    assert (post["y"].mean[20], post["y"].var[20]) == pytest.approx((rate, rate + spread**2), rel=0.05)
    ends = [grid[(smoothed.cumsum(axis=1) < level).sum(axis=1)] for level in (0.1, 0.9)]
    assert np.allclose(post["x"].interval(0.8), ends, atol=0.1)
    low, high = post["y"].interval()
    assert low[20] < rate < high[20] and low[0] == high[0] == data["y"][0]


def test_a_volatile_level_keeps_the_level_gaussian():
    model, data = example("volatile_level", 5)
    rng, h = np.random.default_rng(1), np.zeros((100_000, 5))
    for t in range(5):
        h[:, t] = 0.9 * h[:, t - 1] + (0.4 if t else 1) * rng.normal(size=len(h))
    steps, ones = np.where(np.arange(5), np.exp(h), 10), np.ones(h.shape)
    log_evidence, weights, mean, sd = enumerated(-np.log(len(h)), ones, steps, 0.25 * ones, data["y"])
    post = model.infer(data)
    assert post.back_ends[0].endswith("points: h; Gaussian: x")
    assert post.log_evidence == pytest.approx(log_evidence, abs=0.03)
    assert_near(post["x"], mean, sd, 0.02)
    assert post["h"].mean == pytest.approx(weights @ h, abs=0.05)


def test_a_probit_and_a_constraint_on_gaussians_combine_with_particles():
    text = LEVEL + OTHER + "w ~ Normal(0, var=1); k[t] ~ Probit(z[t] + w * p[t]); constrain x[t] > -1"
    k, p, rng = np.array([1, 0, 0, 1]), DATA["p"][:4], np.random.default_rng(0)
    x, z, w = rng.normal(size=(4, 400_000)), rng.normal(size=(4, 400_000)), rng.normal(size=400_000)
    for t in range(1, 4):
        x[t], z[t] = 0.9 * x[t - 1] + 0.5**0.5 * x[t], 0.8 * z[t - 1] + x[t - 1] + 0.4**0.5 * z[t]
    weights = np.prod(special.ndtr((2 * k[:, None] - 1) * (z + w * p[:, None])) * (x > -1), axis=0)
    post = fgdsl.parse(text).infer({"k": k, "p": p}, messages={"x": Particles(20_000)})
    assert post.back_ends[0].endswith("Gaussian: z, w")
    assert post.log_evidence == pytest.approx(np.log(weights.mean()), abs=0.06)
    for name, draws in {"x": x.T, "z": z.T, "w": w}.items():
        assert_near(post[name], *moments(draws, weights / weights.sum()), 0.08)


def test_an_unbounded_count_is_a_chain_of_particles():
    model = fgdsl.parse("n[0] ~ Poisson(5); n[t] ~ Poisson(2 + 0.5 * n[t-1]); y[t] ~ Binomial(n[t], 0.5)")
    counts, y = np.arange(40), [3, 1]
    first = stats.poisson.pmf(counts, 5) * stats.binom.pmf(y[0], counts, 0.5)
    joint = first[:, None] * stats.poisson.pmf(counts, 2 + 0.5 * counts[:, None]) * stats.binom.pmf(y[1], counts, 0.5)
    post = model.infer({"y": y})
    assert post.log_evidence == pytest.approx(np.log(joint.sum()), abs=0.04)
    assert_near(post["n"], *moments(counts, np.array([joint.sum(1), joint.sum(0)]) / joint.sum()), 0.06)


def test_a_seed_fixes_the_answer_and_a_saved_module_repeats_it(tmp_path):
    model, data = example("population", 10)
    model.compile(data).save(tmp_path / "saved.py")
    again = runpy.run_path(str(tmp_path / "saved.py"))["infer"](data)
    assert np.array_equal(model.infer(data)["x"].mean, again["x"].mean)
    assert model.infer(data, rng=1).log_evidence != again.log_evidence


def test_a_smoother_that_stores_little_gives_the_same_answer(monkeypatch):
    model, data = example("population", 11)
    whole = model.infer(data)
    monkeypatch.setattr("fgdsl.regions.sequential.particles.STORED_BYTES", 1)
    assert np.array_equal(model.infer(data)["x"].mean, whole["x"].mean)


def test_a_filter_carries_what_a_derived_sum_reads():
    model, data = example("switching", 6)
    paths, _, weights, mean, _ = regimes(data, 6)
    post = fgdsl.parse(f"{model}\nbusy = sum(s); twice[t] = 2 * x[t]; area = sum(twice)").filter(
        data, messages={"x": Mixture(64)}
    )
    assert post["busy"].probs == pytest.approx(np.bincount(paths.sum(axis=1), weights))
    assert post["area"].mean == pytest.approx(2 * mean.sum())


def test_the_filter_holds_one_step():
    model, data = example("population", 300)
    model.filter(data)
    tracemalloc.start()
    model.filter(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * 8 * Particles().count


# Learning


@pytest.mark.parametrize(("kind", "loss"), [(Mixture(), 1e-4), (Particles(2000), 0.3)])
def test_learning_reaches_the_exact_maximum_from_afar(kind, loss):
    rng = np.random.default_rng(0)
    data = {"y": 0.5 * rng.normal(size=80).cumsum() + rng.normal(size=80), "q": 0.01, "r": 20.0, "v0": 4.0}
    model = fgdsl.load(MODELS / "local_level.fg")
    post = model.infer(data, learn=["q", "r"], messages={"x": kind})
    assert post.converged
    assert model.infer(data | post.params).log_evidence > model.infer(data, learn=["q", "r"]).log_evidence - loss


def test_learning_over_a_mixture_reaches_the_maximum_of_the_enumeration():
    model, data = example("switching", 8, seed=1)
    best = optimize.minimize_scalar(lambda r: -regimes(data | {"r": r}, 8)[1], bounds=(0.01, 5))
    assert model.infer(data, learn="r").params["r"] == pytest.approx(best.x, rel=0.02)


# What the user is told


def test_the_program_says_what_was_chosen_and_why():
    model, data = example("population", 5)
    program = model.compile(data)
    assert "10,000 particles over 5 steps, since `y[t] ~ Poisson" in program.explain(data)
    assert "sequential.Particles(10000" in str(program.schedule)
    assert {"Normal", "Poisson"} <= {label for _, label in program.graph.nodes(data="label")}


@pytest.mark.filterwarnings("ignore:.*distinct particles")
def test_doubtful_answers_carry_a_remark():
    assert "far from linear" in fgdsl.parse(GROWTH).filter({"y": [1.0, 9]}, messages={"x": Mixture()}).remarks[0]
    sharp = fgdsl.parse(LEVEL + "y[t] ~ Normal(x[t], sd=1e-3)").infer({"y": [1.0, 2]}, messages={"x": Particles(1000)})
    assert "unreliable" in sharp.remarks[0]
    static = fgdsl.parse(LEVEL + "w ~ Normal(0, var=1); y[t] ~ Normal(x[t] + w, var=1)")
    assert "unreliable" in static.filter({"y": np.zeros(400)}, messages={"x": Particles(500)}).remarks[0]
    rooted = fgdsl.parse(LEVEL + "y[t] ~ Poisson(x[t])").filter({"y": [1, 2]}, messages={"x": Particles(1000)})
    assert "undefined" in rooted.remarks[0] and rooted["x"].mean.min() > 0


@pytest.mark.parametrize(
    ("text", "messages", "error", "words"),
    [
        (LEVEL + "y[t] ~ Poisson(exp(x[t]))", {"x": Mixture()}, fgdsl.ModelError, r"(?s)Poisson.*Particles\(\)"),
        (LEVEL + "y[t] = exp(x[t])", {"x": Particles()}, fgdsl.ModelError, "some noise"),
        (LEVEL + "y[t] ~ Normal(x[t], 1)", {"y": Particles()}, fgdsl.ModelError, "Name one of x"),
        ("x ~ Normal(0, 1); y[i] ~ Normal(x, 1)", {"x": Particles()}, fgdsl.ModelError, "earlier step"),
        (LEVEL + "w in Real; y[t] ~ Normal(x[t] + w, 1)", {"x": Particles()}, fgdsl.ModelError, "no prior"),
        (LEVEL + "y[t] ~ Normal(x[t], 1); constrain x[1] > 9", {"x": Particles(9)}, fgdsl.InferenceError, "step 1"),
        (LEVEL + "y[t] ~ Normal(sqrt(x[t]), 1)", {"x": Mixture()}, fgdsl.InferenceError, "Particles"),
        (LEVEL + "y[t] ~ Normal(x[t], 1)", {"x": Particles(10**8)}, fgdsl.InferenceError, "memory"),
    ],
)
def test_refusals(text, messages, error, words):
    with pytest.raises(error, match=words):
        fgdsl.parse(text).infer({"y": [1, 2, 3]}, messages=messages)
