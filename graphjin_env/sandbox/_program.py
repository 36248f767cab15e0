"""Parses and follows the straight-line JavaScript that the plain engine knows, and refuses everything else."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ._session import Session

Node = tuple[Any, ...]

FUNCTIONS = ("query_catalog", "execute_graphql", "final", "console.log", "JSON.stringify", "String")
METHODS = ("toString", "toLocaleString", "toFixed")

_MAX_LENGTH = 20_000
_MAX_CHARACTERS = 1_000_000  # in all of a program's values. Even without a loop, it can keep doubling a string.
_TOKEN = re.compile(
    r"""(?P<space> \s+ | //[^\n]* | /\*.*?\*/ )
      | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' | `(?:\\.|[^`\\])*`
      | \d+(?:\.\d+)? | [\w$]+ | \?\. | \?\? | \|\| | \+\+ | => | \S""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_TEMPLATE_PART = re.compile(r"\$\{((?:[^{}]|\{[^{}]*\})*)\}|((?:\\.|\$(?!\{)|[^\\$])+)|.", re.DOTALL)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "v": "\v", "0": "\0", "\n": ""}
_NAME = re.compile(r"[A-Za-z_$][\w$]*")
_CONSTANTS = {"true": True, "false": False, "null": None, "undefined": None}
_RESERVED = re.compile(
    "await|break|case|catch|class|const|continue|default|delete|do|else|export|finally|for|function|if|import|in|"
    "instanceof|let|new|return|switch|this|throw|try|typeof|var|void|while|with|JSON|console|"
    + "|".join([*_CONSTANTS, *FUNCTIONS])
)


class ProgramRun:
    """Runs one turn's program. `variables` last from one turn to the next.

    Values are those of JSON, and None stands for both null and undefined.
    """

    def __init__(self, program: str, session: Session, variables: dict[str, Any]) -> None:
        self.results: list[dict[str, Any]] = []  # what the tool calls and `console.log` gave, and any error
        self.final: list[Any] | None = None  # the arguments of `final`, if it was called
        self.followed = True
        self._session, self._variables, self._characters = session, variables, 0
        try:
            for statement in _parse(program):
                self._value(statement)
        except _End:
            pass
        except _Thrown as error:
            self.results.append({"errors": [{"message": str(error)}]})
        except (CannotFollow, RecursionError) as error:
            reason = error if isinstance(error, CannotFollow) else "it is nested too deeply"
            message = f"The plain engine cannot follow this program: {reason}. Write straight-line JavaScript"
            self.results.append({"errors": [{"message": f"{message} with no arithmetic, or use the ax engine."}]})
            self.followed = False

    def _value(self, node: Node) -> Any:
        match node:
            case "constant", constant:
                return constant
            case "variable", name:
                if name not in self._variables:
                    raise CannotFollow(f"it does not know {name:.30}")
                return self._counted(self._variables[name])
            case "object", properties:
                return {self._value(key): self._value(value) for key, value in properties}
            case "array", items:
                return [self._value(item) for item in items]
            case "member", owner, key, optional:
                owner = self._value(owner)
                return None if optional and owner is None else _member(owner, self._value(key))
            case "call", name, arguments:
                return self._counted(self._call(name, [self._value(argument) for argument in arguments]))
            case "method", owner, name, arguments:
                return _method(self._value(owner), name, [self._value(argument) for argument in arguments])
            case "+", left, right:
                left, right = self._value(left), self._value(right)
                if not isinstance(left, str) and not isinstance(right, str):
                    raise CannotFollow("it adds values that are not text")
                return _text(left) + _text(right)
            case "||", left, right:
                return self._value(right) if (left := self._value(left)) in (None, 0, "") else left
            case "??", left, right:
                return self._value(right) if (left := self._value(left)) is None else left
            case "assign", target, source:
                return self._assign(target, self._value(source))
            case "return", result:
                self._value(result)
                raise _End

    def _assign(self, target: str | list[tuple[Any, Any]], value: Any) -> None:
        if isinstance(target, str):
            self._variables[target] = value
        else:
            for key, inner in target:
                self._assign(inner, _member(value, key))

    def _call(self, name: str, arguments: list[Any]) -> Any:
        first, second, *_ = *arguments, None, None
        if name == "final":
            self.final = arguments
            raise _End
        if name == "String":
            return _text(first)
        if name == "JSON.stringify":
            if second is not None:
                raise CannotFollow("it gives JSON.stringify a replacer")
            return None if first is None else json.dumps(first)
        if name == "console.log":
            return self.results.append({"log": arguments})
        self.results.append(result := self._session.call(name, first))
        return result

    def _counted(self, value: Any) -> Any:
        self._characters += len(repr(value))
        if self._characters > _MAX_CHARACTERS:
            raise CannotFollow("its values are too large")
        return value


