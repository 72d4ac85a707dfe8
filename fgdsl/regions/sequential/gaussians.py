"""Kernels on the Gaussians of components: `mean` is (K, D) and `cov` is (K, D, D), and k picks one.

A function of n slots is seen through 2n + 1 sigma points, as a line plus noise. That is exact if it is linear.
"""

from __future__ import annotations

import math

import numpy as np

from fgdsl.arrays import Floats, Integers
from fgdsl.kernels import borrowing, fused, kernel, nested

VANISHED = 1e-13  # what is left of a variance that has been explained away entirely
MATCH = 1e-6  # how closely, in relative terms, a certain value must be met
TRACE = 1e-11  # of a prediction's covariance, added to a posterior's so that a slope shows where that is certain
SHARP = 5.0  # an observation's variance over its noise, above which the line is fitted again about the posterior
SETTLED, MOST_TURNS, FULL_TURNS = 1e-3, 60, 8  # in deviations; later turns go half the way
UNSETTLED = 10  # the misfits for which a line counts if it does not settle
OPERATIONS = ("add", "sub", "mul", "truediv", "pow", "abs", "sqrt", "exp", "log", "sin", "cos", "tanh")


@fused
def _factorise(cov: Floats, k: int, slots: Integers, root: Floats) -> None:
    """The lower Cholesky factor of some slots, with a column of zeros for each that those before it determine."""
    for i in range(len(slots)):
        for j in range(i + 1):
            rest = cov[k, slots[i], slots[j]]
            for n in range(j):
                rest -= root[i, n] * root[j, n]
            if j < i:
                root[i, j] = rest / root[j, j] if root[j, j] > 0 else 0.0
            else:
                root[i, i] = math.sqrt(rest) if rest > 0 and rest > VANISHED * cov[k, slots[i], slots[i]] else 0.0


@fused
def _spread(mean: Floats, k: int, slots: Integers, root: Floats, points: Floats, lane: int) -> None:
    n = len(slots)
    reach = math.sqrt(n if n > 3 else 3)
    for i in range(n):
        centre = points[0, lane, i] = mean[k, slots[i]]
        for j in range(n):
            offset = reach * root[i, j] if j <= i else 0.0
            points[1 + j, lane, i], points[1 + n + j, lane, i] = centre + offset, centre - offset


@fused
def _define(
    mean: Floats,
    cov: Floats,
    k: int,
    slots: Integers,
    outputs: Integers,
    root: Floats,
    points: Floats,
    values: Floats,
    noise: Floats,
    work: Floats,
) -> bool:
    """Set the outputs to the regression of `values` on `points`, plus noise. Tell whether a line fits them badly."""
    n, width = len(slots), noise.shape[2]
    square = n if n > 3 else 3
    reach = math.sqrt(square)
    for o in range(len(outputs)):  # work[0] takes the slopes, and work[1] a root of what they leave unexplained
        level = middle = values[0, k, o]
        for i in range(n):
            level += (values[1 + i, k, o] + values[1 + n + i, k, o] - 2 * middle) / (2 * square)
        work[1, n, o] = math.sqrt(1 - n / square) * (middle - level)
        centre = level
        for i in range(n - 1, -1, -1):
            above, below = values[1 + i, k, o], values[1 + n + i, k, o]
            work[1, i, o] = ((above + below) / 2 - level) / reach
            slope = (above - below) / (2 * reach)
            for j in range(i + 1, n):
                slope -= root[j, i] * work[0, j, o]
            work[0, i, o] = slope / root[i, i] if root[i, i] > 0 else 0.0
            centre += work[0, i, o] * (mean[k, slots[i]] - points[0, k, i])
        mean[k, outputs[o]] = centre
        for j in range(mean.shape[1]):
            total = 0.0
            for i in range(n):
                total += work[0, i, o] * cov[k, slots[i], j]
            cov[k, outputs[o], j] = cov[k, j, outputs[o]] = total
    is_bent = False
    for o in range(len(outputs)):
        for p in range(o + 1):
            own, bend, line = noise[k, o, p % width] if o // width == p // width else 0.0, 0.0, 0.0
            for i in range(n):
                line += work[0, i, o] * cov[k, slots[i], outputs[p]]
            for i in range(n + 1):
                bend += work[1, i, o] * work[1, i, p]
            cov[k, outputs[o], outputs[p]] = cov[k, outputs[p], outputs[o]] = line + bend + own
            is_bent |= o == p and bend > 0.5 * own + 0.01 * line
    return is_bent


