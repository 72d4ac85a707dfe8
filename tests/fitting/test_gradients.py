"""Whole models' gradient messages against finite differences of their evidence."""

import numpy as np
import pytest

import fgdsl
from fgdsl.fitting import ascent, optimiser

RNG = np.random.default_rng(0)
X, Y, G = RNG.normal(size=(20, 2)), RNG.normal(size=(20, 2)), RNG.integers(4, size=20)
GAPS = np.where(RNG.random(Y.shape) < 0.3, np.nan, Y)
MATRIX, TABLE = np.array([[0.9, 0.2], [0.2, 0.5]]), np.array([[0.7, 0.3], [0.4, 0.6]])
STATES = "s[0] ~ Categorical(p); s[t] ~ Categorical(A[s[t-1]]);"
VECTORS = "x[0] ~ Normal(m, V); x[t] ~ Normal(A @ x[t-1] + b, Q);"
CHAIN = {"m": [1, 0], "V": MATRIX, "A": TABLE, "b": [0.1, 0.2], "Q": MATRIX}
SQUARES = (X[:, :1] - X[:, 0]) ** 2
WEIGHTS = "beta ~ Normal(m, V);"

# The text, the fixed data, and the learned inputs.
CASES = {
    "symbols": (STATES + "y[t] ~ Categorical(B[s[t]])", {"y": G % 2}, {"p": [0.2, 0.8], "A": TABLE, "B": TABLE}),
    "counts": (STATES + "y[t] ~ Poisson(exp(w * s[t]) * r)", {"y": G, "p": [0.2, 0.8]}, {"A": TABLE, "w": 1, "r": 2}),
    "mixture": (
        "c[i] ~ Categorical(w); y[i] ~ Normal(mu[c[i]], precision=W[c[i]])",
        {"y": GAPS},
        {"w": [0.3, 0.7], "mu": MATRIX, "W": [MATRIX, 2 * MATRIX]},
    ),
    "state space": (VECTORS + "y[t] ~ Normal(C @ x[t], R)", {"y": GAPS}, CHAIN | {"C": TABLE, "R": MATRIX}),
    "diagonal noise": (VECTORS + "y[t] ~ Normal(c * x[t], sd=r)", CHAIN | {"y": GAPS}, {"c": [1, 2], "r": [1, 0.5]}),
    "shared scale": (
        "x[0] ~ Normal(0, var=q / (1 - a^2)); x[t] ~ Normal(a * x[t-1], var=q); y[t] ~ Normal(x[t], var=q * k)",
        {"y": GAPS[:, 0]},
        {"a": 0.5, "q": 2, "k": 0.3},
    ),
    "groups": (
        "u[j] ~ Normal(0, G); y[i] ~ Normal(dot(x[i], w + u[g[i]]), precision=tau[g[i]])",
        {"x": X, "y": Y[:, 0], "g": G},
        {"G": MATRIX, "w": [1, 2], "tau": [1, 2, 3, 4]},
    ),
    "kernel": (
        "f ~ Normal(0, h * exp(-d / ell)); y[i] ~ Probit(f[i])",
        {"d": np.abs(X[:, :1] - X[:, 0]), "y": G > 1},
        {"h": 2, "ell": 0.7},
    ),
    "flips": (
        WEIGHTS + "z[i] ~ Probit(k * dot(x[i], beta) + c); y[i] ~ Flip(z[i], alpha)",
        {"x": X, "y": X[:, 0] + Y[:, 0] > 0},
        {"m": [1, 0], "V": MATRIX, "k": 0.7, "c": 0.2, "alpha": 0.1},
    ),
    "beside beliefs": (
        "tau[j] ~ Gamma(shape=a, rate=b); u[j] ~ Normal(m, var=v); y[i] ~ Normal(u[g[i]], precision=k * tau[g[i]])",
        {"y": Y[:, 0], "g": G},
        {"a": 2, "b": 3, "m": 0.5, "v": 2, "k": 1.5},
    ),
    "singular kernel": (
        "f ~ Normal(m, h * exp(-d / ell^2)); y[i] ~ Normal(f[i], var=r)",
        {"d": SQUARES, "y": GAPS[:, 0]},
        {"m": 0.3, "h": 2, "ell": 2, "r": 0.5},
    ),
    "singular kernel behind sites": (
        "f ~ Normal(0, h * exp(-d / ell^2)); g[i] ~ Normal(2 * f[i], var=v); z[i] ~ Normal(g[i], var=1);"
        "y[i] ~ Probit(g[i] - f[i])",
        {"d": SQUARES, "y": G > 1, "z": Y[:, 0]},
        {"h": 2, "ell": 2, "v": 0.4},
    ),
    "singular effects": (
        "u[j] ~ Normal(0, G); y[i] ~ Normal(dot(x[i], u[g[i]]), var=1)",
        {"x": X, "y": Y[:, 0], "g": G},
        {"G": [[1, 2], [2, 4]]},
    ),
    "noise before a threshold": (
        WEIGHTS + "d[i] ~ Normal(dot(x[i], beta), var=r[g[i]]); y[i] = d[i] > 0",
        {"x": X, "y": X[:, 0] + Y[:, 0] > 0, "g": G, "m": [1, 0], "V": MATRIX},
        {"r": [1, 2, 0.5, 1]},
    ),
    "censored": (
        WEIGHTS + "d[i] ~ Normal(c + k * dot(x[i], beta), sd=s); y[i] = ifelse(d[i] > 0, 2 * d[i], 0)",
        {"x": X, "y": GAPS[:, 0].clip(0), "m": [1, 0], "V": MATRIX},
        {"c": 0.3, "k": 0.8, "s": 1.5},
    ),
    "cut points": (
        WEIGHTS + "d[i] ~ Normal(dot(x[i], beta), var=1); y[i] = sum(d[i] > c)",
        {"x": X, "y": np.where(np.isnan(GAPS[:, 0]), np.nan, G), "m": [1, 0], "V": MATRIX},
        {"c": [-1, 0.2, 1]},
    ),
    "margin": (
        WEIGHTS + "d[i] ~ Normal(dot(x[i], beta), var=1); y[i] = sum(d[i] > [-w[g[i]], w[g[i]]])",
        {"x": X, "y": np.arange(20) % 3, "g": G, "m": [1, 0], "V": MATRIX},
        {"w": [0.5, 1, 0.7, 0.8]},
    ),
    "heavy tails": (
        WEIGHTS + "y[i] ~ StudentT(df=nu, loc=dot(x[i], beta), scale=s[g[i]])",
        {"x": X, "y": GAPS[:, 0], "g": G, "m": [1, 0], "V": MATRIX},
        {"nu": 4, "s": [1, 2, 0.7, 1]},
    ),
    "kink": (
        WEIGHTS + "y[i] ~ Laplace(loc=dot(x[i], beta), scale=s)",
        {"x": X, "y": Y[:, 0], "m": [1, 0], "V": MATRIX},
        {"s": 0.7},
    ),
    "grid": (
        "tau ~ Gamma(shape=4, rate=b); u[j] ~ Normal(m, sd=tau); y[i] ~ Normal(u[g[i]], var=r)",
        {"y": Y[:, 0], "g": G},
        {"b": 3, "m": 0.5, "r": 2},
    ),
    "enumerated": (
        "on[j] ~ Bernoulli(p); w[j] ~ Normal(m, var=1); y[i] ~ Normal(a * dot(x[i], on * w), var=r)",
        {"x": X, "y": Y[:, 0]},
        {"p": 0.4, "m": 0.5, "a": 0.6, "r": 1.5},
    ),
}


class _Checked(Exception):
    pass


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name, monkeypatch):
    text, data, starts = CASES[name]

    def check(search, *_):
        z = np.random.default_rng(0).normal(scale=0.05, size=search.ends[-1])
        with monkeypatch.context() as patch:
            patch.setattr(search, "_difference", None)  # all must come from messages
            _, gradient = search._loss(z)
        differences = [
            (search._trial(z - step)[0].objective - search._trial(z + step)[0].objective) / 2e-3
            for step in 1e-3 * np.eye(len(z))
        ]
        assert np.abs(gradient).max() > 0.01
        np.testing.assert_allclose(gradient, differences, atol=1e-4)
        raise _Checked

    monkeypatch.setattr(optimiser.Search, "run", check)
    monkeypatch.setattr(ascent, "climb", lambda sweep, learn, climb=ascent.climb: () if learn else climb(sweep, learn))
    monkeypatch.setattr("fgdsl.fitting.fit.STARTS", 0)
    with pytest.raises(_Checked):
        fgdsl.parse(text).infer(data | starts, learn=list(starts), tol=1e-9)