class CannotFollow(Exception):
    """The program is not JavaScript, or does more than the plain engine can follow. The message says where."""


class _End(Exception):
    """The program called `final`, or returned."""


class _Thrown(Exception):
    """JavaScript would throw here."""


def _member(owner: Any, key: Any) -> Any:
    key = _text(key)
    if owner is None:
        raise _Thrown(f"TypeError: cannot read property {key!r:.30} of undefined")
    if isinstance(owner, dict):
        return owner.get(key)
    if isinstance(owner, str | list | tuple):
        if key == "length":
            return len(owner)
        if key.isdecimal() and len(key) < 10 and int(key) < len(owner):
            return owner[int(key)]
    return None


def _method(owner: Any, name: str, arguments: list[Any]) -> str:
    if owner is None:
        raise _Thrown(f"TypeError: cannot read property {name!r} of undefined")
    if name != "toFixed" and not arguments:
        return _text(owner)
    digits = arguments[0] if arguments else 0
    if name == "toFixed" and type(owner) in (int, float) and type(digits) is int and digits <= 20:
        return f"{owner:.{digits}f}"
    raise CannotFollow(f"it calls .{name}() in that way")


def _text(value: Any) -> str:
    """What JavaScript makes of a value when it is joined to text."""
    if isinstance(value, dict):
        return "[object Object]"
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    return value if isinstance(value, str) else "undefined" if value is None else json.dumps(value)


