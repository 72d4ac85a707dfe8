"""Small random models, each written twice: with indices for fgdsl, and element by element for the oracle."""

import itertools
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

SHAPES = ["", "", "i", "i", "j", "t", "t", "t", "t", "jt", "tj", "ij"]  # t is a chain; k, added last, a vector


class Term(NamedTuple):
    """An expression. `at` spells it for one value of each index, in the arithmetic that Python shares with fgdsl."""

    text: str
    at: Callable


class Scalar(NamedTuple):
    """A statement about one element, or about none."""

    name: str | None
    kind: str
    arguments: list[str]
    step: int


class OutOfRange(Exception):
    """A statement does not hold for this value of its index."""


@dataclass
class Variable:
    name: str
    axes: str
    states: list[int] | None
    observed: bool
    is_leaf: bool = False
    is_declared: bool = False
    has_unit: bool = True  # if it is real


def element(name, position):
    return "_".join([name, *map(str, position)])


def joined(form, *terms, scalar=None):
    return Term(form.format(*(t.text for t in terms)), lambda at: (scalar or form).format(*(t.at(at) for t in terms)))


def literal(value):
    return Term(repr(value), lambda at: f"({value!r})")


def chosen(options, positions):
    """`options(*positions)`, where a random position is a pair: its code and its number of states."""
    for n, position in enumerate(positions):
        if isinstance(position, tuple):
            code, count = position
            cases = [chosen(options, [*positions[:n], state, *positions[n + 1 :]]) for state in range(count)]
            return "(" + " + ".join(f"({code} == {state}) * {case}" for state, case in enumerate(cases)) + ")"
    return options(*positions)


