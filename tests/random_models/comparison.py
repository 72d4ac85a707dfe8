"""Runs a random model and its respellings, and holds whatever is reported exact against the oracle."""

import copy
import re
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from unittest.mock import patch

import numpy as np
import pandas as pd
from random_models.generator import RandomModel, element, mentions
from random_models.oracle import Oracle, Unsuitable, variable_of

import fgdsl
from fgdsl.regions.discrete import enumeration
from fgdsl.regions.gaussian import choice
from fgdsl.regions.gaussian.plan import Plan

TOLERANCE = 1e-8
AWKWARD = ["lambda", "np", "β", "len", "belief", "plan", "options", "lengths", "max", "u_states", "gaussian", "normal"]
AWKWARD += ["discrete", "infer", "checks", "which", "n_t", "place", "results", "None", "tables", "loop", "predict"]


class Spelling:
    """A text and its data. `original` tells which of the oracle's elements an element of the result is."""

    def __init__(self, model):
        self.model, self.lines, self.data = model, list(model.lines), copy.deepcopy(model.data)
        self.names, self.orders, self.query = {}, {}, None

    def original(self, name, position):
        name = self.names.get(name, name)
        axes = next((v.axes for v in self.model.variables if v.name == name), "")
        return element(
            name, (self.orders[a][p] if a in self.orders else p for a, p in zip(axes, position, strict=True))
        )

    def renamed(self):
        old = [v.name for v in self.model.variables] + list("ijtk") + [f"data{n}" for n in range(8)]
        new = dict(zip(old, self.model.random.sample(AWKWARD, len(old)), strict=True))
        self.lines = [re.sub(r"\w+", lambda word: new.get(word[0], word[0]), line) for line in self.lines]
        self.data = {new.get(name, name): value for name, value in self.data.items()}
        self.names = {name: was for was, name in new.items()}

    def reordered(self):
        self.model.random.shuffle(self.lines)

    def permuted(self):
        for axis in sorted({"i", "j"} - self.model.ordered):
            order = self.orders[axis] = self.model.rng.permutation(self.model.sizes[axis])
            for name, axes in self.model.along.items():
                values = self.data[name]
                if axis in axes:
                    values = [values[n] for n in order] if type(values) is list else values.take(order, axes.find(axis))
                if self.model.into.get(name) == axis:
                    moved = np.argsort(order)
                    values = [moved[row].tolist() for row in values] if type(values) is list else moved[values]
                self.data[name] = values

    def queried(self):
        self.query = [self.model.pick(self.model.variables).name]

    def advanced(self):
        """The index t is one step behind in each statement that reads only earlier steps."""
        for n, line in enumerate(self.lines):
            if re.search(r"t-[12][],]", line) and " ~ " in line and not re.search(r"\(t | t /|t[-+]c|:", line):
                self.lines[n] = re.sub(r"\bt\b([-+]\d)?", lambda t: f"t{int(t[1] or 0) + 1:+}".removesuffix("+0"), line)

    def sliced(self):
        """Slices take the place of an index, in each statement that is element by element along it."""
        awkward = "|".join(["sum|dot|xor|in", *(v.name for v in self.model.variables if "k" in v.axes or v.is_leaf)])
        for n, line in enumerate(self.lines):
            index, target = self.model.pick("ijt"), re.match(r"\w+", line)[0]
            position = rf"(?<=[\[ ]){index}([-+]\d)?(?=[],])"
            shifts, rest = [int(shift or 0) for shift in re.findall(position, line)], re.sub(position, "0", line)
            has_vectors = re.search(rf"\b({awkward}|{index})\b|[@:]|[ (]\[", rest)
            is_twice = re.search(rf"\b{index}\b[^ (]*, [^(]*\b{index}\b", line)  # two slices would give two axes
            if shifts and not (has_vectors or is_twice or mentions(line[len(target) :], target)):
                start, stop = -min(0, *shifts), self.model.sizes[index] - max(0, *shifts)
                for shift in shifts:
                    line = re.sub(position, f"{start + shift}:{stop + shift}", line, count=1)
                self.lines[n] = line
        text = "\n".join(line for line in self.lines if not line.startswith("index"))
        self.lines = [line for line in self.lines if not line.startswith("index") or mentions(text, line.split()[1])]
        self.data = {name: value for name, value in self.data.items() if mentions(text, name)}

    def labelled(self):
        labels = np.array(["north", "east", "south"][: self.model.sizes["j"]])
        columns = [name for name, axis in self.model.into.items() if axis == "j"]
        read = [name for name in columns if mentions("\n".join(self.lines), name)]
        if "j" not in self.model.ordered and not all(type(self.data[name]) is list for name in read):
            for name in columns:
                values = self.data[name]
                ragged = type(values) is list
                self.data[name] = (
                    [labels[r].tolist() for r in values] if ragged else pd.Categorical(labels[values], labels)
                )

    def split(self):
        """Every element is a variable of its own."""
        forms = {"Normal": "{0} ~ Normal({1}, var={2})", "=": "{0} = {1}", ">": "{0} = {1} > 0", "in": ""}
        forms |= {"factor": "factor {1}", "zero": "constrain {1} == 0", "bell": "factor exp(-{1}^2 / 2)"}
        states = {v.name: v.states for v in self.model.variables}
        self.lines, self.data = [], dict(self.model.seen)
        for name, kind, arguments, _ in self.model.scalars:
            form = forms.get(kind, f"{{0}} ~ {kind}({', '.join(arguments)})")
            self.lines.append(form.format(name, *arguments))
            if name and (own := states[variable_of(name)]):
                self.lines.append(f"{name} in {{{', '.join(map(str, own))}}}")
        self.data = {name: value for name, value in self.data.items() if mentions("\n".join(self.lines), name)}

    def separated(self):
        """Each vector that one statement defines, with no covariance, is two variables that a name puts together."""
        for variable in (v for v in self.model.variables if "k" in v.axes and not (v.observed or v.states)):
            own = [n for n, line in enumerate(self.lines) if re.match(rf"{variable.name}\b", line)]
            parts = re.fullmatch(r"\w(?:\[([ijt, ]+)\])? ~ Normal\((.*), (var|sd|precision)=(.*)\)", self.lines[own[0]])
            if len(own) == 1 and parts and not variable.is_leaf and not re.search(r"t[-+]", parts[0]):
                place = f"[{parts[1]}]" if parts[1] else ""
                pair = [f"part{variable.name}{k}{place}" for k in (0, 1)]
                self.lines[own[0]] = f"{variable.name}{place} = [{', '.join(pair)}]"
                for k, part in enumerate(pair):
                    mean, spread = (f"({each} * [1, 1])[{k}]" for each in (parts[2], parts[4]))
                    self.lines.append(f"{part} ~ Normal({mean}, {parts[3]}={spread})")

    def unfolded(self):
        """Each Normal over a plate is an equation, with standard noise as a variable."""
        scalars = "".join(v.name for v in self.model.variables if "k" not in v.axes and len(v.name) == 1)
        for n, line in enumerate(list(self.lines)):
            parts = re.fullmatch(r"(\w)(\[[ijt, ]+\]) ~ Normal\((.*), (var|sd|precision)=(.*)\)", line)
            if parts and parts[1] in scalars:
                sd = {"var": "sqrt({})", "sd": "{}", "precision": "1 / sqrt({})"}[parts[4]].format(parts[5])
                self.lines[n] = f"{parts[1]}{parts[2]} = {parts[3]} + {sd} * noise{n}{parts[2]}"
                self.lines.append(f"noise{n}{parts[2]} ~ Normal(0, var=1)")
        if self.model.chance(0.5):
            self.queried()

    def marked(self):
        """The data, with marks for ragged rows that could be mistaken for a matrix of 0 and 1."""
        data = dict(self.data)
        for name, rows in data.items():
            if type(rows) is list and len(set(map(len, rows))) == 1 and set().union(*rows) <= {0, 1}:
                size = self.model.sizes[self.model.into[self.names.get(name, name)]]
                data[name] = np.array([np.isin(range(size), row) for row in rows])
        return data

    def __str__(self):
        return "\n".join([*self.lines, repr(self.data)])


