"""Models that name their noise or their truth values give the answers of those that do not."""

import numpy as np
import pytest
from scipy import special, stats

import fgdsl

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 6))
GAPPY = np.where(np.arange(6) == 2, np.nan, Y)
B = "b ~ Normal(0.2, var=2); "
H = "h[0] ~ Normal(0, var=1); h[t] ~ Normal(0.9 * h[t-1], var=0.2); "


def infer(text, data, **options):
    return fgdsl.parse(text).infer(data, **options)


def assert_same(one, other, name, within=1e-5):
    assert one.log_evidence == pytest.approx(other.log_evidence, abs=within)
    assert one[name].mean == pytest.approx(other[name].mean, abs=within)
    assert one[name].var == pytest.approx(other[name].var, abs=within)


@pytest.mark.parametrize("query", [None, ["b"]])
@pytest.mark.parametrize("y", [Y, GAPPY])
@pytest.mark.parametrize(
    ("named", "plain"),
    [
        ("e[i] ~ Normal(1, sd=2); y[i] = b * x[i] - 3 * e[i]", "y[i] ~ Normal(b * x[i] - 3, sd=6)"),
        ("e[i] ~ Normal(0, precision=2); y[i] = (b + e[i]) * x[i]", "y[i] ~ Normal(b * x[i], var=x[i]^2 / 2)"),
        ("e[i] ~ Laplace(loc=0, scale=1); y[i] = b * x[i] - 2 * e[i]", "y[i] ~ Laplace(loc=b * x[i], scale=2)"),
    ],
)
def test_noise_may_be_a_variable(named, plain, y, query):
    data = {"x": X, "y": y}
    assert_same(infer(B + named, data, query=query), infer(B + plain, data), "b", 1e-4)


def test_named_noise_follows_from_the_data_and_keeps_its_prior_where_it_has_no_effect():
    scale = np.array([1, 0, 2, 1, 3, 1])
    post = infer(B + "e[i] ~ Normal(1, var=3); y[i] = b + c[i] * e[i]", {"c": scale, "y": GAPPY})
    idle = np.isnan(GAPPY) | (scale == 0)
    assert post.exact and post["b"].mean == pytest.approx(Y[1])
    assert post["e"].mean == pytest.approx(np.where(idle, 1, (Y - Y[1]) / np.maximum(scale, 1)))
    assert post["e"].var == pytest.approx(3.0 * idle)


def test_the_noise_of_a_step_with_no_equation_keeps_its_prior():
    post = infer(B + "e[t] ~ Normal(1, var=3); y[t] = b * y[t-1] + e[t]", {"y": Y})
    assert post["e"].mean == pytest.approx([1, *(Y[1:] - post["b"].mean * Y[:-1])])
    assert post["e"].var == pytest.approx([3, *(post["b"].var * Y[:-1] ** 2)])


@pytest.mark.parametrize(
    "text",
    [
        "e[t] ~ Normal(0, var=1); y[t] = exp(h[t] / 2) * e[t]",
        "e[n] ~ Normal(0, var=1); y[t] = exp(h[t] / 2) * e[t]; large[t] = e[t] > 2",
        "e[t] ~ Normal(0, var=1); y = exp(h / 2) * e",
    ],
)
def test_an_unknown_may_scale_named_noise(text):
    post = infer(H + text, {"y": Y})
    assert_same(post, infer(H + "y[t] ~ Normal(0, var=exp(h[t]))", {"y": Y}), "h")
    assert post["e"].mean == pytest.approx(Y * np.exp(post["h"].var / 8 - post["h"].mean / 2))


def test_a_chain_with_named_noise_goes_on():
    post = infer(H + "e[t] ~ Normal(0, var=1); y[t] = exp(h[t] / 2) * e[t]", {"y": Y})
    assert post.predict({"t": 2})["h"].mean == pytest.approx(post["h"].mean[-1] * np.array([0.9, 0.81]))


