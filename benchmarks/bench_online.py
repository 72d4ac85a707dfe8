"""Streams, prediction, and the start of the command."""

import subprocess
import sys

import numpy as np
from timing import MODELS, Row, best

import fgdsl


def stream():
    from filterpy.kalman import KalmanFilter

    rng = np.random.default_rng(0)
    A, C, y = 0.9 * np.linalg.qr(rng.normal(size=(4, 4)))[0], rng.normal(size=(2, 4)), rng.normal(size=(1000, 2))
    model = fgdsl.parse("x[0] ~ Normal(0, eye(4)); x[t] ~ Normal(A @ x[t-1], eye(4)); y[t] ~ Normal(C @ x[t], eye(2))")

    def peer():
        kalman = KalmanFilter(4, 2)
        kalman.F, kalman.H = A, C
        for step, row in enumerate(y):
            if step:
                kalman.predict()
            kalman.update(row)
        return kalman.x.ravel()

    def own(size):
        online = model.stream({"A": A, "C": C})
        return [online.update({"y": batch})["x"].mean[-1] for batch in np.split(y, len(y) // size)][-1]

    peer_seconds, expected = best(peer, budget=0.5)
    for size, goal in ((1, 1), (250, None)):
        seconds, mean = best(lambda size=size: own(size), budget=0.5)
        np.testing.assert_allclose(mean, expected, atol=1e-9)
        yield Row(
            f"stream of 1,000 steps, state 4, in batches of {size}", seconds, "filterpy", peer_seconds, goal, "1e-9"
        )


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


JOBS = [stream, predict, start]