RESPELLINGS = ["renamed", "reordered", "permuted", "labelled", "split", "rescaled", "queried", "advanced", "sliced"]
RESPELLINGS += ["unfolded", "separated"]


def agree(what, found, expected, scale=1.0):
    assert abs(found - expected) <= TOLERANCE * (scale + abs(expected)), f"{what} is {found}, not {expected}"


def elements(spelling, name, shape, along):
    for position in np.ndindex(shape):
        yield position, spelling.original(name, [p + axis.start for p, axis in zip(position, along, strict=True)])


def check_beliefs(spelling, posterior, oracles_for):
    covered = set(spelling.model.seen)
    for name, belief in (item for item in posterior.items() if not item[0].startswith(("noise", "part"))):
        for position, original in elements(spelling, name, belief.shape, belief.along):
            found = np.asarray(belief.mean)[position], np.asarray(belief.var)[position]
            assert original in oracles_for(original)[0].values, f"{original} is in the result, but has no definition"
            oracle = min(
                oracles_for(original), key=lambda each: np.abs(np.subtract(each.moments(original), found)).sum()
            )
            mean, var = oracle.moments(original)
            unit = 1 if oracle.states[variable_of(original)] or original in oracle.signs else oracle.unit
            agree(f"the mean of {original}", found[0], mean, unit)
            agree(f"the variance of {original}", found[1], var, unit**2)
            if (
                getattr(belief, "vector", False)
                and belief.shape[-1] == 2
                and position[-1]
                and belief.estimate.cov() is not None
            ):
                agree(
                    f"the covariance of {original}",
                    belief.cov[position][0],
                    oracle.covariance_of(original, original[:-1] + "0"),
                    unit**2,
                )
            covered.add(original)
    absent = [s.name for s in spelling.model.scalars if s.name and s.name not in covered and s.kind not in ("=", ">")]
    assert not absent or spelling.query, f"the result lacks {absent}"