class RandomModel:
    """The same seed with another `unit` gives the same model in other units."""

    def __init__(self, seed, unit=1.0):
        self.random, self.rng, self.unit = random.Random(seed), np.random.default_rng(seed), unit
        self.pick = self.random.choice
        self.sizes = {"i": self.pick([1, 2, 3, 3]), "j": self.pick([2, 3]), "t": self.pick([3, 4, 5]), "k": 2}
        self.lines, self.scalars, self.data, self.seen = [], [], {}, {}
        self.along, self.into = {}, {}  # the axes of each array of data; the axis that it subscripts
        self.ordered = set()  # the axes on which the text names positions
        self.indices = set()
        self.is_causal = True  # no statement reads another step than its own and those just before it
        self.algebra = self.pick(["gaussian", "gaussian", "discrete", "discrete", "both"])
        count = self.pick([2, 2, 3, 3, 4, 5])
        self.variables = [self.declare(n, n == count - 1) for n in range(count)]
        for number, variable in enumerate(self.variables):
            self.readable = [v for v in self.variables[:number] if not v.is_leaf]
            self.lagged = self.variables[number : count - 1 if self.chance(0.15) else number + 1]
            self.define(variable, may_trim=number == count - 1)
        self.readable, self.lagged = [v for v in self.variables if not v.is_leaf], []
        for extra in (self.factor, self.constrain, self.derive, self.derive):
            if self.chance(0.25):
                extra()
        for index in sorted(self.indices):
            if self.chance(0.5) or not any(index in variable.axes for variable in self.variables):
                self.lines.append(f"index {index} < {self.sizes[index]}")
            else:
                self.data[index] = self.sizes[index]

    def chance(self, probability):
        return self.random.random() < probability

    def declare(self, number, is_last):
        observed = self.chance(0.8 if is_last else 0.25 if number else 0.05)
        discrete = {"gaussian": observed and self.chance(0.1), "discrete": not observed or self.chance(0.6)}
        states = self.pick([[0, 1], [0, 1], [0, 1], [0, 1, 2], [1, 2], [4, -1, 2]])
        states = states if discrete.get(self.algebra, self.chance(0.5)) else None
        return Variable(
            "uvwxy"[number], self.pick(SHAPES) + "k" * self.chance(0.1 if states else 0.3), states, observed
        )

    def turns(self, axes):
        return [dict(zip(axes, turn, strict=True)) for turn in np.ndindex(*(self.sizes[axis] for axis in axes))]

    # Data

    def given(self, values, axes, into=None):
        name = f"data{len(self.along)}"
        self.data[name], self.along[name], self.into[name] = values, axes, into
        return name

    def number(self, scope, low=-1.5, high=1.5, power=0, vector=""):
        """A literal or an input, in the unit to this power."""
        axes = "".join(axis for axis in scope if self.chance(0.3)) + vector
        values = self.rng.uniform(low, high, [self.sizes[axis] for axis in axes]).round(2) * self.unit**power
        values = np.asarray(values + 0.003 * self.unit**power)
        if not axes and self.chance(0.7):
            return literal(float(values))
        indices = axes.removesuffix(vector)
        text = self.given(values, axes) + f"[{', '.join(indices)}]" * bool(indices)
        return Term(text, lambda at: f"({float(values[tuple(at[axis] for axis in axes)])!r})")

    def offset(self, amount):
        """A literal, or now and then a named constant."""
        if self.chance(0.85):
            return f"{amount:+}"
        self.lines.append(f"{(name := f'constant{len(self.lines)}')} = {abs(amount)}")
        self.data |= {name: abs(amount)} if self.chance(0.5) else {}
        return f"{'-' if amount < 0 else '+'}{name}"

    def table(self, scope, values_for):
        """An array subscripted by discrete variables. Each entry is a list, of one number or of probabilities."""
        found = [v for v in self.readable + self.lags(scope) if v.states and v.states[0] == 0]
        keys = [self.pick(found) for _ in range(self.pick([1, 1, 2]) if found else 0)]
        values, terms = values_for([len(key.states) for key in keys]), [self.read(key, scope) for key in keys]
        array = repr(values.tolist()) if self.chance(0.3) else self.given(values, "")

        def at(turn):
            positions = [(term.at(turn), len(key.states)) for term, key in zip(terms, keys, strict=True)]
            entries = np.moveaxis(values, -1, 0) if values.ndim > len(keys) else [values]
            return ", ".join(chosen(lambda *p, e=e: f"({float(e[p])!r})", positions) for e in entries)

        return Term(array + f"[{', '.join(term.text for term in terms)}]" * bool(terms), at)

    # Subscripts

    def lags(self, scope):
        return [v for v in self.lagged if "t" in v.axes and "t" in scope]

    def shifted(self, *amounts):
        def at(turn):
            if not all(0 <= turn["t"] + amount < self.sizes["t"] for amount in amounts):
                raise OutOfRange
            return [turn["t"] + amount for amount in amounts]

        self.is_causal &= max(amounts) <= 0
        return at

    def position(self, axis, scope, lagged, depth):
        size = self.sizes[axis]
        if axis == "t" and axis in scope and (lagged or self.chance(0.25)):
            amount = self.direction * self.pick([1, 1, 1, 2]) if lagged else self.pick([-2, -1, -1, -1, 1])
            shifted = self.shifted(amount)
            return Term("t" + self.offset(amount), lambda at: shifted(at)[0])
        if axis in scope and self.chance(0.9):
            return Term(axis, lambda at: at[axis])
        self.is_causal &= axis != "t"
        gates = [v for v in self.readable if v.states in (list(range(size)), list(range(1, size + 1)))]
        if gates and not depth and self.chance(0.3):
            self.ordered.add(axis)
            gate = self.read(variable := self.pick(gates), scope, depth=1)
            gate = joined("({} - 1)", gate) if variable.states[0] else gate
            return Term(gate.text, lambda at: (gate.at(at), size))
        if scope and self.chance(0.7):
            index = self.pick(scope)
            positions = self.rng.integers(size, size=self.sizes[index])
            return Term(f"{self.given(positions, index, axis)}[{index}]", lambda at: int(positions[at[index]]))
        self.ordered.add(axis)
        if axis in scope and axis != "t":
            return Term(f"({size - 1} - {axis})", lambda at: size - 1 - at[axis])
        fixed = self.random.randrange(size)
        return Term(str(fixed), lambda at: fixed)

    def positions(self, axis, scope, lagged):
        """Several positions along an axis, and their number if it is fixed."""
        size = self.sizes[axis]
        if axis == "t" and axis in scope and (lagged or self.chance(0.7)):
            start = (-2 if self.direction < 0 else 1) if lagged else self.pick([-2, -1, -1, 0])
            return Term(f"t{start:+}:t{start + 2:+}".replace("+0", ""), self.shifted(start, start + 1)), 2
        self.is_causal &= axis != "t"
        if scope and self.chance(0.4):
            index = self.pick(scope)
            rows = [self.random.sample(range(size), self.random.randint(0, size)) for _ in range(self.sizes[index])]
            rows[0] = rows[0] or [0]
            return Term(f"{self.given(rows, index, axis)}[{index}]", lambda at: rows[at[index]]), None
        if self.chance(0.5):
            return Term(":", lambda at: range(size)), size
        self.ordered.add(axis)
        start, stop = sorted(self.random.sample(range(size + 1), 2))
        return Term(f"{start or ''}:{stop if stop < size else ''}", lambda at: range(start, stop)), stop - start

    def read(self, variable, scope, depth=0, own=None):
        """One element. `own` holds subscripts that are already chosen."""
        lagged, own = variable not in self.readable, own or {}
        keys = [own.get(axis) or self.position(axis, scope, lagged, depth) for axis in variable.axes]
        written = ", ".join(key.text for key in keys)
        written = written.removesuffix(", :") if variable.axes.endswith("k") and self.chance(0.7) else written
        return Term(
            variable.name + f"[{written}]" * (written not in ("", ":")),
            lambda at: chosen(lambda *position: element(variable.name, position), [key.at(at) for key in keys]),
        )

    def reduced(self, variable, scope, parity=False):
        """A sum, a dot product or a parity along one axis."""
        axis = self.pick(variable.axes)
        several, count = self.positions(axis, scope, variable not in self.readable)
        each = self.read(variable, scope, own={axis: Term(several.text, lambda at: at["each"])})
        weights = self.rng.integers(-2, 3, count).tolist() if count and not parity and self.chance(0.4) else None
        self.ordered.update(axis if weights else "")

        def at(turn):
            each.at(turn | {"each": 0})  # an empty row is out of range like any other
            terms = [each.at(turn | {"each": position}) for position in several.at(turn)]
            terms = [f"({w}) * {term}" for w, term in zip(weights, terms, strict=True)] if weights else terms
            if parity:
                return "(" * len(terms) + "0" + "".join(f" != {term})" for term in terms)
            return f"({' + '.join(terms) or 0})"

        return Term(f"dot({weights}, {each.text})" if weights else f"{'xor' if parity else 'sum'}({each.text})", at)

    # Expressions

    def some(self, scope, wanted):
        found = [v for v in self.readable + 2 * self.lags(scope) if wanted(v)]
        return self.pick(found) if found else None

    def value(self, variable, scope):
        return self.reduced(variable, scope) if variable.axes and self.chance(0.25) else self.read(variable, scope)

    def truth(self, scope, depth=0):
        variable = self.some(scope, lambda v: v.states)
        if variable is None or self.chance(0.1):
            if "t" in scope and self.chance(0.5):
                return Term("(t > 1)", lambda at: str(int(at["t"] > 1)))
            return joined("({} > 0)", self.number(scope), scalar="(1 * ({} > 0))")
        if not depth and self.chance(0.3):
            form, scalar = self.pick([("({} and {})", "({} * {})"), ("({} or not {})", "(1 * ({} >= {}))")])
            return joined(form, self.truth(scope, 1), self.truth(scope, 1), scalar=scalar)
        if variable.states == [0, 1] and variable.axes and self.chance(0.2):
            return joined("{}", self.reduced(variable, scope, parity=True), scalar="(1 * {})")
        form = self.pick(["({} == {})", "({} != {})", "({} < {})", "({} >= {})"])
        other = self.read(variable, scope) if self.chance(0.3) else literal(variable.states[1])
        return joined(form, self.value(variable, scope), other, scalar=f"(1 * {form})")

    def score(self, scope):
        """A number that reads no real variable."""
        variable = self.some(scope, lambda v: v.states)
        if variable is None or self.chance(0.15):
            return self.number(scope)
        if self.chance(0.3):
            return self.table(scope, lambda shape: self.rng.uniform(-1, 1, shape).round(2))
        if self.chance(0.3):
            return joined("ifelse({}, {}, {})", self.truth(scope), self.number(scope), self.score(scope))
        form = self.pick(["({} * {})", "({} * {})", "({} * {} - {})", "({} * {} * {} / 4)"])
        more = [self.score(scope) for _ in range(form.count("{}") - 2)]
        return joined(form, self.number(scope, -0.7, 0.7), self.value(variable, scope), *more)

    def affine(self, scope, depth=0):
        variable = self.some(scope, lambda v: not v.states)
        if depth < 2 and self.chance(0.4):
            form = self.pick(["({} + {})", "({} - {})"])
            return joined(form, self.affine(scope, depth + 1), self.affine(scope, depth + 1))
        if variable is None or self.chance(0.5 if self.algebra == "discrete" else 0.15):
            return joined("({} * {})", self.score(scope), literal(self.unit))
        if depth < 2 and self.chance(0.12):
            return joined("ifelse({}, {}, {})", self.truth(scope), self.affine(scope, 2), self.affine(scope, 2))
        value = self.value(variable, scope)
        if "t" in scope and self.chance(0.1):
            return joined("({} * {} / 3)", value, Term("t", lambda at: str(at["t"])))
        if self.chance(0.1):
            return joined("({} / {})", value, self.number(scope, 0.7, 2))
        return joined("({} * {})", self.number(scope), value) if self.chance(0.5) else value

    def vector(self, scope, depth=0):
        """An affine vector along k."""
        variable = self.some(scope, lambda v: not v.states and "k" in v.axes)
        if depth < 2 and self.chance(0.3):
            other = self.vector(scope, depth + 1) if self.chance(0.6) else self.affine(scope, 2)
            return joined("({} + {})", self.vector(scope, depth + 1), other)
        if depth < 2 and self.chance(0.3):
            matrix, inner, left = self.rng.uniform(-1, 1, (2, 2)).round(2), self.vector(scope, 2), self.chance(0.7)
            name = self.given(matrix if left else matrix.T, "kk")
            return Term(
                f"({name} @ {inner.text})" if left else f"({inner.text} @ {name})",
                lambda at: "(({}) * {} + ({}) * {})".format(
                    *(part for k in (0, 1) for part in (matrix[at["k"], k], inner.at(at | {"k": k})))
                ),
            )
        if depth < 2 and self.chance(0.15):
            return joined("ifelse({}, {}, {})", self.truth(scope), self.vector(scope, 2), self.vector(scope, 2))
        if variable and self.chance(0.8):
            return self.read(variable, scope, own={"k": Term(":", lambda at: at["k"])})
        if self.chance(0.5):
            return joined("({} * {})", self.number(scope, vector="k"), self.affine(scope, 2))
        items = self.affine(scope, 2), self.affine(scope, 2)
        return Term(f"[{items[0].text}, {items[1].text}]", lambda at: [item.at(at) for item in items][at["k"]])

    # Statements

    def law(self, variable, scope, whole):
        """The text after the target, and what gives the kind and arguments for one element."""
        states = variable.states
        if states and len(states) == 2 and states[0] == 0 and self.chance(0.75):
            kind = self.pick(["=", "Logit", "Probit", "Flip", "Bernoulli"])
            if kind == "Bernoulli":
                terms = [self.table(scope, lambda shape: self.rng.uniform(0.1, 0.9, shape).round(2))]
            else:
                terms = [self.truth(scope) if kind in ("=", "Flip") else self.score(scope)]
                terms += [self.number(scope, 0.1, 0.9)] if kind == "Flip" else []
            listed = ", ".join(term.text for term in terms)
            return f"= {listed}" if kind == "=" else f"~ {kind}({listed})", lambda at: (kind, [t.at(at) for t in terms])
        if states == [0, 1, 2] and variable.is_declared and self.chance(0.5):
            if self.chance(0.5):
                count = joined("{} + {}", self.truth(scope), self.truth(scope))
                return f"= {count.text}", lambda at: ("=", [count.at(at)])
            p = joined("(1 / (1 + exp({})))", self.score(scope))
            return f"~ Binomial(2, {p.text})", lambda at: ("Binomial", ["2", p.at(at)])
        if states:
            table = self.table(scope, lambda shape: self.chances(len(states), shape))
            return f"~ Categorical({table.text})", lambda at: ("Categorical", [f"[{table.at(at)}]"])
        mean = self.vector(scope) if whole else self.affine(scope)
        if self.chance(0.03 if variable.observed else 0.25):
            return f"= {mean.text}", lambda at: ("=", [mean.at(at)])
        if whole and self.chance(0.5):
            return self.correlated(variable, mean)
        spread, power, form = self.pick([("var", 2, "{}"), ("sd", 1, "{0} * {0}"), ("precision", -2, "1 / {}")])
        noise = self.number(scope, 0.4, 2, power, vector="k" * (whole and self.chance(0.5)))
        if self.algebra != "gaussian" and self.chance(0.2):
            noise = joined("({} * (1 + {}))", noise, self.truth(scope))
        return f"~ Normal({mean.text}, {spread}={noise.text})", lambda at: (
            "Normal",
            [mean.at(at), form.format(noise.at(at))],
        )

    def chances(self, count, shape):
        weights = self.rng.dirichlet([2] * count, shape)
        weights[..., 1:] *= self.rng.random((*shape, count - 1)) > self.pick([0, 0, 0.3])
        return weights / weights.sum(axis=-1, keepdims=True)

    def correlated(self, variable, mean):
        """A Normal with a covariance matrix: its first entry, and the second given the first."""
        slope, variances = self.rng.uniform(-1, 1), self.rng.uniform(0.4, 2, 2) * self.unit**2
        lower = np.array([[1, 0], [slope, 1]])

        def at(turn):
            first = turn | {"k": 0}
            pull = f" + ({slope}) * ({element(variable.name, map(first.get, variable.axes))} - {mean.at(first)})"
            return "Normal", [mean.at(turn) + pull * turn["k"], str(variances[turn["k"]])]

        return f"~ Normal({mean.text}, {self.given(lower * variances @ lower.T, 'kk')})", at

    def state(self, variable, steps=None):
        """Define the variable at these steps, or at all. Returns the steps at which the statement does not hold."""
        whole = "k" in variable.axes and not variable.states and self.chance(0.8)
        written = {axis: axis for axis in variable.axes}
        if steps:
            written["t"] = f"{steps[0]}:{steps[-1] + 1}" if len(steps) > 1 or self.chance(0.2) else str(steps[0])
        scope = [axis for axis in variable.axes if written[axis] == axis and not (whole and axis == "k")]
        self.indices.update(scope)
        subscripts = ", ".join(written[axis] for axis in variable.axes[: len(variable.axes) - whole])
        subscripts += ", :" * (whole and ":" in subscripts)
        text, at = self.law(variable, scope, whole)
        self.lines.append(f"{variable.name}{f'[{subscripts}]' * bool(subscripts)} {text}")
        skipped = set()
        for turn in self.turns(variable.axes):
            if not steps or turn["t"] in steps:
                try:
                    self.scalars.append(Scalar(element(variable.name, turn.values()), *at(turn), turn.get("t", -1)))
                except OutOfRange:
                    skipped.add(turn["t"])
        return sorted(skipped)

    def define(self, variable, may_trim):
        self.direction, states = self.pick([-1, -1, -1, -1, 1]), variable.states
        is_bare = states and self.chance(0.15)
        is_declared = variable.is_declared = states and (states[0] != 0 or is_bare or self.chance(0.25))
        if is_declared:
            self.indices.update(variable.axes)
            subscripts = f"[{', '.join(variable.axes)}]" * bool(variable.axes)
            self.lines.append(f"{variable.name}{subscripts} in {{{', '.join(map(str, states))}}}")
        if is_bare:
            self.scalars += [
                Scalar(element(variable.name, t.values()), "in", [], t.get("t", -1)) for t in self.turns(variable.axes)
            ]
            return self.observe(variable, []) if variable.observed else None
        skipped = self.state(variable)
        may_trim &= not mentions(self.lines[-1][1:], variable.name)
        variable.observed &= not re.fullmatch(r"\w = (?!.*(data|\b[u-y]\b)).*", self.lines[-1])  # that is a default
        if len(skipped) < self.sizes["t"] and (variable.observed or may_trim) and not is_declared and self.chance(0.4):
            variable.is_leaf = not variable.observed and bool(skipped)
        else:
            for _, run in itertools.groupby(enumerate(skipped), lambda pair: pair[1] - pair[0]):
                steps = [step for _, step in run]
                for part in [steps] if self.chance(0.6) else [[step] for step in steps]:
                    self.state(variable, part)
            skipped = []
        if variable.observed:
            self.observe(variable, skipped)

    def observe(self, variable, undefined):
        shape, share = [self.sizes[axis] for axis in variable.axes], self.pick([0, 0.35]) * bool(variable.axes)
        values = self.rng.choice(variable.states, shape) if variable.states else self.rng.normal(size=shape) * self.unit
        values = np.array(values, dtype=float)
        for turn in self.turns(variable.axes):
            position = tuple(turn.values())
            if self.chance(share) and turn.get("t") not in undefined:
                values[position] = np.nan
            else:
                self.seen[element(variable.name, position)] = float(values[position])
        self.data[variable.name], self.along[variable.name] = values, variable.axes

    def weigh(self, kind, term, scope, text):
        self.lines.append(text)
        self.indices.update(used := [index for index in scope if mentions(term.text, index)])
        self.is_causal &= "t" not in used or bool(re.search(r"[\[ ]t[],]", text))  # or else it holds at an earlier step
        for turn in self.turns(used):
            try:
                self.scalars.append(Scalar(None, kind, [term.at(turn)], turn.get("t", -1)))
            except OutOfRange:
                continue

    def is_real(self):
        return self.algebra == "gaussian" or (self.algebra == "both" and self.chance(0.5))

    def factor(self):
        scope = list(self.pick(SHAPES))
        if self.is_real():
            term = joined("({} / {})", self.affine(scope), literal(self.unit))
            self.weigh("bell", term, scope, f"factor exp(-{term.text}^2 / 2)")
        else:
            term = joined(self.pick(["exp({})", "(0.5 + abs({}))"]), self.score(scope))
            self.weigh("factor", term, scope, f"factor {term.text}")

    def constrain(self):
        scope = list(self.pick(["", "", "", "i", "t"]))
        if self.is_real():
            term = joined("{} - {}", self.affine(scope), self.number(scope, power=1))
            self.weigh("zero", term, scope, f"constrain {term.text} == 0")
        else:
            term = self.truth(scope)
            self.weigh("factor", term, scope, f"constrain {term.text}")

    def derive(self):
        """A quantity that nothing reads."""
        scope, kind = list(self.pick(SHAPES)), self.pick(["=", "=", ">"])
        variable = Variable(f"derived{len(self.variables)}", "".join(scope), None, False, True, has_unit=kind == "=")
        term = self.affine(scope) if self.is_real() else joined("({} * {})", self.score(scope), literal(self.unit))
        term = joined("{} - {}", term, literal(0.12345 * self.unit)) if kind == ">" else term
        subscripts = f"[{', '.join(scope)}]" * bool(scope)
        self.lines.append(f"{variable.name}{subscripts} = {term.text}{' > 0' * (kind == '>')}")
        self.variables.append(variable)
        self.indices.update(scope)
        for turn in self.turns(scope):
            try:
                self.scalars.append(Scalar(element(variable.name, turn.values()), kind, [term.at(turn)], -1))
            except OutOfRange:
                continue


def mentions(text, name):
    return re.search(rf"\b{name}\b", text) is not None
