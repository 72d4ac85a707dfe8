"""Seeded damage to the files that fgdsl reads."""

import random
import re
import warnings

import numpy as np
from random_models.comparison import Spelling
from random_models.generator import RandomModel

import fgdsl
from fgdsl.compiler.syntax.vocabulary import DISTRIBUTIONS, FUNCTIONS

BIF = """network lawn { property "by hand"; }
variable rain { type discrete [ 2 ] { no, yes }; }
variable hose { type discrete [ 3 ] { off, "a little", on }; property x = 1; }
variable wet { type discrete [ 2 ] { no, yes }; }
probability ( rain ) { table 0.8, 0.2; }  // a comment
probability ( hose | rain ) { (no) 0.5, 0.2, 0.3; (yes) 0.9, 0.1, 0.0; }
probability ( wet | rain, hose ) { default 0.1, 0.9; (no, off) 1.0, 0.0; } /* another */
"""
UAI = "BAYES\n3\n2 2 3\n3\n1 0\n2 0 1\n2 1 2\n\n2\n0.4 0.6\n4\n0.1 0.9 0.7 0.3\n6\n0.2 0.3 0.5 0 0.5 0.5\n"
ALIST = "4 2\n2 3\n1 2 2 1\n3 3\n1 0\n1 2\n1 2\n2 0\n1 2 3\n2 3 4\n"
CODE = fgdsl.parse("bit[n] in {0, 1}; constrain xor(bit[H[c]]) == 0")

NUMBERS = ["0", "1", "2", "3", "-1", "0.5", "1e308", "1e-320", "1000000000000", "9" * 30, "٣", "²", "nan", "inf"]
WORDS = [*"()[]{},;:~=<+-*/^@|\"'#\\\0\r\u2028\ud800", "==", "/*", "//", '"a"', "[0]", "[:]", "[t]", "[t-1]", "[1,2]"]
WORDS += [
    *sorted(FUNCTIONS),
    *DISTRIBUTIONS,
    "in",
    "Real",
    "index",
    "factor",
    "constrain",
    "not",
    "and",
    "var",
    "sd",
    *"tiuv",
]
WORDS += ["var", "sd", *"tiuv", "table", "default", "variable", "MARKOV", "__debug__"]
TOKEN = re.compile(r"[0-9.]+|\w+|\s+|.")


def mutated(text, rng):
    """Most changes put a token in the place of one like it, so that the damage gets past the grammar."""
    tokens = TOKEN.findall(text)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        pattern = rng.choice([r"[0-9.]+", r"[a-z]\w*", r"[a-z]\w*", r"[A-Z]\w*|[-+*/@<>^]", r"(?s).+"])
        alike = [n for n, token in enumerate(tokens) if re.fullmatch(pattern, token)] or [0]
        place, change = rng.choice(alike), rng.random()
        if change < 0.75:
            others = [word for word in NUMBERS + WORDS if re.fullmatch(pattern, word)]
            tokens[place] = rng.choice(others if rng.random() < 0.4 else [tokens[n] for n in alike])
        elif change < 0.85:
            tokens[place] += rng.choice(NUMBERS + WORDS)
        elif change < 0.93:
            tokens[place : place + rng.randint(1, 5)] = [""]
        else:
            tokens[place:place] = tokens[(start := rng.randrange(len(tokens))) : start + rng.randint(1, 30)]
    return "".join(tokens)


def read_and_run(seed, folder):
    """Read a damaged file, and use whatever is read. Only an fgdsl.Error may come out."""
    rng, kind = random.Random(seed), ["fg", "fg", "fg", "bif", "uai", "alist"][seed % 6]
    spelling = Spelling(RandomModel(seed)) if kind == "fg" else None
    texts = {"bif": BIF, "uai": UAI.replace("BAYES", rng.choice(["BAYES", "MARKOV"])), "alist": ALIST}
    path, text = folder / f"damaged.{kind}", mutated(texts.get(kind) or "\n".join(spelling.lines), rng)
    path.write_bytes(text.encode(errors="surrogatepass"))
    if kind == "alist":
        model, data = CODE, {"H": fgdsl.read_alist(path)}
    else:
        model, data = fgdsl.load(path), spelling.marked() if spelling else {}
    run = rng.choice([model.infer, model.infer, model.most_probable, model.filter if spelling else model.infer])
    with warnings.catch_warnings(action="ignore", category=fgdsl.ConvergenceWarning):
        result = run(data, max_iterations=3)
    assert not np.isnan(getattr(result, "log_evidence", 0)) and str(result)