@fused
def _condition(mean: Floats, cov: Floats, k: int, slots: Integers, values: Floats, is_white: bool) -> float:
    """Fix slots at `values[k]` where those are not NaN, and give their log density. `is_white` values count sds."""
    size, log_density = mean.shape[1], 0.0
    for n in range(len(slots)):
        slot, value = slots[n], values[k, n]
        if value != value:
            continue
        var = cov[k, slot, slot]
        if is_white:
            value = mean[k, slot] + (value * math.sqrt(var) if var > 0 else 0.0)
        error = value - mean[k, slot]
        if var <= 1e-26 * value * value:
            scale = 0.0
            for i in range(size):
                scale += abs(mean[k, i])
            log_density += 0.0 if abs(error) <= MATCH * scale else -math.inf
        else:
            log_density -= 0.5 * (error * error / var + math.log(2 * math.pi * var))
            for i in range(size):
                if i != slot and cov[k, i, slot] != 0:
                    gain, before = cov[k, i, slot] / var, cov[k, i, i]
                    mean[k, i] += gain * error
                    for j in range(i + 1):
                        if j != slot:
                            cov[k, i, j] = cov[k, j, i] = cov[k, i, j] - gain * cov[k, slot, j]
                    if cov[k, i, i] <= VANISHED * before:
                        cov[k, i, i] = 0.0
        mean[k, slot] = value
        for i in range(size):
            if i == slot or cov[k, i, i] == 0:
                for j in range(size):
                    cov[k, i, j] = cov[k, j, i] = 0.0
    return log_density


@borrowing
def is_sharp(cov: Floats, outputs: Integers, values: Floats, noise: Floats) -> bool:
    """Whether observing the outputs would leave some component far narrower than where its line was fitted."""
    for k in range(len(cov)):
        for o in range(len(outputs)):
            if (
                values[0, o] == values[0, o]
                and cov[k, outputs[o], outputs[o]] > SHARP * noise[k, o, o % noise.shape[2]]
            ):
                return True
    return False


@borrowing
def follow(mean: Floats, cov: Floats, prior: Floats, slots: Integers, centre: Floats, about: Floats, turn: int) -> bool:
    """Move the belief about which lines are fitted, `centre` and `about`, to the posterior. Tell if it was there."""
    has_settled, stride = turn > 0, 1.0 if turn < FULL_TURNS else 0.5
    for k in range(len(mean)):
        for i in slots:
            sd = math.sqrt(abs(cov[k, i, i] + TRACE * prior[k, i, i]))
            change = abs(mean[k, i] - centre[k, i]) + abs(sd - math.sqrt(abs(about[k, i, i])))
            has_settled &= not change > SETTLED * sd
            centre[k, i] = stride * mean[k, i] + (1 - stride) * centre[k, i]
            for j in slots:
                about[k, i, j] = stride * (cov[k, i, j] + TRACE * prior[k, i, j]) + (1 - stride) * about[k, i, j]
    return has_settled


@nested
def _copy(mean: Floats, cov: Floats, new_mean: Floats, new_cov: Floats, k: int) -> None:
    """From the one Gaussian of the first pair to number k of the second."""
    for i in range(mean.shape[1]):
        new_mean[k, i] = mean[0, i]
        for j in range(mean.shape[1]):
            new_cov[k, i, j] = cov[0, i, j]