@lru_cache(maxsize=512)
def _parse(program: str) -> tuple[Node, ...]:
    if len(program) > _MAX_LENGTH:
        raise CannotFollow(f"it is longer than {_MAX_LENGTH} characters")
    return _Parser(program).statements()


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens: list[str] = []
        self._line_starts: set[int] = set()
        for match in _TOKEN.finditer(text):
            if match[0] in ("'", '"', "`"):
                raise CannotFollow("a string is not closed")
            if not match["space"]:
                self._tokens.append(match[0])
            elif "\n" in match[0]:
                self._line_starts.add(len(self._tokens))
        self._tokens.append("")  # the end
        self._position = 0
        self._declared: dict[str, str] = {}  # each name's keyword

    def statements(self) -> tuple[Node, ...]:
        statements = []
        while self._peek():
            if not self._accept(";"):
                statements += self._statement()
                ends_line = self._position in self._line_starts and not self._peek().startswith("`")
                if self._peek() not in (";", "") and not ends_line:
                    raise self._unexpected()
        return tuple(statements)

    def expression_until(self, end: str) -> Node:
        node = self._expression()
        self._expect(end)
        return node

    def _statement(self) -> list[Node]:
        if keyword := self._accept("const", "let", "var"):
            assignments = []
            while True:
                target = self._target(keyword)
                self._expect("=")
                assignments.append(("assign", target, self._expression()))
                if not self._accept(","):
                    return assignments
        if self._accept("return"):
            is_bare = self._peek() in (";", "") or self._position in self._line_starts
            return [("return", ("constant", None) if is_bare else self._expression())]
        if self._tokens[self._position + 1] == "=" and self._declared.get(self._peek()) != "const":
            name = self._variable()
            self._expect("=")
            return [("assign", name, self._expression())]
        return [self._expression()]

    def _target(self, keyword: str) -> str | list[tuple[Any, Any]]:
        """A name, or a pattern to destructure: a list of keys with their own targets."""

        def entry() -> tuple[str, Any]:
            key = self._peek()
            if key and self._tokens[self._position + 1] == ":":
                self._position += 2
            return key, self._target(keyword)

        if self._accept("{"):
            return self._list(entry, "}")
        if self._accept("["):
            return list(enumerate(self._list(lambda: self._target(keyword), "]")))
        name = self._variable()
        if name in self._declared and {keyword, self._declared[name]} != {"var"}:
            raise CannotFollow(f"{name} is declared twice")
        self._declared[name] = keyword
        return name

    def _expression(self) -> Node:
        node = self._sum()
        operator = self._peek()
        while operator in ("||", "??") and self._accept(operator):  # JavaScript does not let the two be mixed
            node = (operator, node, self._sum())
        return node

    def _sum(self) -> Node:
        node = self._chain()
        while self._accept("+"):
            node = ("+", node, self._chain())
        return node

    def _chain(self) -> Node:
        """A value, and the properties and methods that follow it."""
        self._accept("await")
        node, optional = self._value(), False
        while mark := self._accept(".", "?.", "["):
            optional |= mark == "?."
            if mark == "[" or (mark == "?." and self._accept("[")):
                node = ("member", node, self.expression_until("]"), optional)
            elif (name := self._name()) in METHODS and self._accept("("):
                node = ("method", node, name, self._list(self._expression, ")"))
            elif self._peek() == "(":
                raise CannotFollow(f"it calls .{name}()")
            else:
                node = ("member", node, ("constant", name), optional)
        return node

    def _value(self) -> Node:
        token = self._peek()
        if self._accept("("):
            return self.expression_until(")")
        if self._accept("{"):
            return ("object", self._list(self._property, "}"))
        if self._accept("["):
            return ("array", self._list(self._expression, "]"))
        if self._accept(*_CONSTANTS):
            return ("constant", _CONSTANTS[token])
        if re.fullmatch(r"\d{1,15}(\.\d+)?", token, re.ASCII):
            self._position += 1
            return ("constant", float(token) if "." in token else int(token))
        if len(token) > 1 and token[0] in "\"'`":
            self._position += 1
            return _template(token[1:-1]) if token[0] == "`" else ("constant", _unescape(token[1:-1]))
        for length in (1, 3):
            if (name := "".join(self._tokens[self._position : self._position + length])) in FUNCTIONS:
                self._position += length
                self._expect("(")
                return ("call", name, self._list(self._expression, ")"))
        return ("variable", self._variable())

    def _property(self) -> tuple[Node, Node]:
        if self._peek() and self._tokens[self._position + 1] != ":":  # {query} is short for {query: query}
            name = self._variable()
            return ("constant", name), ("variable", name)
        key = self._value() if self._peek().startswith(("'", '"')) else ("constant", self._name())
        self._expect(":")
        return key, self._expression()

    def _list(self, item: Callable[[], Any], end: str) -> list[Any]:
        items = []
        while not self._accept(end):
            items.append(item())
            if self._peek() != end:
                self._expect(",")
        return items

    def _variable(self) -> str:
        if _RESERVED.fullmatch(self._peek()):
            raise self._unexpected()
        return self._name()

    def _name(self) -> str:
        if not _NAME.fullmatch(name := self._peek()):
            raise self._unexpected()
        self._position += 1
        return name

    def _peek(self) -> str:
        return self._tokens[self._position]

    def _accept(self, *tokens: str) -> str:
        if (token := self._peek()) not in tokens:
            return ""
        self._position += 1
        return token

    def _expect(self, token: str) -> None:
        if self._peek() != token:
            raise self._unexpected()
        self._position += 1

    def _unexpected(self) -> CannotFollow:
        return CannotFollow(f"it has {self._peek()!r:.30}" if self._peek() else "it ends too soon")


def _template(text: str) -> Node:
    node: Node = ("constant", "")
    for part in _TEMPLATE_PART.finditer(text):
        if part[1] is None and part[2] is None:
            raise CannotFollow("a ${ is not closed")
        node = ("+", node, ("constant", _unescape(part[2])) if part[2] else _Parser(part[1]).expression_until(""))
    return node


def _unescape(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        if match[1] in ("u", "x"):
            raise CannotFollow(f"it has the escape \\{match[1]}")
        return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPES.get(match[1], match[1])

    return _ESCAPE.sub(character, text)
