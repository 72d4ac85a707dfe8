"""Kalman smoothers, ratings, sites on a long chain, and a field."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from timing import MODELS, Row, best

import fgdsl

sys.path.append(str(MODELS.parent / "tests"))
import examples_gaussian as examples


def load(name):
    return fgdsl.load(MODELS / f"{name}.fg")


def made(name, n, **sizes):
    return examples.EXAMPLES[name](np.random.default_rng(0), n, **sizes)


def timed(model, data, name, **options):
    """The time to the means, covariances and evidence of one variable, and the posterior."""
    program = model.compile(data, query=[name], **options)

    def run():
        post = program.run(data)
        assert post.converged and post[name].cov is not None
        return post

    return best(run, budget=1.0)


def agreement(post, mean, cov, log_evidence, limit):
    x = post["x"]
    errors = np.abs(x.mean.ravel() - mean.ravel()).max(), np.abs(x.cov.ravel() - cov.ravel()).max()
    error = max(*errors, abs(post.log_evidence / log_evidence - 1))
    assert error < limit, error
    return f"{error:.0e}"


def statsmodels_smoother(y, m0, V0, A, Q, C, R):
    from statsmodels.tsa.statespace import kalman_smoother as peer

    smoother = peer.KalmanSmoother(len(C), len(A), design=C, obs_cov=R, transition=A, state_cov=Q)
    smoother["selection"] = np.eye(len(A))
    smoother.initialize_known(m0, V0)
    smoother.bind(y)
    result = smoother.smooth(peer.SMOOTHER_STATE | peer.SMOOTHER_STATE_COV)
    return result.smoothed_state.T, result.smoothed_state_cov.T, result.llf


def dynamax_smoother(python, matrices):
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "data.npz"), Path(folder, "answer.npz")
        np.savez(files[0], **matrices)
        subprocess.run([python, Path(__file__).with_name("peer_dynamax_smoother.py"), *files], check=True)
        with np.load(files[1]) as answer:
            return float(answer["seconds"]), [answer[key] for key in ("mean", "cov", "log_evidence")]


def race(job, model, data, matrices, goal, dynamax_goal=None):
    seconds, post = timed(model, data, "x")
    peer_seconds, answer = best(lambda: statsmodels_smoother(**matrices), budget=1.0, warm=False)
    yield Row(job, seconds, "statsmodels", peer_seconds, goal, agreement(post, *answer, 1e-7))
    if dynamax_goal and (python := os.environ.get("FGDSL_JAX_PYTHON")):
        peer_seconds, theirs = dynamax_smoother(python, matrices)
        yield Row(job, seconds, "dynamax", peer_seconds, dynamax_goal, agreement(post, *theirs, 1e-5))


def level_as_matrices(data):
    matrices = {"V0": data["v0"], "A": 1.0, "Q": data["q"], "C": 1.0, "R": data["r"]}
    return {name: np.array([[value]]) for name, value in matrices.items()} | {
        "m0": np.zeros(1),
        "y": data["y"][:, None],
    }


def local_level():
    data = made("local_level", 1_000_000)
    job = "smoother, local level, T = 1e6"
    yield from race(job, load("local_level"), data, level_as_matrices(data), 25, 8)


def state_4():
    data = made("kalman", 100_000)
    yield from race("smoother, state 4, observation 2, T = 1e5", load("kalman"), data, data, 10, 5)


def state_16():
    data = made("kalman", 20_000, states=16, seen=8)
    job = "smoother, state 16, observation 8, T = 2e4"
    yield from race(job, load("kalman"), data, data, 3)


def short_series():
    data = made("local_level", 200)
    yield from race("smoother, local level, T = 200", load("local_level"), data, level_as_matrices(data), 1)
    data = made("kalman", 200)
    yield from race("smoother, state 4, observation 2, T = 200", load("kalman"), data, data, 1)


def kickscore_sweep(winner, loser):
    """Its unit probit noise is TrueSkill's variance of 2 once the skills are divided by √2."""
    import kickscore

    model, kernel = kickscore.BinaryModel(), kickscore.kernel.Constant(var=0.5)
    for player in range(max(winner.max(), loser.max()) + 1):
        model.add_item(player, kernel=kernel)
    for one, other in zip(winner.tolist(), loser.tolist(), strict=True):
        model.observe([one], [other], t=0.0)
    model.fit(max_iter=1)
    return np.sqrt(2) * np.array([item.scores[1][-1] for item in model.item.values()])


def trueskill():
    data, job = made("trueskill", 100_000), "factorised TrueSkill, 2,000 players, 100,000 games"
    seconds, post = timed(load("trueskill"), data, "skill", factorize=["skill"])
    kickscore_sweep(**made("trueskill", 50))
    peer_seconds, means = best(lambda: kickscore_sweep(**data), budget=0, warm=False)
    correlation = np.corrcoef(means, post["skill"].mean)[0, 1]
    assert correlation > 0.98
    yield Row(job, seconds, "kickscore, one sweep", peer_seconds, 25, f"correlation {correlation:.3f}")


def binary_time_series():
    seconds, post = timed(load("binary_time_series"), made("binary_time_series", 1_000_000), "x")
    yield Row("binary time series, T = 1e6", seconds, note=f"{post.iterations} sweeps")


def superlu_means(y, left, right, J, r):
    nodes = sparse.eye_array(len(y), format="csr")
    differences = nodes[left] - nodes[right]
    precision = J * differences.T @ differences + sparse.diags_array(~np.isnan(y) / r)
    return splu(precision.tocsc(), permc_spec="MMD_AT_PLUS_A").solve(np.nan_to_num(y) / r)


def field():
    data = made("gaussian_field", 200 * 200)
    seconds, post = timed(load("gaussian_field"), data, "x")
    peer_seconds, means = best(lambda: superlu_means(**data), budget=1.0)
    error = np.abs(post["x"].mean - means).max()
    assert post.exact and error < 1e-9
    job = "200 × 200 field, means, variances and evidence"
    yield Row(job, seconds, "SuperLU, means only", peer_seconds, note=f"{error:.0e}")


JOBS = [local_level, state_4, state_16, short_series, trueskill, binary_time_series, field]
