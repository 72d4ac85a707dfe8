"""Each benchmarked model as other users would write it. The answers must agree, and the times be within 2 times."""

import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from timing import MODELS, Row, best

import fgdsl

sys.path.append(str(MODELS.parent / "tests"))
import examples_discrete as discrete
import examples_gaussian as gaussian
import examples_learning as learning
import examples_sequential as sequential


class Spelling(NamedTuple):
    """A text, the data that it takes besides the original's, and how to read the original's answer from its result."""

    title: str
    text: str
    data: dict = {}  # noqa: RUF012
    read: Callable | None = None
    options: dict = {}  # noqa: RUF012


def race(job, original, data, name, spellings, within=1e-5, read=None, **options):
    """`original` is a text, or the name of a shipped model. By default the answer is the mean of `name`."""

    def timed(spelling):
        given = {key: value for key, value in (data | spelling.data).items() if value is not None}
        program = fgdsl.parse(spelling.text).compile(given, **{"query": [name], **options, **spelling.options})
        answer = spelling.read or read or (lambda post: post[name].mean)
        with warnings.catch_warnings(action="ignore", category=fgdsl.ConvergenceWarning):
            return best(lambda: np.ravel(answer(program.run(given))), 0.3)

    first, expected = timed(Spelling("", (MODELS / f"{original}.fg").read_text() if "~" not in original else original))
    for spelling in spellings:
        seconds, found = timed(spelling)
        gap = np.abs(found - expected).max()
        assert gap <= within, (job, spelling.title, gap)
        yield Row(f"{job}: {spelling.title}", seconds, "first spelling", first, 0.5, f"within {gap:.0e}")


def seeded():
    return np.random.default_rng(0)


def design(rows=100_000, weights=10):
    rng = seeded()
    x = rng.normal(size=(rows, weights))
    return rng, {"x": x, "S": 25.0}, x @ rng.normal(size=weights) / np.sqrt(weights)


def stacked(*names):
    """For a spelling with scalars in place of a vector."""
    return {"read": lambda post: np.stack([post[name].mean for name in names], -1), "options": {"query": names}}


BETA = "beta ~ Normal(0, S); "


def probit():
    rng, data, u = design()
    data["z"] = rng.normal(u) > 0
    latent = BETA + "u[i] ~ Normal(x[i] @ beta, var=1); "
    spellings = [
        Spelling("a latent Normal and a threshold", latent + "z[i] = u[i] > 0"),
        Spelling("whole vectors", BETA + "eta = x @ beta; z ~ Probit(eta)"),
        Spelling("weights one by one", "beta[k] ~ Normal(0, sd=5); z[i] ~ Probit(sum(x[i, :] * beta[:]))"),
        Spelling("a constraint", latent + "constrain sign[i] * u[i] > 0", {"sign": 2.0 * data["z"] - 1, "z": None}),
    ]
    yield from race("probit", "probit", data, "beta", spellings)


def corrupted_labels():
    rng, data, u = design()
    data |= {"y": (rng.normal(u) > 0) ^ (rng.random(len(u)) < 0.2), "alpha": 0.2}
    label = BETA + "z[i] ~ Probit(dot(x[i], beta)); "
    latent = BETA + "u[i] ~ Normal(x[i] @ beta, sd=1); "
    spellings = [
        Spelling("a Bernoulli", label + "y[i] ~ Bernoulli(ifelse(z[i], 1 - alpha, alpha))"),
        Spelling("a latent Normal", latent + "y[i] ~ Flip(u[i] > 0, alpha)"),
        Spelling("a latent Normal and a label", latent + "z[i] = u[i] > 0; y[i] ~ Flip(z[i], alpha)"),
        Spelling("a variable for the error", label + "wrong[i] ~ Bernoulli(alpha); y[i] = xor(z[i], wrong[i])"),
    ]
    yield from race("corrupted labels", "corrupted_labels", data, "beta", spellings)