@pytest.mark.parametrize("y", [Y, GAPPY])
def test_scaled_noise_may_have_a_name_and_more_noise(y):
    post = infer(H + "e[t] ~ Normal(0, var=1); shock[t] = exp(h[t] / 2) * e[t]; y[t] = 1 + shock[t]", {"y": y})
    assert_same(post, infer(H + "y[t] ~ Normal(1, var=exp(h[t]))", {"y": y}), "h")
    assert post["shock"].mean[3:] == pytest.approx(y[3:] - 1)
    post = infer(H + "e[t] ~ Normal(0, var=1); y[t] ~ Normal(exp(h[t] / 2) * e[t], var=0.5)", {"y": y})
    assert_same(post, infer(H + "y[t] ~ Normal(0, var=exp(h[t]) + 0.5)", {"y": y}), "h")
    h = stats.norm(post["h"].mean[0], post["h"].sd[0])
    expected = h.expect(lambda h: y[0] * np.exp(h / 2) / (np.exp(h) + 0.5), lb=-20, ub=20)
    assert post["e"].mean[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("rate", ["time[i] * exp(b * x[i])", "ifelse(time[i], exp(b * x[i]), 0)"])
def test_a_row_with_no_exposure_says_nothing(rate):
    post = infer(B + f"y[i] ~ Poisson({rate})", {"time": [1, 0, 1], "x": X[:3], "y": [2, 0, 1]})
    assert_same(post, infer(B + "y[i] ~ Poisson(exp(b * x[i]))", {"x": X[[0, 2]], "y": [2, 1]}), "b")


def test_draws_of_named_noise_meet_their_equation():
    text = "c[i] ~ Bernoulli(0.4); e[i] ~ Normal(0, var=1); y[i] = 2 * c[i] + e[i]"
    draws = infer(text, {"y": Y}).sample(20, rng=0)
    assert 2 * draws["c"] + draws["e"] == pytest.approx(np.tile(Y, (20, 1)))


def test_the_terms_of_a_folded_projection_have_their_exact_moments():
    """With one row, EP's moments are those of a truncated joint Gaussian."""
    text = B + "e[i] ~ Normal(1, var=3); f[i] ~ Normal(0, var=1); u[i] = b + 2 * e[i] - f[i]; y[i] = u[i] > 0"
    post, sd = infer(text, {"y": [False]}), np.sqrt(15)
    u = stats.truncnorm(-np.inf, -2.2 / sd, 2.2, sd)
    for name, mean, var, cov in ("u", 2.2, 15, 15), ("e", 1, 3, 6), ("f", 0, 1, -1), ("b", 0.2, 2, 2):
        assert post[name].mean == pytest.approx(mean + cov / 15 * (u.mean() - 2.2), abs=1e-5)
        assert post[name].var == pytest.approx(var + (cov / 15) ** 2 * (u.var() - 15), abs=1e-5)


@pytest.mark.parametrize("query", [None, ["b"]])
@pytest.mark.parametrize(
    "named",
    [
        "u[i] ~ Normal(b * x[i], var=1); z[i] = u[i] > 0; y[i] ~ Flip(z[i], 0.1)",
        "z[i] ~ Probit(b * x[i]); wrong[i] ~ Bernoulli(0.1); y[i] = xor(z[i], wrong[i])",
        "u[i] ~ Normal(b * x[i], var=0.5); v[i] ~ Normal(0, var=0.5); y[i] ~ Flip(u[i] > v[i], 0.1)",
    ],
)
def test_a_label_may_be_spelled_out(named, query):
    data = {"x": X, "y": np.where(np.isnan(GAPPY), None, Y > 0)}
    plain = infer(B + "z[i] ~ Probit(b * x[i]); y[i] ~ Flip(z[i], 0.1)", data)
    assert_same(infer(B + named, data, query=query), plain, "b")


@pytest.mark.parametrize("chance", ["1 / (1 + exp(-b * x[i]))", "exp(b * x[i]) / (exp(b * x[i]) + 1)"])
def test_a_logistic_curve_may_be_written_out(chance):
    data = {"x": 500 * X, "y": np.where(np.isnan(GAPPY), None, Y > 0)}
    post, plain = infer(B + f"y[i] ~ Bernoulli({chance})", data), infer(B + "y[i] ~ Logit(b * x[i])", data)
    assert_same(post, plain, "b")
    assert_same(post, plain, "y")


def test_a_constraint_may_read_a_named_truth_value():
    bits, data = "b[n] ~ Logit(x[n]); ", {"x": X, "H": [[0, 1, 2], [2, 3, 4, 5]]}
    post = infer(bits + "odd[c] = xor(b[H[c]]); constrain not odd[c]", data)
    assert_same(post, infer(bits + "constrain xor(b[H[c]]) == 0", data), "b")
    assert post["odd"].probs.tolist() == [[1, 0], [1, 0]]


@pytest.mark.parametrize("factor", ["exp(x[i])^s[i]", "ifelse(s[i], exp(x[i]), 1)"])
def test_exponentials_stay_in_logs(factor):
    post = infer(f"s[i] in {{0, 1}}; factor {factor}", {"x": [-2000, 1, 2000]})
    assert post["s"].mean == pytest.approx(special.expit([-2000, 1, 2000]))


def test_an_energy_may_add_up_named_terms():
    spins = "s[k] ~ Logit(x[k]); "
    post = infer(
        spins + "cut[e] = s[a[e]] != s[b[e]]; factor exp(-sum(cut))", data := {"x": X, "a": [0, 1], "b": [1, 4]}
    )
    assert_same(post, infer(spins + "factor exp(-(s[a[e]] != s[b[e]]))", data), "s")
    post = infer(spins + "cut[e] = 2 * (s[a[e]] != s[b[e]]); factor exp(-sum(cut) / 2)", data)
    assert_same(post, infer(spins + "factor exp(-(s[a[e]] != s[b[e]]))", data), "s")


def test_a_prediction_may_read_what_the_query_left_out():
    text = B + "u[j] ~ Normal(b, var=1); y[j] ~ Probit(u[j]); new[i] ~ Normal(u[group[i]], var=1)"
    whole, part = (infer(text, {"y": Y > 0, "group": [0]}, query=query) for query in (None, ["b"]))
    assert part.predict({"group": [1]})["new"].mean == pytest.approx(whole["u"].mean[1:2], abs=1e-5)
