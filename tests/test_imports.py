"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fgdsl"
LAYERS = [
    "errors",
    "caching",
    "arrays",
    "threads",
    "kernels",
    "tracing",
    "rules",
    "regions",
    "runtime",
    "fitting",
    "alternation",
    "partitions",
    "files",
    "message_types",
    "compiler.syntax",
    "compiler.semantics",
    "compiler.graph",
    "compiler.schedule",
    "compiler.sequential",
    "compiler",
    "draws",
    "online",
    "origins",
    "program",
    "saved",
    "stream",
    "model",
    "display",
    "cli",
]


def layer(module):
    return next((n for n, name in enumerate(LAYERS) if f"{module}.".startswith(f"fgdsl.{name}.")), len(LAYERS))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_imports_only_those_below(name):
    modules = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    own = {module: path for module, path in modules.items() if layer(module) == LAYERS.index(name)}
    assert own
    for module, path in own.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fgdsl"):
                assert all(layer(f"{node.module}.{each.name}") <= layer(module) for each in node.names), module
