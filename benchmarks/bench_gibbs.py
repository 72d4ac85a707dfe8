"""Gibbs sampling beside NumPyro's NUTS, in effective draws per second. NumPyro's compilation is not timed."""

import numpy as np
from timing import MODELS, Row, best

import fgdsl
from fgdsl.alternation.summaries import diagnostics

CHAINS, DRAWS = 2, 1000


def _nuts(data):
    import jax
    import numpyro
    from numpyro import distributions, infer

    numpyro.enable_x64()

    def model(signed):
        beta = numpyro.sample("beta", distributions.Normal(0, 5).expand([signed.shape[1]]))
        numpyro.factor("z", jax.scipy.special.log_ndtr(signed @ beta).sum())

    def chain(key):
        sampler = infer.MCMC(infer.NUTS(model), num_warmup=DRAWS // 4, num_samples=DRAWS, progress_bar=False)
        sampler.run(key, data["x"] * (2 * data["z"][:, None] - 1.0))
        return sampler.get_samples()["beta"]

    compiled = jax.jit(chain)
    return lambda: np.array([compiled(jax.random.PRNGKey(seed)) for seed in range(CHAINS)])


def probit():
    for rows, weights in ((200, 8), (1000, 10), (10_000, 20)):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(rows, weights))
        data = {"x": x, "z": x @ rng.normal(size=weights) / np.sqrt(weights) + rng.normal(size=rows) > 0, "S": 25.0}
        program = fgdsl.load(MODELS / "probit.fg").compile(data, method="gibbs", chains=CHAINS, draws=DRAWS)
        own, posterior = best(lambda program=program, data=data: program.run(data)["beta"], budget=1)
        peer, draws = best(_nuts(data), budget=1)
        gap = np.max(np.abs(posterior.mean - draws.mean(axis=(0, 1))) / posterior.sd)
        assert gap < 0.25
        job = f"Gibbs probit {rows:,} × {weights}, per 1000 effective draws"
        each = 1000 * own / np.median(posterior.ess), 1000 * peer / np.median(diagnostics(draws)[1])
        yield Row(job, each[0], "NumPyro", each[1], 1, f"means within {gap:.2f} sd")


JOBS = [probit]
