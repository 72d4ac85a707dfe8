"""Random models that no oracle solves. Their approximate answers must not depend on the spelling."""

import re
import warnings
from collections import Counter

import numpy as np
from random_models.comparison import Spelling, elements
from random_models.generator import RandomModel, Scalar, Term, Variable, joined, literal
from random_models.oracle import Unsuitable, in_order

import fgdsl

RESPELLINGS = ["renamed", "reordered", "permuted", "rescaled", "separated", "labelled", "advanced"]
TOLERANCE, MONTE_CARLO = 2e-3, 0.2  # in standard deviations, for loops that stop at 1e-6 and for draws


class CurvedModel(RandomModel):
    """Adds what needs EP, tangents, ties, a grid or particles."""

    def __init__(self, seed, unit=1.0):
        self.priors = []
        super().__init__(seed, unit)
        self.variables += self.priors

    def pure(self, scope):
        """An affine expression without a unit."""
        return joined("({} / {})", self.affine(scope, 1), literal(self.unit))

    def parameter(self, kind, arguments):
        name = f"prior{len(self.priors)}"
        self.priors.append(Variable(name, "", None, False, has_unit=False))
        self.lines.append(f"{name} ~ {kind}({arguments})")
        self.scalars.append(Scalar(name, kind, [arguments], -1))
        return Term(name, lambda at: name)

    def law(self, variable, scope, whole):
        if whole or variable.states not in (None, [0, 1]) or self.chance(0.3 if variable.observed else 0.85):
            return super().law(variable, scope, whole)
        unit = literal(self.unit)
        if variable.states:
            kind = self.pick(["Probit", "Logit", "Flip", "Bernoulli"])
            terms = [self.parameter("Beta", "2, 3") if kind == "Bernoulli" else self.pure(scope)]
            terms = [joined("{} > 0.123", *terms), literal(0.1)] if kind == "Flip" else terms
        elif (shape := self.pick(["tails", "tails", "spread", "prior", "curve", "product"])) == "tails":
            kind, form = self.pick([("StudentT", "df=4, loc={}"), ("Laplace", "loc={}")])
            terms = [joined(form, self.affine(scope)), joined("scale={}", unit)]
        else:
            kind, mean, variance = "Normal", self.affine(scope), joined("{}^2", unit)
            if shape == "spread":
                mean, variance = self.number(scope, power=1), joined("{} * exp({} / 3)", variance, self.pure(scope))
            elif shape == "prior":
                variance = joined("{} / {}", variance, self.parameter("Gamma", "shape=3, rate=2"))
            elif shape == "curve":
                mean = joined("tanh({} / 3) * {}", self.pure(scope), unit)
            else:
                mean = joined("{} * (2 + {} / 4)", self.affine(scope, 2), self.pure(scope))
            terms = [mean, variance]
        text = ", ".join(term.text for term in terms)
        return f"~ {kind}({text})", lambda at: (kind, [term.at(at) for term in terms])


def answer(spelling):
    """Each element's mean and standard deviation in the model's unit, and the result; or why there is none."""
    try:
        with warnings.catch_warnings(action="ignore", category=fgdsl.ConvergenceWarning):
            result = fgdsl.parse("\n".join(spelling.lines)).infer(spelling.marked(), query=spelling.query)
    except fgdsl.Error as error:
        return f"refused: {getattr(error, 'message', error)}"
    units = {v.name: spelling.model.unit if v.has_unit and not v.states else 1 for v in spelling.model.variables}
    moments = {
        original: np.array([np.asarray(belief.mean)[position], np.asarray(belief.sd)[position]]) / units[variable]
        for name, belief in result.items()
        if (variable := spelling.names.get(name, name)) in units
        for position, original in elements(spelling, name, belief.shape, belief.along)
    }
    assert not np.isnan(list(moments.values())).any(), "the result has a NaN"
    return (moments, result) if result.converged else "not converged"


def tolerance(result):
    notes = " ".join(result.approximations)
    if size := re.search(r"effective sample size is (\d+)", notes):
        return max(MONTE_CARLO, 6 / np.sqrt(int(size[1])))
    return MONTE_CARLO if "draws" in notes or "particles" in notes else TOLERANCE


def gaps(first, second):
    """How far apart each element's means and standard deviations are, in standard deviations."""
    with np.errstate(invalid="ignore"):
        return {
            name: np.nan_to_num(np.abs(first[name] - second[name]).max() / max(first[name][1], second[name][1], 0.05))
            for name in first.keys() & second.keys()
        }


def spellings(seed, respellings):
    yield "", Spelling(CurvedModel(seed))
    for respelling in respellings:
        spelling = Spelling(CurvedModel(seed, [1e-3, 1e4][seed % 2] if respelling == "rescaled" else 1.0))
        written = str(spelling)
        getattr(spelling, respelling, lambda: None)()
        if respelling == "rescaled" or str(spelling) != written:
            yield respelling, spelling


def compare(original, respelled, same_unit=True):
    if isinstance(respelled, str):
        assert respelled == "not converged", respelled
        return respelled
    found = gaps(original[0], respelled[0])
    worst = max(found, key=found.get, default=None)
    limit = max(tolerance(original[1]), tolerance(respelled[1]))
    assert not worst or found[worst] < limit, f"{worst} is {respelled[0][worst]}, not {original[0][worst]}"
    evidences = original[1].log_evidence, respelled[1].log_evidence
    assert not same_unit or abs(np.subtract(*evidences)) < 2 * limit, f"the log evidences are {evidences}"
    return "same"


def outcomes(seed):
    (_, first), *others = spellings(seed, RESPELLINGS)
    try:
        in_order(first.model.scalars)
    except Unsuitable:
        return
    if isinstance(original := answer(first), str) or original[1].exact:
        yield original.partition(":")[0] if isinstance(original, str) else "exact"
        return
    for respelling, spelling in others:
        try:
            yield compare(original, answer(spelling), spelling.model.unit == 1)
        except Exception as error:
            error.add_note(f"seed {seed}, {respelling}:\n{spelling}")
            raise


def tally(seeds):
    return Counter(outcome for seed in seeds for outcome in outcomes(seed))
