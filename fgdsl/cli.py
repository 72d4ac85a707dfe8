"""The `fgdsl` command."""

from __future__ import annotations

import argparse
import io
import os
import re
import shutil
import sys
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import fgdsl
from fgdsl.errors import DataError, Error, ModelError
from fgdsl.files.text import extension_among

_COMMANDS = {
    "run": "infer the unknowns and print them",
    "compile": "print or save the generated module",
    "explain": "show types, ranges, the schedule, and what is approximate",
    "graph": "draw the model; with data, also what is observed and the schedule",
    "check": "look for mistakes in a model, and in its data if given",
}
_OPTIONS = "query factorize learn messages rng method draws chains tol max_iterations damping ep"
_EPILOG = """\
to begin:
  fgdsl examples vote --copy models
  fgdsl run models/vote.fg --data models/data/anes96.csv

The exit code is 0 on success, 1 for a refusal, 2 for wrong usage,
3 if a run did not converge, and 130 after Ctrl-C."""


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # a label may not fit the locale's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        parsed = _parser().parse_args(arguments)
        code = _examples(parsed) if parsed.command == "examples" else _with_model(parsed)
        sys.stdout.flush()
        return code
    except Error as error:
        print(f"error: {_described(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `fgdsl compile ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _examples(parsed: argparse.Namespace) -> int:
    from fgdsl.display import examples

    if parsed.copy:
        print(*examples.copy(parsed.names or examples.names(), Path(parsed.copy)), sep="\n")
    elif parsed.names:
        print(_coloured("\n".join(map(examples.text, parsed.names)), "fg", sys.stdout), end="")
    else:
        width = max(map(len, examples.names()))
        room = max(shutil.get_terminal_size((200, 0)).columns - width - 2, 30)
        for name in examples.names():
            print(f"{name:{width}}  {textwrap.shorten(examples.title(name), room, placeholder=' ...')}")
    return 0


def _with_model(parsed: argparse.Namespace) -> int:
    from fgdsl.files.data import FORMATS
    from fgdsl.files.gathering import Gathered

    if Path(parsed.model).suffix.lower() in set(FORMATS) - {".txt"}:
        raise Error(f"{parsed.model} is data; give the model first, as in: fgdsl run MODEL.fg --data {parsed.model}")
    model, data = fgdsl.load(parsed.model), Gathered(parsed.data, parsed.set, parsed.labels)
    try:
        return _carry_out(parsed, model, data)
    except DataError as error:
        raise DataError(data.located(str(error))) from None


def _carry_out(parsed: argparse.Namespace, model: fgdsl.Model, data: dict[str, Any]) -> int:
    options = {name: value for name in _OPTIONS.split() if (value := getattr(parsed, name)) is not None}
    if parsed.command == "run":
        return _run(parsed, model, data, options)
    if parsed.command == "graph":
        drawn = model.compile(data, task=parsed.task, **options) if data or options else model
        print(drawn.draw(parsed.output, style=parsed.style) or "", end="")
    elif parsed.command == "check":
        if data:
            model.compile(data, task=parsed.task, **options).interface.bind(data)
        print(f"{parsed.model}: no mistakes found{'' if data else ' (give --data to check shapes and values too)'}")
    else:
        program = model.compile(data, task=parsed.task, **options)
        if parsed.command == "explain":
            print(program.explain(data))
        elif parsed.output:
            program.save(parsed.output)
        else:
            print(_coloured(program.source, "python", sys.stdout), end="")
    return 0


def _run(parsed: argparse.Namespace, model: fgdsl.Model, data: dict[str, Any], options: dict[str, Any]) -> int:
    writers = []  # each file is checked first, so that a slip does not waste the run
    if parsed.out:
        from fgdsl.display import export

        extension_among(export.FORMATS, parsed.out)
        sources = [Path(path) for entry in parsed.data for path in (entry, entry.partition("=")[2])]
        if Path(parsed.out).resolve() in map(Path.resolve, sources):
            raise Error(f"--out would replace the data in {parsed.out}")
        writers.append((export.write, parsed.out))
    if parsed.plot:
        from fgdsl.display import optional, plots

        extension_among(plots.FORMATS, parsed.plot)
        optional("matplotlib", "--plot")
        writers.append((plots.save, parsed.plot))
    with warnings.catch_warnings(action="ignore", category=fgdsl.ConvergenceWarning):
        result = getattr(model, parsed.task)(data, **options)
    for write, path in writers:
        write(result, path)
    print(result)
    if not result.converged:
        remedy = "--draws" if parsed.method == "gibbs" else "--max-iterations"
        print(f"warning: the run did not converge; raise {remedy}", file=sys.stderr)
    return 0 if result.converged else 3


def _coloured(text: str, language: str, stream: TextIO) -> str:
    if not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    from fgdsl.display.highlighting import for_terminal

    return for_terminal(text, language)


def _described(error: Error) -> str:
    """With the model's line in colour."""
    if not (isinstance(error, ModelError) and error.span):
        return str(error)
    line = str(error.span).partition("\n")[0]
    return str(error).replace(f"\n{line}\n", f"\n{_coloured(line, 'fg', sys.stderr).rstrip(chr(10))}\n", 1)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _messages(text: str) -> dict[str, Any]:
    chosen = {}
    for entry in _names(text):
        match = re.fullmatch(r"(.+?)\s*=\s*(?:(grid|mixture|particles)(?::(\d+))?|(point))", entry, re.IGNORECASE)
        if not match:
            raise argparse.ArgumentTypeError(f"{entry!r} is not NAME=grid[:N], point, mixture[:N] or particles[:N]")
        kind = getattr(fgdsl, (match[2] or match[4]).capitalize())
        try:
            chosen[match[1]] = kind(int(match[3])) if match[3] else kind()
        except Error as error:
            raise argparse.ArgumentTypeError(str(error)) from None
    return chosen


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version

        print(f"fgdsl {version('fgdsl')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fgdsl",
        description="Compile a model to message passing, and run it.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary.capitalize()}.", usage="%(prog)s MODEL [--data FILE] [options]"
        )
        command.add_argument("model", metavar="MODEL", help="a .fg, .bif or .uai file")
        _add_data(command.add_argument_group("data").add_argument)
        _add_output(command.add_argument_group("output").add_argument, name)
        _add_inference(command.add_argument_group("inference (defaults in brackets)").add_argument)
    summary = "list, show or copy the models that come with fgdsl"
    add = commands.add_parser("examples", help=summary, description=f"{summary.capitalize()}.").add_argument
    add("names", nargs="*", metavar="NAME", help="show these, or copy only these")
    add("--copy", metavar="FOLDER", help="copy the models, and their data, into this folder")
    return parser


def _add_data(add: Any) -> None:
    by_name = "a file's columns or keys by name, or the whole file as one array; CSV, TSV, Parquet, JSON, .npy or .npz"
    add("--data", action="append", default=[], metavar="[NAME=]FILE", help=by_name)
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="a number, a label, or JSON such as [1,2]")
    add("--labels", type=_names, default=[], metavar="A,B", help="read these columns as text, even NA or 1001")


