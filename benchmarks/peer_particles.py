"""Times the `particles` package's bootstrap filter. It pins an old numpy, so it runs in an interpreter of its own."""

import json
import sys

import numpy as np
import particles
from particles import distributions, state_space_models
from particles.collectors import Moments
from timing import best

job = json.load(sys.stdin)


class Volatility(state_space_models.StateSpaceModel):
    def PX0(self):
        return distributions.Normal()

    def PX(self, t, before):
        return distributions.Normal(loc=job["phi"] * before, scale=np.sqrt(job["q"]))

    def PY(self, t, before, h):
        return distributions.Normal(scale=np.exp(h / 2))


def run():
    model = state_space_models.Bootstrap(ssm=Volatility(), data=job["y"])
    smc = particles.SMC(fk=model, N=job["count"], collect=[Moments()])
    smc.run()
    return smc


np.random.seed(0)
seconds, smc = best(run)
json.dump([seconds, smc.logLt, [step["mean"] for step in smc.summaries.moments]], sys.stdout)
