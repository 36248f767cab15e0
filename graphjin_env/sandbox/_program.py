"""Reads the tool calls out of a JavaScript program. Nothing is executed: there is no control flow or arithmetic."""

from __future__ import annotations

import re
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?(?:\*/|\Z)
      | (?P<keep> (?P<quote>["'`]) (?:\\.|(?!(?P=quote))[^\\])* (?:(?P=quote)|\\?\Z) | [\w$.]+ | \S )""",
    re.VERBOSE | re.DOTALL,
)
_TOOLS = ("query_catalog", "execute_graphql", "final")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}

# The keys of a call's object argument. A value is None when it is an expression, and not one literal.
Arguments = dict[str, str | None]


def calls(program: str) -> Iterator[tuple[str, Arguments]]:
    """The complete tool calls, in the order in which they are written."""
    tokens = [match["keep"] for match in _TOKEN.finditer(program) if match["keep"]]
    constants: dict[str, str | None] = {}
    position = 0
    while position < len(tokens):
        name, following = tokens[position], tokens[position + 1 : position + 4]
        position += 1
        if name in _TOOLS and following[:1] == ["("]:
            arguments, position = _arguments(tokens, position, constants)
            if arguments is not None:
                yield name, arguments
        elif len(following) == 3 and following[0] == "=":
            constants[name] = None if following[2] in ("+", ".") else _literal(following[1], constants)


def _arguments(tokens: list[str], start: int, constants: dict[str, str | None]) -> tuple[Arguments | None, int]:
    """Read from an opening parenthesis to its partner, and say where that is."""
    arguments: Arguments = {}
    entry: list[str] = []
    depth = 0
    for position in range(start, len(tokens)):
        token = tokens[position]
        if depth == 2 and token in (",", "}"):
            if entry:
                value = entry[2:] or entry  # {query} is short for {query: query}
                arguments[entry[0].strip("\"'")] = _literal(value[0], constants) if len(value) == 1 else None
            entry = []
        elif depth >= 2:
            entry.append(token)
        depth += (token in ("(", "{", "[")) - (token in (")", "}", "]"))
        if depth == 0:
            return arguments, position
    return None, len(tokens)


def _literal(token: str, constants: dict[str, str | None]) -> str | None:
    if token[0] in "\"'`" and not (token[0] == "`" and "${" in token):
        return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1], flags=re.DOTALL)
    return token if re.fullmatch(r"[\d.]+", token) else constants.get(token)
