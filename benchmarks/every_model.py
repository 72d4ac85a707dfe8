"""Time each shipped model at three sizes: python benchmarks/every_model.py [NAME ...].

The growth is from the last size but one to the last, so about 10 is linear. The data is the tests'.
"""

import sys
import time
import tracemalloc
import warnings
from importlib import import_module

import numpy as np
from timing import MODELS, best

import fgdsl

SIZES = (100, 1000, 10_000)
PATIENCE = 2.0  # seconds; a size that could take longer is skipped


def examples():
    tests = MODELS.parent / "tests"
    sys.path.append(str(tests))
    for module in (import_module(path.stem) for path in sorted(tests.glob("examples_*.py"))):
        for name, make in module.EXAMPLES.items():
            yield name, make, getattr(module, "LEARNED", {}).get(name)


def row(name, make, learn):
    model, data = fgdsl.load(MODELS / f"{name}.fg"), make(np.random.default_rng(0), SIZES[0])
    start = time.perf_counter()
    model.compile(data, learn=learn)
    compiling, times = time.perf_counter() - start, []
    for size in SIZES:
        data = make(np.random.default_rng(0), size)
        seconds, result = best(lambda data=data: model.infer(data, learn=learn), budget=0.05)
        times.append(seconds)
        if seconds > PATIENCE / 10:
            break
    tracemalloc.start()
    model.infer(data, learn=learn) if seconds < PATIENCE else None
    peak = f"{tracemalloc.get_traced_memory()[1] / 1e6:.1f}" * (seconds < PATIENCE)
    tracemalloc.stop()
    cells = [f"{1e3 * each:.3g}" for each in (compiling, *times)] + [""] * (len(SIZES) - len(times))
    growth = f"{times[-1] / times[-2]:.1f}" if len(times) > 1 else ""
    return f"| {' | '.join([name, *cells, growth, peak, 'not converged' * (not result.converged)])} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore", fgdsl.ConvergenceWarning)
    print("| model | compile, ms | " + " | ".join(f"{size:,} rows, ms" for size in SIZES) + " | growth | peak, MB | |")
    print("| --- " * 8 + "|")
    for example in examples():
        if not sys.argv[1:] or example[0] in sys.argv[1:]:
            print(row(*example), flush=True)