@nested
def _revise(
    mean: Floats, cov: Floats, k: int, kept: Integers, new_mean: Floats, new_cov: Floats, j: int, work: Floats
) -> None:
    """Give the kept slots belief number j, and leave the law of the others given those as it is."""
    size, n, root = mean.shape[1], len(kept), work[0]
    _factorise(cov, k, kept, root)
    for d in range(size):  # work[1] takes the regression of each slot on the kept ones
        for a in range(n):
            rest = cov[k, kept[a], d]
            for b in range(a):
                rest -= root[a, b] * work[1, b, d]
            work[1, a, d] = rest / root[a, a] if root[a, a] > 0 else 0.0
        for a in range(n - 1, -1, -1):
            rest = work[1, a, d]
            for b in range(a + 1, n):
                rest -= root[b, a] * work[1, b, d]
            work[1, a, d] = rest / root[a, a] if root[a, a] > 0 else 0.0
    for a in range(n):
        root[0, a] = new_mean[j, kept[a]] - mean[k, kept[a]]
        for d in range(size):
            total = 0.0
            for b in range(n):
                total += (new_cov[j, kept[a], kept[b]] - cov[k, kept[a], kept[b]]) * work[1, b, d]
            work[2, a, d] = total
    for d in range(size):
        for a in range(n):
            mean[k, d] += work[1, a, d] * root[0, a]
            for e in range(size):
                cov[k, d, e] += work[1, a, d] * work[2, a, e]


# All components at once


@borrowing
def sigma_points(mean: Floats, cov: Floats, slots: Integers, roots: Floats, points: Floats) -> None:
    for k in range(len(mean)):
        _factorise(cov, k, slots, roots[k])
        _spread(mean, k, slots, roots[k], points, k)


@borrowing
def define(
    mean: Floats,
    cov: Floats,
    slots: Integers,
    outputs: Integers,
    roots: Floats,
    points: Floats,
    values: Floats,
    noise: Floats,
    work: Floats,
) -> float:
    """Gives the share of the components in which a line fits badly."""
    misfits = 0
    for k in range(len(mean)):
        misfits += _define(mean, cov, k, slots, outputs, roots[k], points, values, noise, work)
    return misfits / len(mean)


@borrowing
def condition(mean: Floats, cov: Floats, slots: Integers, values: Floats, is_white: bool, log_weights: Floats) -> None:
    for k in range(len(mean)):
        log_density = _condition(mean, cov, k, slots, values, is_white)
        log_weights[k] += 0.0 if is_white else log_density


@borrowing
def revise(mean: Floats, cov: Floats, kept: Integers, new_mean: Floats, new_cov: Floats, work: Floats) -> None:
    for k in range(len(mean)):
        _revise(mean, cov, k, kept, new_mean, new_cov, k, work)


# One component along a whole chain


@nested
def _evaluate(tape: Integers, registers: Floats, lanes: int) -> None:
    """Each line of the tape holds an operation, and the registers of its result and its two operands."""
    for line in range(len(tape)):
        code, result, left, right = tape[line, 0], tape[line, 1], tape[line, 2], tape[line, 3]
        for lane in range(lanes):
            a, b = registers[lane, 0, left], registers[lane, 0, right]
            if code < 4:
                value = a + b if code == 0 else a - b if code == 1 else a * b if code == 2 else a / b
            elif code < 8:
                value = a**b if code == 4 else abs(a) if code == 5 else np.sqrt(a) if code == 6 else np.exp(a)
            else:
                value = np.log(a) if code == 8 else np.sin(a) if code == 9 else np.cos(a) if code == 10 else np.tanh(a)
            registers[lane, 0, result] = value