def check_infer(spelling, posterior, oracle):
    check_beliefs(spelling, posterior, lambda name: [oracle])
    agree("the evidence", posterior.log_evidence, oracle.log_evidence)


def check_filter(spelling, posterior, oracle):
    model = spelling.model
    oracles = [Oracle(model, until=step) for step in range(model.sizes["t"])]
    axes = {v.name: v.axes for v in model.variables}

    def oracles_for(name):
        """A chain is given the data up to its step. What follows from it may stop earlier, or have no step at all."""
        variable, *position = name.split("_")
        if "t" not in axes[variable]:
            return [oracle]
        step = int(position[axes[variable].find("t")])
        is_chain = any(line.startswith(variable) and mentions(line[len(variable) :], variable) for line in model.lines)
        return [oracles[step]] if is_chain and variable not in model.data else [*oracles[: step + 1], oracle]

    check_beliefs(spelling, posterior, oracles_for)
    agree("the evidence", posterior.log_evidence, oracle.log_evidence)


def check_most_probable(spelling, mode, oracle):
    """The states attain the greatest weight, and real values are the means given them."""
    found = {
        original: np.asarray(values)[position]
        for name, values in mode.items()
        for position, original in elements(spelling, name, np.shape(values), mode.axes[name])
    }
    matches = np.ones(oracle.shape[0], bool)
    for name, value in found.items():
        means = oracle.moments_by_configuration(name)[0]
        if name not in oracle.signs:
            matches &= np.isclose(value, means, rtol=TOLERANCE, atol=TOLERANCE * max(oracle.unit, 1))
        assert matches.any(), f"no configuration has {name} = {value} beside the values before it"
    summed = [name for name in oracle.log_weights if name in oracle.values and name not in found | oracle.seen]
    if not any(name in found for name in oracle.noises) and not set(summed) & oracle.noises.keys() - found.keys():
        log_joints = oracle.log_joints - sum(oracle.log_weights[name][:, 0] for name in summed)
        agree("the log joint", mode.log_joint, np.nanmax(log_joints))
        agree("the weight of the best states", np.nanmax(log_joints[matches]), mode.log_joint)


CHECKS = {"infer": check_infer, "filter": check_filter, "most_probable": check_most_probable}


def trials(seed):
    """The model of a seed under each task, and one respelling of it."""
    model, respelling = RandomModel(seed), RESPELLINGS[seed % len(RESPELLINGS)]
    rescaled = RandomModel(seed, unit=model.pick([1e-4, 1e5])) if respelling == "rescaled" else model
    try:
        oracle, other = Oracle(model), Oracle(rescaled)
    except Unsuitable:
        return
    is_open = any("t" in v.axes and not (v.observed or v.is_leaf) for v in model.variables)
    has_chain = is_open and any(re.search(r"\bt[-+]", line) for line in model.lines)
    for task in ["infer", "most_probable", *["filter"] * (has_chain and model.is_causal and oracle.is_possible)]:
        yield task, Spelling(model), oracle
    spelling = Spelling(rescaled)
    getattr(spelling, respelling, lambda: None)()
    yield "infer", spelling, other


@contextmanager
def as_if_large():
    """Pass over the back ends that only small models get."""

    def choose(form, factorize, filtering, backend):
        with suppress(fgdsl.InferenceError):
            if any(variable.time_axis is not None for variable in form.variables) and form.size % 2:
                return choice.choose(form, factorize, filtering, "chain")
        return choice.choose(form, factorize, filtering, "sparse")

    with patch.dict(Plan.__init__.__globals__, choose=choose), patch.object(enumeration, "is_small", lambda _: False):
        yield


def outcome(task, spelling, oracle):
    """Whether the run was exact, approximate or refused. A wrong answer fails an assertion."""
    back_ends = as_if_large() if spelling.model.algebra != "both" and spelling.model.chance(0.5) else nullcontext()
    try:
        with back_ends, warnings.catch_warnings(action="ignore", category=fgdsl.ConvergenceWarning):
            result = getattr(fgdsl.parse("\n".join(spelling.lines)), task)(
                spelling.marked(), query=spelling.query, max_iterations=3
            )
    except fgdsl.Error as error:
        return f"refused: {getattr(error, 'message', error)}" if oracle.is_possible else "impossible"
    if not result.exact:
        return "approximate"
    assert oracle.is_possible, "the evidence is impossible"
    try:
        with np.errstate(invalid="ignore"):
            CHECKS[task](spelling, result, oracle)
    except Unsuitable:  # the earlier steps of a filter have more unknowns
        return "unchecked"
    return "exact"


def tally(seeds):
    counts = Counter()
    for seed in seeds:
        for task, spelling, oracle in trials(seed):
            try:
                counts[outcome(task, spelling, oracle).partition(":")[0]] += 1
            except Exception as error:
                error.add_note(f"seed {seed}, {task}:\n{spelling}")
                raise
    return counts
