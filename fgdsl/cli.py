"""The `fgdsl` command."""

from __future__ import annotations

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fgdsl
from fgdsl.errors import DataError, Error

_COMMANDS = {
    "run": "infer the unknowns and print them",
    "compile": "print or save the generated module",
    "explain": "show types, ranges, the schedule, and what is approximate",
    "check": "look for mistakes in a model, and in its data if given",
}
_OPTIONS = ("query", "factorize", "learn", "rng", "method", "draws", "chains", "tol", "max_iterations", "damping", "ep")


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit with 0 on success, 1 on a refusal, 2 on wrong usage, 3 if a run did not converge, and 130 on Ctrl-C."""
    parsed = _parser().parse_args(arguments)
    try:
        return _carry_out(parsed)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `fgdsl compile ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _carry_out(parsed: argparse.Namespace) -> int:
    model, data = fgdsl.load(parsed.model), _gather(parsed.data, parsed.set)
    options = {name: value for name in _OPTIONS if (value := getattr(parsed, name)) is not None}
    if parsed.command == "check":
        if data:
            model.compile(data, task=parsed.task, **options).interface.bind(data)
        print(f"{parsed.model}: no mistakes found{'' if data else ' (give --data to check shapes and values too)'}")
        return 0
    program = model.compile(data, task=parsed.task, **options)
    if parsed.command == "explain":
        print(program.explain(data))
    elif parsed.command == "compile":
        program.save(parsed.output) if parsed.output else print(program.source, end="")
    else:
        with warnings.catch_warnings(action="ignore", category=fgdsl.ConvergenceWarning):
            result = program.run(data)
        print(result)
        if not result.converged:
            print("warning: the run did not converge; raise --max-iterations", file=sys.stderr)
            return 3
    return 0


def _gather(files: Sequence[str], settings: Sequence[str]) -> dict[str, Any]:
    """All the data. `--set` replaces what a file gives, but two files may not give one name."""
    from fgdsl.files.data import read_array, read_named

    data: dict[str, Any] = {}
    for entry in files:
        name, equals, path = entry.partition("=")
        found = {name: read_array(path)} if equals and not Path(entry).exists() else read_named(entry)
        if twice := sorted(data.keys() & found.keys()):
            raise DataError(f"{entry} gives {', '.join(twice)}, which an earlier --data gives too")
        data |= found
    for entry in settings:
        name, equals, text = entry.partition("=")
        if not (name and equals):
            raise DataError(f"--set takes NAME=VALUE, not {entry!r}")
        data[name] = _literal(text, name)
    return data


def _literal(text: str, name: str) -> Any:
    """A number, a JSON value, or else a label."""
    for convert in (json.loads, float):
        try:
            return convert(text)
        except (ValueError, RecursionError):
            continue
    if text.startswith(("[", "{")):
        raise DataError(f"--set {name}: {text[:60]} is not valid JSON")
    return text


def _parser() -> argparse.ArgumentParser:
    def names(text: str) -> list[str]:
        return [name.strip() for name in text.split(",")]

    parser = argparse.ArgumentParser(prog="fgdsl", description="Compile a model to message passing, and run it.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        add = command.add_argument
        add("model", help="a .fg, .bif or .uai file")
        add(
            "--data",
            action="append",
            default=[],
            metavar="[NAME=]FILE",
            help="a file's columns or keys by name, or the whole file as one array",
        )
        add("--set", action="append", default=[], metavar="NAME=VALUE", help="a number, a label, or JSON such as [1,2]")
        add("--task", choices=["infer", "filter", "most_probable"], default="infer", help="what to compute (infer)")
        add("--query", type=names, metavar="A,B", help="the variables to report (all that are not wholly observed)")
        add("--factorize", type=names, metavar="A,B", help="treat these variables' elements as independent")
        add("--learn", type=names, metavar="A,B", help="fit these inputs by maximum evidence")
        add("--rng", type=int, metavar="SEED", help="the seed of a fit's starts (0)")
        add("--method", choices=["messages", "gibbs"], help="how to infer (messages)")
        add("--chains", type=int, metavar="N", help="of Gibbs sampling (4)")
        add("--draws", type=int, metavar="N", help="in each chain (1000)")
        add("--tol", type=float, help="the error at which loops stop (1e-6)")
        add("--max-iterations", type=int, metavar="N", help="the most sweeps of a loop (200)")
        add("--damping", type=float, help="the share of an old message that is kept (adaptive)")
        add("--ep", choices=["auto", "robust", "plain"], help="how far EP sites may widen a belief (auto)")
        if name == "compile":
            add("-o", "--output", metavar="FILE", help="save the module here")
    return parser