def _add_output(add: Any, command: str) -> None:
    if command == "run":
        add("-o", "--out", metavar="FILE", help="also write every element to a .json or .csv file")
        add("--plot", metavar="FILE", help="also plot the result to a .png, .svg or .pdf file")
    elif command == "compile":
        add("-o", "--output", metavar="FILE", help="save the module here")
    elif command == "graph":
        add("-o", "--output", metavar="FILE", help="a .svg, .png, .pdf or .dot file; without it, SVG is printed")
        add("--style", choices=["forney", "bipartite", "bayes", "mrf"], default="forney", help="the notation (forney)")


def _add_inference(add: Any) -> None:
    add("--task", choices=["infer", "filter", "most_probable"], default="infer", help="what to compute (infer)")
    add("--query", type=_names, metavar="A,B", help="the variables to report (all that are not wholly observed)")
    add("--learn", type=_names, metavar="A,B", help="fit these inputs by maximum evidence")
    add("--factorize", type=_names, metavar="A,B", help="treat these variables' elements as independent")
    add("--messages", type=_messages, metavar="A=TYPE,...", help="grid[:N], point, mixture[:N] or particles[:N]")
    add("--method", choices=["messages", "gibbs"], help="how to infer (messages)")
    add("--chains", type=int, metavar="N", help="of Gibbs sampling (4)")
    add("--draws", type=int, metavar="N", help="in each chain (1000)")
    add("--rng", type=int, metavar="SEED", help="the seed of draws and of a fit's starts (0)")
    add("--tol", type=float, help="the error at which loops stop (1e-6)")
    add("--max-iterations", type=int, metavar="N", help="the most sweeps of a loop (200) or a fit (2000)")
    add("--damping", type=float, metavar="SHARE", help="of an old message that is kept (adaptive)")
    add("--ep", choices=["auto", "robust", "plain"], help="how far EP sites may widen a belief (auto)")
