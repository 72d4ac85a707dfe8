"""Sigma-point and particle filters. FGDSL_PARTICLES_PYTHON names an interpreter with the `particles` package."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from timing import MODELS, Row, best

import fgdsl

sys.path.append(str(MODELS.parent / "tests"))
from examples_sequential import EXAMPLES, log_variances


def _job(name, data, variable, **options):
    program = fgdsl.load(MODELS / f"{name}.fg").compile(data, query=[variable], **options)

    def job():
        post = program.run(data)
        return post[variable].mean, post[variable].cov, post.log_evidence

    return job


def _unscented(name, data, move, look, seen, noise):
    from filterpy.kalman import JulierSigmaPoints, UnscentedKalmanFilter

    def peer():
        size = len(data["m0"])
        ukf = UnscentedKalmanFilter(size, len(noise), 1.0, look, move, JulierSigmaPoints(size, max(3 - size, 0)))
        ukf.x, ukf.P, ukf.Q, ukf.R = np.array(data["m0"]), data["V0"], data["Q"], noise
        return ukf.batch_filter(seen)[0]

    seconds, (mean, cov, _) = best(_job(name, data, "x", task="filter"), 1.0)
    peer_seconds, peer_mean = best(peer, 1.0, warm=False)
    gap = np.median(np.abs(mean - peer_mean) / np.sqrt(cov.diagonal(0, 1, 2)))
    assert gap < 0.05
    title = f"sigma-point filter, {name}, {len(seen):,} steps"
    yield Row(title, seconds, "filterpy", peer_seconds, 10, f"means typically within {gap:.1g} sd")
    yield Row(f"iterated smoother, {name}, {len(seen):,} steps", best(_job(name, data, "x"), 1.0)[0])


def pendulum():
    data = EXAMPLES["pendulum"](np.random.default_rng(0), 2000)

    def move(x, _):
        return np.array([x[0] + data["dt"] * x[1], x[1] - data["dt"] * 9.81 * np.sin(x[0])])

    yield from _unscented("pendulum", data, move, lambda x: np.sin(x[:1]), data["y"][:, None], np.diag([data["r"]]))


def tracking():
    data = EXAMPLES["tracking"](np.random.default_rng(0), 2000)

    def look(x):
        distance = np.hypot(x[0], x[1])
        return np.array([distance, x[0] / distance, x[1] / distance])

    seen, noise = np.column_stack([data["range"], data["bearing"]]), np.diag([data["r"], data["b"], data["b"]])
    yield from _unscented("tracking", data, lambda x, _: data["A"] @ x, look, seen, noise)


def particle_filter():
    for count, steps in ((1000, 1000), (100_000, 200)):
        rng = np.random.default_rng(0)
        data = {"y": np.exp(log_variances(rng, steps) / 2) * rng.normal(size=steps), "phi": 0.9, "q": 0.16}
        messages = {"h": fgdsl.Particles(count)}
        seconds, (mean, var, evidence) = best(
            _job("stochastic_volatility", data, "h", task="filter", messages=messages)
        )
        title = f"particle filter, stochastic volatility, {count:,} particles, {steps:,} steps"
        if not (python := os.environ.get("FGDSL_PARTICLES_PYTHON")):
            yield Row(title, seconds)
            continue
        job = json.dumps({**data, "y": data["y"].tolist(), "count": count})
        output = subprocess.check_output([python, Path(__file__).with_name("peer_particles.py")], input=job.encode())
        peer_seconds, peer_evidence, peer_mean = json.loads(output)
        gap = np.sqrt(np.mean((mean - peer_mean) ** 2 / var))
        assert gap < 4 / np.sqrt(count) and abs(evidence - peer_evidence) < 3 * np.sqrt(steps / count)
        note = f"means within {gap:.1g} sd (rms), evidence within {abs(evidence - peer_evidence):.1g}"
        yield Row(title, seconds, "particles", peer_seconds, 2, note)


def smoothers():
    data = EXAMPLES["switching"](np.random.default_rng(0), 1000)
    yield Row("mixture smoother, switching dynamics, 1,000 steps", best(_job("switching", data, "x"), 1.0)[0])
    data = EXAMPLES["population"](np.random.default_rng(0), 200)
    yield Row("particle smoother, 10,000 particles, 200 steps", best(_job("population", data, "x"), 1.0)[0])


JOBS = [pendulum, tracking, particle_filter, smoothers]
