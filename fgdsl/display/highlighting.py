"""Colours for models and for generated code. Pygments finds the lexer under the name "fg"."""

from __future__ import annotations

from typing import ClassVar

from pygments import highlight
from pygments.formatters import HtmlFormatter, TerminalFormatter
from pygments.lexer import Lexer, RegexLexer, bygroups, words
from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Text, Whitespace

from fgdsl.compiler.syntax.vocabulary import FUNCTIONS


class ModelLexer(RegexLexer):
    name = "fgdsl"
    aliases = ("fg", "fgdsl")
    filenames = ("*.fg",)
    tokens: ClassVar = {
        "root": [
            (r"\s+", Whitespace),
            (r"#.*", Comment.Single),
            (r"\"[^\"\n]*\"|'[^'\n]*'", String),
            (r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", Number),
            (r"(~)(\s*)([^\W\d]\w*)", bygroups(Operator, Whitespace, Name.Class)),
            (r"(factor|constrain|index|in|Real)\b", Keyword),
            (r"(and|or|not)\b", Operator.Word),
            (words(sorted(FUNCTIONS), suffix=r"(?=\s*\()"), Name.Builtin),
            (r"\w+", Name),
            (r"[-+*/@^<>=!~]", Operator),
            (r"[][(){},:;]", Punctuation),
            (r".", Text),
        ]
    }


def _lexer(language: str) -> Lexer:
    return ModelLexer() if language == "fg" else PythonLexer()


def for_terminal(text: str, language: str) -> str:
    return highlight(text, _lexer(language), TerminalFormatter())


def as_html(text: str, language: str) -> str:
    """It brings its own background, so that it reads under a dark theme too."""
    formatter = HtmlFormatter(noclasses=True, prestyles="color: black; background: #f8f8f8; padding: 0.5em")
    return highlight(text, _lexer(language), formatter)