def logistic():
    rng, data, u = design()
    data["y"] = rng.logistic(u) > 0
    spellings = [
        Spelling("a Bernoulli", BETA + "p[i] = 1 / (1 + exp(-dot(x[i], beta))); y[i] ~ Bernoulli(p[i])"),
        Spelling("odds", BETA + "odds[i] = exp(x[i] @ beta); y[i] ~ Bernoulli(odds[i] / (1 + odds[i]))"),
        Spelling("a Binomial", BETA + "y[i] ~ Binomial(1, 1 / (1 + exp(-x[i] @ beta)))"),
        Spelling(
            "a separate first weight",
            "a ~ Normal(0, S); beta ~ Normal(0, S); y[i] ~ Logit(a * first[i] + dot(x[i], beta))",
            {"first": data["x"][:, 0].copy(), "x": data["x"][:, 1:].copy()},
            lambda post: np.append(post["a"].mean, post["beta"].mean),
            {"query": ["a", "beta"]},
        ),
    ]
    yield from race("logistic regression", "logistic_regression", data, "beta", spellings)


def poisson():
    rng, data, u = design()
    data["y"] = rng.poisson(np.exp(u))
    spellings = [
        Spelling("a vector of rates", BETA + "rate = exp(x @ beta); y[i] ~ Poisson(rate[i])"),
        Spelling("an exposure", BETA + "y[i] ~ Poisson(time[i] * exp(x[i] @ beta))", {"time": np.ones(len(u))}),
        Spelling("a factor", BETA + "eta[i] = dot(x[i], beta); factor exp(y[i] * eta[i] - exp(eta[i]))"),
    ]
    yield from race("Poisson regression", "poisson_regression", data, "beta", spellings)


def gp_classification():
    rng = seeded()
    x = rng.uniform(-3, 3, 500)
    data = {"K": 2 * np.exp(-(np.subtract.outer(x, x) ** 2) / 2), "y": rng.normal(2 * np.sin(2 * x)) > 0}
    kernel = "K[i, j] = 2 * exp(-(x[i] - x[j])^2 / 2); f ~ Normal(0, K); y[i] ~ Probit(f[i])"
    spellings = [
        Spelling("a latent Normal", "f ~ Normal(0, K); g[i] ~ Normal(f[i], var=1); y[i] = g[i] > 0"),
        Spelling("the kernel in the model", kernel, {"x": x, "K": None}),
        Spelling("a table of rows", "f ~ Normal(0, K); y[n] ~ Probit(f[row[n]])", {"row": np.arange(len(x))}),
    ]
    yield from race("GP classification", "gp_classification", data, "f", spellings)


CHAIN = "s[0] ~ Categorical(p0); s[t] ~ Categorical(A[s[t-1]]); "
FORWARD = "s[0] ~ Categorical(p0); s[t+1] ~ Categorical(A[s[t], :]); "


def hmm():
    data = discrete.hmm(seeded(), 200_000, 8, symbols=16)
    factors = "s[t] in 0:8; factor p0[s[0]]; factor A[s[t-1], s[t]]; factor B[s[t], y[t]]"
    spellings = [
        Spelling("t+1", FORWARD + "y[t] ~ Categorical(B[s[t], :])"),
        Spelling("factors", factors),
        Spelling("a long table", CHAIN + "y[n] ~ Categorical(B[s[step[n]]])", {"step": np.arange(200_000)}),
        Spelling("columns", CHAIN + "y[t] ~ Categorical(B[:, s[t]])", {"B": data["B"].T}),
    ]
    yield from race("HMM", "hmm", data, "s", spellings, 1e-9, lambda post: post["s"].probs)
    best_path = {"read": lambda mode: mode.log_joint, "task": "most_probable"}
    yield from race("Viterbi", "hmm", data, "s", spellings, 1e-5, **best_path)


def gaussian_hmm():
    data = discrete.hmm_gaussian(seeded(), 100_000, 16)
    sd = {"sigma": np.sqrt(data["v"])}
    spellings = [
        Spelling("named levels and sd", FORWARD + "m[t] = mu[s[t]]; y[t] ~ Normal(m[t], sd=sigma[s[t]])", sd),
        Spelling("a factor", CHAIN + "factor exp(-(y[t] - mu[s[t]])^2 / (2 * v[s[t]])) / sqrt(v[s[t]])"),
    ]
    yield from race("Gaussian HMM", "hmm_gaussian", data, "s", spellings, 1e-9, lambda post: post["s"].probs)