@kernel
def forward(
    rows: Integers,
    layouts: Integers,
    integers: Integers,
    floats: Floats,
    tape: Integers,
    registers: Floats,
    work: Floats,
    means: Floats,
    covs: Floats,
    is_refined: bool,
) -> tuple[float, int, int]:
    """Filter into `means` and `covs`, one for each step; if `is_refined`, linearising about what they hold now.

    `tape.Tape` tells the arguments. Gives the log evidence, how many rows are far from linear, and a row that failed.
    """
    size, zero = means.shape[1], np.intp(0)
    mean, cov, about = np.zeros((1, size)), np.zeros((1, size, size)), np.zeros((1, size, size))
    centre, prior_mean, prior = np.zeros((1, size)), np.zeros((1, size)), np.zeros((1, size, size))
    values, seen, root = np.zeros((len(registers), 1, size)), np.zeros((1, size)), work[2]
    log_evidence, misfits, noises = 0.0, 0, np.zeros(size * size)
    for number in range(len(rows)):
        step, which, row = rows[number, 0], rows[number, 1], rows[number, 2]
        n, data, m, width = layouts[which, 0], layouts[which, 1], layouts[which, 2], layouts[which, 3]
        results, start, at = layouts[which, 6], layouts[which, 7] + row * (n + m), layouts[which, 8] + row * (data + m)
        slots, outputs = integers[start : start + n], integers[start + n : start + n + m]
        if is_refined:
            for i in slots:
                centre[0, i] = means[step, i]
                for j in slots:
                    about[0, i, j] = covs[step, i, j] + TRACE * cov[0, i, j]
        for o in range(m):
            seen[0, o] = floats[at + data + o]
        for turn in range(MOST_TURNS):
            _factorise(about if is_refined or turn else cov, zero, slots, root)
            _spread(centre if is_refined or turn else mean, zero, slots, root, registers, zero)
            for lane in range(2 * n + 1):
                for i in range(data):
                    registers[lane, 0, n + i] = floats[at + i]
            _evaluate(tape[layouts[which, 4] : layouts[which, 5]], registers, 2 * n + 1)
            for o in range(m):
                for lane in range(2 * n + 1):
                    values[lane, 0, o] = registers[lane, 0, integers[results + o]]
            for o in range(m * width):
                noises[o] = registers[0, 0, integers[results + m + o]]
            noise = noises[: m * width].reshape((1, m, width))
            misfits += _define(mean, cov, zero, slots, outputs, root, registers, values, noise, work) and not turn
            for o in outputs:
                log_evidence += 0 * (mean[0, o] + cov[0, o, o])
            iterates = turn > 0 or (layouts[which, 9] > 0 and not is_refined and is_sharp(cov, outputs, seen, noise))
            if iterates:
                _copy(mean, cov, prior_mean, prior, zero)
            log_density = _condition(mean, cov, zero, outputs, seen, np.bool_(zero))
            misfits += UNSETTLED * (turn + 1 == MOST_TURNS)
            if not iterates or turn + 1 == MOST_TURNS or follow(mean, cov, prior, slots, centre, about, turn):
                log_evidence += log_density
                break
            _copy(prior_mean, prior, mean, cov, zero)
        if not log_evidence > -math.inf:
            return log_evidence, misfits, number
        if number + 1 == len(rows) or rows[number + 1, 0] != step:
            for each in range(step, rows[number + 1, 0] if number + 1 < len(rows) else len(means)):
                _copy(mean, cov, means, covs, each)
    return log_evidence, misfits, -1


@kernel
def backward(means: Floats, covs: Floats, last: Integers, work: Floats) -> None:
    """Turn the filter's beliefs into the smoother's. `last` holds the last step of each slot's element."""
    kept = np.empty(last.shape[1], last.dtype)
    for step in range(len(means) - 2, -1, -1):
        count = 0
        for slot in range(last.shape[1]):
            if last[step, slot] > step:
                kept[count] = slot
                count += 1
        _revise(means, covs, step, kept[:count], means, covs, step + 1, work)
