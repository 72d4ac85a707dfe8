"""Time fgdsl beside its peers: python benchmarks/run.py [AREA or AREA.JOB ...]."""

import sys
from importlib import import_module

from timing import HEADER

AREAS = ("probit", "discrete", "gaussian", "learning", "sequential", "gibbs", "online", "respellings", "partitions")

if __name__ == "__main__":
    print(HEADER)
    for wanted in sys.argv[1:] or AREAS:
        area, _, only = wanted.partition(".")
        for job in import_module(f"bench_{area}").JOBS:
            if only in ("", job.__name__):
                for row in job():
                    print(row, flush=True)