def ldpc():
    data = discrete.ldpc(seeded(), 50 * 2000, 2000, 10**-0.2)
    bits = np.ravel(data["H"])
    matrix = sparse.csr_matrix((np.ones(len(bits), np.uint8), (np.arange(len(bits)) // 6, bits)))
    code = "bit[f, n] in {0, 1}; constrain xor(bit[f, H[c]]) == 0; "
    uniform = "bit[f, n] ~ Bernoulli(0.5); parity[f, c] = xor(bit[f, H[c]]); constrain parity[f, c] == 0; "
    negated = "bit[f, n] in {0, 1}; constrain not xor(bit[f, H[c]]); "
    spellings = [
        Spelling(
            "log-likelihood ratios",
            code + "factor exp(-llr[f, n] * bit[f, n])",
            {"llr": 2 * data["y"] / data["noise"], "y": None},
        ),
        Spelling("named parities", uniform + "y[f, n] ~ Normal(1 - 2 * bit[f, n], var=noise)"),
        Spelling(
            "named symbols", negated + "x[f, n] = ifelse(bit[f, n], -1, 1); y[f, n] ~ Normal(x[f, n], sd=sqrt(noise))"
        ),
    ]
    decoded = {"read": lambda post: 1 * (post["bit"].probs[..., 1] > 0.5), "max_iterations": 50}
    yield from race("LDPC", "ldpc", data | {"H": matrix}, "bit", spellings, 0, **decoded)


def ising():
    data = discrete.ising(seeded(), 100 * 100)
    spins = "s[k] in {-1, 1}; factor exp(-h[k] / 2 * s[k]); factor exp(J[e] / 2 * s[left[e]] * s[right[e]])"
    unequal = "s[k] ~ Logit(-h[k]); factor ifelse(s[left[e]] == s[right[e]], 1, exp(-J[e]))"
    energy = "s[k] in {0, 1}; cut[e] = J[e] * (s[left[e]] != s[right[e]]); factor exp(-dot(h, s) - sum(cut))"
    spellings = [Spelling("spins", spins), Spelling("a prior and a choice", unequal), Spelling("one energy", energy)]
    yield from race(
        "Ising", "ising", data, "s", spellings, read=lambda post: post["s"].probs, tol=0, max_iterations=100
    )


def network():
    """A ladder of 30 binary nodes, each with two parents, and 1,000 rows of evidence."""
    rng, count = seeded(), 30
    data = {f"p{n}": rng.uniform(0.1, 0.9, (2, 2)) for n in range(2, count)}
    tables = {name: np.stack([1 - p, p], -1) for name, p in data.items()}
    data |= {f"v{n}": rng.integers(2, size=1000) for n in range(4, count, 5)}

    def text(form):
        nodes = (form.format(v=f"v{n}[i]", p=f"p{n}", a=f"v{n - 1}[i]", b=f"v{n - 2}[i]") for n in range(2, count))
        return "; ".join(["v0[i] ~ Bernoulli(0.3); v1[i] ~ Bernoulli(0.6)", *nodes])

    choices = "{v} ~ Bernoulli(ifelse({a}, ifelse({b}, {p}[1, 1], {p}[1, 0]), ifelse({b}, {p}[0, 1], {p}[0, 0])))"
    spellings = [
        Spelling("Categorical", text("{v} ~ Categorical({p}[{a}, {b}])"), tables),
        Spelling("factors", text("{v} in {{0, 1}}; factor {p}[{a}, {b}, {v}]"), tables),
        Spelling("ifelse", text(choices)),
    ]
    yield from race("network", text("{v} ~ Bernoulli({p}[{a}, {b}])"), data, "v12", spellings, 1e-9, query=None)


def affinity_propagation():
    data = {"S": discrete.similarities(discrete.clusters(seeded(), 300, 10)[0])}
    one = "e[i, j] in {0, 1}; constrain sum(e[i, :]) == 1; "
    spellings = [
        Spelling("logic", one + "factor exp(S[i, j])^e[i, j]; constrain e[j, j] or not e[i, j]"),
        Spelling("a score for each row", one + "factor exp(dot(S[i], e[i])); constrain e[j, j] >= e[i, j]"),
        Spelling("a choice", one + "factor ifelse(e[i, j], exp(S[i, j]), 1); constrain e[i, j] - e[j, j] <= 0"),
    ]
    exemplars = {"read": lambda mode: 1 * mode["e"].diagonal(), "task": "most_probable"}
    yield from race("affinity propagation", "affinity_propagation", data, "e", spellings, 0, **exemplars)


def local_level():
    data = gaussian.local_level(seeded(), 200_000)
    step = np.flatnonzero(~np.isnan(data["y"]))
    start, seen = "x[0] ~ Normal(0, var=v0); ", "; y[t] ~ Normal(x[t], var=r)"
    table = {"step": step, "y": data["y"][step], "t": 200_000}
    spellings = [
        Spelling("noise as an input", start + "u[t] ~ Normal(0, var=q); x[t] = x[t-1] + u[t]" + seen),
        Spelling("t+1 and sd", start + "x[t+1] ~ Normal(x[t], sd=sqrt(q))" + seen),
        Spelling("a long table", start + "x[t] ~ Normal(x[t-1], var=q); y[n] ~ Normal(x[step[n]], var=r)", table),
        Spelling(
            "factors", "x[t] in Real; factor exp(-x[0]^2 / (2 * v0)); factor exp(-(x[t] - x[t-1])^2 / (2 * q))" + seen
        ),
        Spelling(
            "errors as variables", start + "x[t] ~ Normal(x[t-1], var=q); e[t] ~ Normal(0, var=r); y[t] = x[t] + e[t]"
        ),
    ]
    yield from race("local level", "local_level", data, "x", spellings, 1e-8)


def state_space():
    start = "x[0] ~ Normal(m0, V0); "
    spellings = [
        Spelling(
            "noise as an input", start + "u[t] ~ Normal(0, Q); x[t] = A @ x[t-1] + u[t]; y[t] ~ Normal(C @ x[t], R)"
        ),
        Spelling(
            "t+1 and a named output", start + "x[t+1] ~ Normal(A @ x[t], Q); z[t] = C @ x[t]; y[t] ~ Normal(z[t], R)"
        ),
        Spelling(
            "the textbook's equations",
            start + "w[t] ~ Normal(0, Q); v[t] ~ Normal(0, R); x[t+1] = A @ x[t] + w[t]; y[t] = C @ x[t] + v[t]",
        ),
    ]
    yield from race("state 4", "kalman", gaussian.kalman(seeded(), 50_000), "x", spellings, 1e-7)
    yield from race("state 16", "kalman", gaussian.kalman(seeded(), 5000, 16, 8), "x", spellings, 1e-7)


def trueskill():
    data, skill = gaussian.trueskill(seeded(), 50_000), "skill[p] ~ Normal(0, var=1); "
    performances = "a[g] ~ Normal(skill[winner[g]], var=1); b[g] ~ Normal(skill[loser[g]], var=1); "
    won = {"won": np.ones(50_000, bool)}
    spellings = [
        Spelling("a probit", skill + "won[g] ~ Probit((skill[winner[g]] - skill[loser[g]]) / sqrt(2))", won),
        Spelling("two performances", skill + performances + "constrain a[g] > b[g]"),
        Spelling(
            "luck", skill + "luck[g] ~ Normal(0, var=2); won[g] = skill[winner[g]] + luck[g] > skill[loser[g]]", won
        ),
    ]
    yield from race("factorised TrueSkill", "trueskill", data, "skill", spellings, factorize=["skill"])


def binary_time_series():
    start = "x[0] ~ Normal(0, var=1); "
    inputs = start + "w[t] ~ Normal(0, var=0.1); x[t] = 0.95 * x[t-1] + w[t]; z[t] ~ Probit(x[t]); "
    latent = start + "x[t+1] ~ Normal(0.95 * x[t], var=0.1); u[t] ~ Normal(x[t], var=1); "
    spellings = [
        Spelling("noise as an input", inputs + "y[t] ~ Bernoulli([0.05, 0.95][z[t]])"),
        Spelling("a latent Normal", latent + "y[t] ~ Flip(u[t] > 0, 0.05)"),
    ]
    data = gaussian.binary_time_series(seeded(), 50_000)
    yield from race("binary time series", "binary_time_series", data, "x", spellings, 1e-4)


def field():
    data = gaussian.gaussian_field(seeded(), 100 * 100)
    zeros = {"gap": np.zeros(len(data["left"]))}
    grid = """x[i, j] in Real; y[i, j] ~ Normal(x[i, j], var=r)
        factor exp(-J / 2 * (x[i, j] - x[i-1, j])^2); factor exp(-J / 2 * (x[i, j] - x[i, j-1])^2)"""
    nodes = "x[k] in Real; y[k] ~ Normal(x[k], var=r); "
    spellings = [
        Spelling("a grid", grid, {"y": data["y"].reshape(100, 100), "left": None, "right": None}),
        Spelling("observed differences", nodes + "gap[e] ~ Normal(x[left[e]] - x[right[e]], precision=J)", zeros),
        Spelling("one energy", nodes + "d[e] = x[left[e]] - x[right[e]]; factor exp(-J * dot(d, d) / 2)"),
    ]
    yield from race("field", "gaussian_field", data, "x", spellings, 1e-8)


def mixture():
    data = learning.bayesian_mixture(seeded(), 50_000, 5, radius=5.0)
    priors = "index k < K; w ~ Dirichlet(ones(K)); W[k] ~ Wishart(df=nu, scale=W0); c[i] ~ Categorical(w); "
    named = "mu[k] ~ Normal(m0, V0); centre[i] = mu[c[i]]; P[i] = W[c[i]]; y[i] ~ Normal(centre[i], precision=P[i])"
    scalars = "mu[k, d] ~ Normal(0, var=250); y[i, :] ~ Normal(mu[c[i], :], precision=W[c[i]])"
    spellings = [Spelling("named centres", priors + named), Spelling("coordinates one by one", priors + scalars)]
    centres = {"read": lambda post: np.sort(post["mu"].mean, axis=0), "tol": 0, "max_iterations": 20}
    yield from race("variational mixture", "bayesian_mixture", data, "mu", spellings, 1e-3, **centres)


def evidence(post):
    return post.log_evidence


def baum_welch():
    rng = seeded()
    y = rng.normal(2.0 * learning.states(rng, 50_000, learning.sticky(4, 0.9)))
    data = {
        "y": y,
        "p0": np.ones(4) / 4,
        "A": learning.sticky(4, 0.7),
        "mu": np.linspace(1, 5, 4),
        "v": np.full(4, 2.0),
    }
    spellings = [
        Spelling("t+1 and sd", FORWARD + "y[t] ~ Normal(mu[s[t]], sd=v[s[t]])", {"v": np.sqrt(data["v"])}),
        Spelling(
            "named levels", CHAIN + "m[t] = mu[s[t]]; y[t] ~ Normal(m[t], precision=v[s[t]])", {"v": 1 / data["v"]}
        ),
        Spelling("a squared sd", CHAIN + "y[t] ~ Normal(mu[s[t]], var=v[s[t]]^2)", {"v": np.sqrt(data["v"])}),
    ]
    yield from race("Baum-Welch", "hmm_gaussian", data, "s", spellings, 1e-2, evidence, learn=["p0", "A", "mu", "v"])


def seasonal_fit():
    data = gaussian.seasonal(seeded(), 2000)
    data = {"y": data["y"] + data["price"], "q": 2.0, "qs": 2.0, "r": 2.0}
    data["y"] += np.resize(seeded().normal(0, 0.2, (2000 // 12 + 1, 12)).cumsum(axis=0), 2000)
    start = "level[0] ~ Normal(0, var=1e4); g[0:11] ~ Normal(0, var=1e4); "
    text = start + "level[t] ~ Normal(level[t-1], var=q); g[t] ~ Normal(-sum(g[t-11:t]), var=qs); "
    text += "y[t] ~ Normal(level[t] + g[t], var=r)"
    shocks = "a[t] ~ Normal(0, var=q); b[t] ~ Normal(0, var=qs); level[t] = level[t-1] + a[t]; "
    shocks += "g[t] = b[t] - sum(g[t-11:t]); signal[t] = level[t] + g[t]; y[t] ~ Normal(signal[t], var=r)"
    spellings = [
        Spelling("sd", text.replace("var=q", "sd=q").replace("var=r", "sd=r"), dict.fromkeys(["q", "qs", "r"], 2**0.5)),
        Spelling("noise as inputs", start + shocks),
        Spelling("lags written out", text.replace("sum(g[t-11:t])", " - ".join(f"g[t-{lag}]" for lag in range(1, 12)))),
    ]
    yield from race("seasonal fit", text, data, "level", spellings, 1e-2, evidence, learn=["q", "qs", "r"])


def filter_and_smoother(name, data, variable, spellings, within):
    yield from race(f"{name}, filter", name, data, variable, spellings, within, task="filter")
    yield from race(f"{name}, smoother", name, data, variable, spellings, within)


def pendulum():
    scalars = """angle[0] ~ Normal(1, var=0.02); speed[0] ~ Normal(0, var=0.02)
        angle[t] ~ Normal(angle[t-1] + dt * speed[t-1], sd=0.01)
        speed[t] ~ Normal(speed[t-1] - dt * 9.81 * sin(angle[t-1]), sd=0.05)
        y[t] ~ Normal(sin(angle[t]), var=r)"""
    slope = """x[0] ~ Normal(m0, V0); slope[t] = [x[t, 1], -9.81 * sin(x[t, 0])]
        x[t+1] ~ Normal(x[t] + dt * slope[t], Q); y[t] ~ Normal(sin(x[t, 0]), sd=sqrt(r))"""
    spellings = [Spelling("two scalars", scalars, **stacked("angle", "speed")), Spelling("a named slope", slope)]
    yield from filter_and_smoother("pendulum", sequential.pendulum(seeded(), 1000), "x", spellings, 1e-2)


def tracking():
    data = sequential.tracking(seeded(), 1000)
    position = """x[0] ~ Normal(m0, V0); x[t+1] ~ Normal(A @ x[t], Q); p[t] = x[t, 0:2]; d[t] = sqrt(dot(p[t], p[t]))
        range[t] ~ Normal(d[t], var=r); bearing[t] ~ Normal(p[t] / d[t], var=b)"""
    vector = """x[0] ~ Normal(m0, V0); x[t] ~ Normal(A @ x[t-1], Q); d[t] = (x[t, 0]^2 + x[t, 1]^2)^0.5
        y[t] ~ Normal([d[t], x[t, 0] / d[t], x[t, 1] / d[t]], [r, b, b])"""
    together = {"y": np.column_stack([data["range"], data["bearing"]]), "range": None, "bearing": None}
    spellings = [Spelling("a named position", position), Spelling("one observation", vector, together)]
    yield from filter_and_smoother("tracking", data, "x", spellings, 5e-2)


def stochastic_volatility():
    data, start = gaussian.stochastic_volatility(seeded(), 20_000), "h[0] ~ Normal(0, var=1); "
    shocks = "e[t] ~ Normal(0, var=1); h[t] = phi * h[t-1] + sqrt(q) * e[t]; y[t] ~ Normal(0, precision=exp(-h[t]))"
    product = "h[t] ~ Normal(phi * h[t-1], var=q); e[t] ~ Normal(0, var=1); y[t] = exp(h[t] / 2) * e[t]"
    spellings = [
        Spelling(
            "a named sd", start + "h[t+1] ~ Normal(phi * h[t], var=q); s[t] = exp(h[t] / 2); y[t] ~ Normal(0, sd=s[t])"
        ),
        Spelling("standard shocks", start + shocks),
        Spelling("a product", start + product),
    ]
    yield from race("stochastic volatility, EP", "stochastic_volatility", data, "h", spellings, 1e-4)
    particles = {"task": "filter", "messages": {"h": fgdsl.Particles(10_000)}}
    data["y"] = data["y"][:200]
    yield from race("stochastic volatility, particles", "stochastic_volatility", data, "h", spellings, 0.2, **particles)


def switching():
    start, seen = "s[0] ~ Categorical(p0); x[0] ~ Normal(0, var=1); ", "; y[t] ~ Normal(x[t], var=r)"
    forward = "s[t+1] ~ Categorical(P[s[t]]); x[t+1] ~ Normal(a[s[t+1]] * x[t], sd=sqrt(q[s[t+1]]))"
    choice = """s[t] ~ Categorical(P[s[t-1]])
        x[t] ~ Normal(ifelse(s[t] == 0, a[0] * x[t-1], a[1] * x[t-1]), var=ifelse(s[t] == 0, q[0], q[1]))"""
    spellings = [Spelling("t+1 and sd", start + forward + seen), Spelling("ifelse", start + choice + seen)]
    yield from filter_and_smoother("switching", sequential.switching(seeded(), 500), "x", spellings, 1e-6)


JOBS = [
    *(probit, corrupted_labels, logistic, poisson, gp_classification),
    *(hmm, gaussian_hmm, ldpc, ising, network, affinity_propagation),
    *(local_level, state_space, trueskill, binary_time_series, field),
    *(mixture, baum_welch, seasonal_fit, pendulum, tracking, stochastic_volatility, switching),
]
