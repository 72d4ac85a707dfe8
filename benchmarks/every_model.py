"""Time each shipped model through Python, its saved module and the shell: python benchmarks/every_model.py [NAME ...].

Python's times are warm. The saved module and the shell start a process each time, read their data and print the result,
which must be Python's. The two run side by side, unless processor time is counted. The data is the tests'.
The exit code is 1 if anything fails.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from timing import MODELS

import fgdsl

SMALL, USUAL = 100, (10_000, 1000, 200)  # rows; the usual size is the largest whose run should fit in QUICK
QUICK = 0.25  # seconds
SLOW, SLOW_ROWS = 0.5, 50  # a model that takes more seconds at the small size has this usual size
LINEAR = 2  # growth is flagged beyond this many times that of the data, which leaves room for caches
NOTICED_SECONDS, NOTICED_BYTES = 0.05, 1e7
KERNEL_ROWS = 200  # for Gaussian processes, whose memory must grow as the square of the rows, and time as the cube
SAVED = "import pickle, saved; print(saved.infer(pickle.load(open('data.pickle', 'rb'))))"
COLUMNS = ["model", "rows", "compile, ms", "Python, ms", "saved module, s", "shell, s", "peak, MB", "flags"]


class Costs(NamedTuple):
    python: float
    saved: float
    shell: float
    peak: int


def examples():
    tests = MODELS.parent / "tests"
    sys.path.append(str(tests))
    modules = [import_module(path.stem) for path in tests.glob("examples_*.py")]
    return {
        name: (make, getattr(module, "LEARNED", {}).get(name))
        for module in modules
        for name, make in module.EXAMPLES.items()
    }


def cpu_time():
    return time.process_time() + sum(os.times()[2:4])


def as_files(data, folder):
    """The shell's arguments: the longest columns as a CSV table, other arrays in an .npz, and the rest as JSON."""
    arrays = {name: value for name, value in data.items() if isinstance(value, np.ndarray)}
    rows = max((len(value) for value in arrays.values() if value.ndim == 1), default=0)
    columns = {name: value for name, value in arrays.items() if value.shape == (rows,)}
    others = {name: value for name, value in arrays.items() if name not in columns}
    rest = {name: value for name, value in data.items() if name not in arrays}
    pd.DataFrame(columns).to_csv(folder / "data.csv", index=False)
    np.savez(folder / "data.npz", **others)
    (folder / "data.json").write_text(json.dumps(rest))
    return [f"--data=data.{kind}" for kind, part in [("csv", columns), ("npz", others), ("json", rest)] if part]


class Survey:
    def __init__(self, name, make, learn, clock):
        self.name, self.learn, self.clock, self.flags = name, learn, clock, []
        self.path, self.made = MODELS / f"{name}.fg", lambda rows: make(np.random.default_rng(0), rows)

    def timed(self, job):
        start, answer = self.clock(), job()
        return self.clock() - start, answer

    def in_python(self, data):
        """The first run may load kernels, so it counts only if it is too slow to repeat."""
        job = partial(self.model.infer, data, learn=self.learn)
        seconds, result = self.timed(job)
        repeats = 3 if seconds < 0.1 else 1 if seconds < 2 else 0
        return min([seconds, *(self.timed(job)[0] for _ in range(repeats))]), result

    def in_process(self, interface, arguments, folder, result):
        command = [sys.executable, *arguments]
        seconds, done = self.timed(lambda: subprocess.run(command, cwd=folder, capture_output=True, text=True))
        if done.returncode not in (0, 3):
            self.flags.append(f"FAILED in the {interface}: {done.stderr.strip().splitlines()[-1:]}")
        elif _rows_of(done.stdout) != _rows_of(str(result)):
            self.flags.append(f"FAILED: the {interface} prints another result")
        return seconds

    def costs(self, rows):
        data = self.made(rows)
        program = self.model.compile(data, learn=self.learn)
        seconds, result = self.in_python(data)
        self.flags += [f"not converged at {rows:,} rows"] * (not result.converged)
        tracemalloc.start()
        program.run(data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            program.save(folder / "saved.py")
            (folder / "data.pickle").write_bytes(pickle.dumps(data))
            options = as_files(data, folder) + ([f"--learn={','.join(self.learn)}"] if self.learn else [])
            commands = {"saved module": ["-c", SAVED], "shell": ["-m", "fgdsl", "run", self.path, *options]}
            with ThreadPoolExecutor(1 if self.clock is cpu_time else min(2, os.cpu_count() or 1)) as pool:
                saved, shell = pool.map(lambda each: self.in_process(*each, folder, result), commands.items())
        return Costs(seconds, saved, shell, peak)

    def usual_rows(self, small):
        """Given the seconds at the small size."""
        if self.name.startswith("gp_"):
            return KERNEL_ROWS
        if small > SLOW:
            return SLOW_ROWS
        seconds = self.in_python(self.made(USUAL[1]))[0]
        return next((rows for rows in USUAL if seconds * rows / USUAL[1] < QUICK), USUAL[-1])

    def flag_growth(self, usual, large):
        powers = Costs(3, 3, 3, 2) if self.name.startswith("gp_") else Costs(1, 1, 1, 1)
        for what, before, after, power in zip(Costs._fields, usual, large, powers, strict=True):
            if after > max(LINEAR * 10**power * before, NOTICED_BYTES if what == "peak" else NOTICED_SECONDS):
                self.flags.append(f"{what} grows {after / before:.0f} times")

    def row(self):
        data, self.model = self.made(SMALL), fgdsl.load(self.path)
        compiling, program = self.timed(lambda: fgdsl.load(self.path).compile(data, learn=self.learn))
        program.run(data)
        usual = self.usual_rows(self.timed(lambda: program.run(data))[0])
        sizes = min(SMALL, usual // 2), usual, 10 * usual
        costs = [self.costs(rows) for rows in sizes]
        self.flag_growth(*costs[1:])
        python, saved, shell, peak = np.transpose(costs)
        figures = sizes, [1e3 * compiling], 1e3 * python, saved, shell, peak / 1e6
        cells = [" / ".join(f"{x:,.0f}" if x >= 10 else f"{x:.2g}" for x in each) for each in figures]
        return [self.name, *cells, "; ".join(dict.fromkeys(self.flags))]


def _rows_of(printed):
    """The order of the observed names follows the files."""
    return [sorted(line.replace(",", " ").replace(".", " ").split()) for line in printed.splitlines()]


def main():
    shipped = sorted(path.stem for path in MODELS.glob("*.fg"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these models")
    parser.add_argument("--cpu", action="store_true", help="count processor time, for a busy machine")
    arguments, makers, failed = parser.parse_args(), examples(), False
    if unknown := set(arguments.names) - set(shipped):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore", fgdsl.ConvergenceWarning)
    fgdsl.parse("x ~ Normal(0, 1)").compile()  # so that no model is charged for importing the compiler
    print(f"| {' | '.join(COLUMNS)} |\n" + "| --- " * len(COLUMNS) + "|")
    for name in arguments.names or shipped:
        try:
            cells = Survey(name, *makers[name], cpu_time if arguments.cpu else time.perf_counter).row()
        except fgdsl.Error as error:
            cells = [name, *[""] * (len(COLUMNS) - 2), f"FAILED: {str(error).splitlines()[0]}"]
        failed |= "FAILED" in cells[-1]
        print(f"| {' | '.join(cells)} |", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
