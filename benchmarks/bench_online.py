"""Streams, prediction, and the start of the command."""

import gc
import subprocess
import sys
from functools import partial

import numpy as np
from timing import MODELS, Row, best

import fgdsl

KALMAN = "x[0] ~ Normal(0, eye(4)); x[t] ~ Normal(A @ x[t-1], eye(4)); y[t] ~ Normal(C @ x[t], eye(2))"
STEPS = 5000


def _dynamics(rng):
    return {"A": 0.9 * np.linalg.qr(rng.normal(size=(4, 4)))[0], "C": rng.normal(size=(2, 4))}


def _streamed(text, constants, data, name, size=1):
    """A job that starts a stream, and reads a mean after each update."""
    model = fgdsl.parse(text)
    batches = [{key: rows[n : n + size] for key, rows in data.items()} for n in range(0, STEPS, size)]

    def job():
        online = model.stream(constants)
        for batch in batches:
            mean = online.update(batch)[name].mean
        return mean

    return job


def stream():
    from filterpy.kalman import KalmanFilter

    rng = np.random.default_rng(0)
    constants, y, C = _dynamics(rng), rng.normal(size=(STEPS, 2)), rng.normal(size=(STEPS, 2, 4))

    def peer(matrices):
        kalman = KalmanFilter(4, 2)
        kalman.F, kalman.H = constants["A"], constants["C"]
        for step, (row, matrix) in enumerate(zip(y[..., None], matrices, strict=True)):
            if step:
                kalman.predict()
            kalman.update(row, H=matrix)
        return kalman.x.ravel()

    fixed, changing = (best(partial(peer, each), budget=0.5) for each in ([None] * STEPS, C))
    varying = _streamed(KALMAN.replace("C @", "C[t] @"), {"A": constants["A"]}, {"y": y, "C": C}, "x")
    for detail, job, (peer_seconds, expected), goal in (
        ("one at a time", _streamed(KALMAN, constants, {"y": y}, "x"), fixed, 1),
        ("in batches of 250", _streamed(KALMAN, constants, {"y": y}, "x", 250), fixed, None),
        ("one at a time, each with its matrix", varying, changing, None),
    ):
        seconds, mean = best(job, budget=0.5)
        np.testing.assert_allclose(mean[-1], expected, atol=1e-9)
        yield Row(f"stream of {STEPS:,} steps, state 4, {detail}", seconds, "filterpy", peer_seconds, goal, "1e-9")


def other_streams():
    rng = np.random.default_rng(0)
    tables = {"A": rng.dirichlet(np.ones(8), 8), "B": rng.dirichlet(np.ones(5), 8), "p0": np.full(8, 1 / 8)}
    rows = {"x": rng.normal(size=(STEPS, 10)), "y": rng.normal(size=STEPS)}
    least_squares = "w ~ Normal(0, eye(10)); y[i] ~ Normal(dot(x[i], w), var=1)"
    hmm = "s[0] ~ Categorical(p0); s[t] ~ Categorical(A[s[t-1]]); y[t] ~ Categorical(B[s[t]])"
    for detail, text, constants, data, name in (
        ("least squares with 10 weights", least_squares, {}, rows, "w"),
        ("HMM with 8 states", hmm, tables, {"y": rng.integers(5, size=STEPS)}, "s"),
    ):
        seconds, mean = best(_streamed(text, constants, data, name), budget=0.5)
        np.testing.assert_allclose(mean, fgdsl.parse(text).infer(constants | data)[name].mean[-len(mean) :], atol=1e-9)
        yield Row(f"stream of {STEPS:,} rows, {detail}, one at a time", seconds, note="1e-9 of one run")


def long_stream():
    """Live blocks count every array and object that the updates might leave behind."""
    rng = np.random.default_rng(0)
    online, y = fgdsl.parse(KALMAN).stream(_dynamics(rng)), rng.normal(size=(1000, 1, 2))
    y[::10, 0, 0] = np.nan

    def blocks_after(rounds):
        for _ in range(rounds):
            for row in y:
                mean = online.update({"y": row})["x"].mean
        assert np.isfinite(mean).all()
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(1)
    seconds, after = best(lambda: blocks_after(1000), budget=0, warm=False)
    assert after - before < 100
    yield Row("a million updates, state 4, with gaps", seconds, note=f"{after - before:+} live blocks of memory")


def predict():
    rng, model = np.random.default_rng(0), fgdsl.load(MODELS / "probit.fg")
    for rows in (1000, 1_000_000):
        x = rng.normal(size=(rows, 10))
        posterior = model.infer({"x": x, "z": x[:, 0] > rng.normal(size=rows), "S": 4})
        seconds, _ = best(lambda posterior=posterior, x=x: posterior.predict({"x": x[:100]})["z"].probs, budget=0.3)
        yield Row(f"predict 100 rows of a probit fitted to {rows:,}", seconds)


def start():
    def run(*arguments):
        return best(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True), budget=2)[0]

    peer = run("-c", "import statsmodels.api")
    chain = [f"--set={setting}" for setting in (f"y={list(range(1000))}", "v0=1", "q=1", "r=1")]
    for name, data in (("vote", ["--data", MODELS / "data" / "anes96.csv"]), ("local_level", chain)):
        yield Row(
            f"`fgdsl run` on {name}.fg",
            run("-m", "fgdsl", "run", MODELS / f"{name}.fg", *data),
            "importing statsmodels",
            peer,
            0.5,
        )


JOBS = [stream, other_streams, long_stream, predict, start]
