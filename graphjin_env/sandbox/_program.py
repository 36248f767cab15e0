"""Follows a straight-line program: its tool calls, and the text and data that it passes between them."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from ._session import Session
from ._syntax import CannotFollow, Node, parse

_MAX_CHARACTERS = 1_000_000  # This bounds a program's values. Even without a loop, it can keep doubling a string.


@dataclass
class ProgramResult:
    # What the tool calls and `console.log` gave, and any error.
    results: list[dict[str, Any]] = field(default_factory=list)
    final: list[Any] | None = None  # the arguments of `final`, if it was called
    followed: bool = True


def follow(program: str, session: Session, variables: dict[str, Any]) -> ProgramResult:
    """Run one turn's program. `variables` last from one turn to the next."""
    run = _Run(session, variables)
    try:
        for statement in parse(program):
            run.value(statement)
    except _End:
        pass
    except _Thrown as error:
        run.outcome.results.append({"errors": [{"message": str(error)}]})
    except (CannotFollow, RecursionError) as error:
        reason = error if isinstance(error, CannotFollow) else "it is nested too deeply"
        message = f"The plain engine cannot follow this program: {reason}. Write straight-line JavaScript"
        run.outcome.results.append({"errors": [{"message": f"{message} with no arithmetic, or use the ax engine."}]})
        run.outcome.followed = False
    return run.outcome


class _End(Exception):
    """The program called `final`, or returned."""


class _Thrown(Exception):
    """JavaScript would throw here."""


class _Run:
    """Values are JSON's, and None stands for both null and undefined."""

    def __init__(self, session: Session, variables: dict[str, Any]) -> None:
        self.outcome = ProgramResult()
        self._session, self._variables, self._characters = session, variables, 0

    def value(self, node: Node) -> Any:
        match node:
            case "constant", constant:
                return constant
            case "variable", name:
                if name not in self._variables:
                    raise CannotFollow(f"it does not know {name:.30}")
                return self._counted(self._variables[name])
            case "object", properties:
                return {self.value(key): self.value(value) for key, value in properties}
            case "array", items:
                return [self.value(item) for item in items]
            case "member", owner, key, optional:
                owner = self.value(owner)
                return None if optional and owner is None else _member(owner, self.value(key))
            case "call", name, arguments:
                return self._counted(self._call(name, [self.value(argument) for argument in arguments]))
            case "method", owner, name, arguments:
                return _method(self.value(owner), name, [self.value(argument) for argument in arguments])
            case "+", left, right:
                left, right = self.value(left), self.value(right)
                if not isinstance(left, str) and not isinstance(right, str):
                    raise CannotFollow("it adds values that are not text")
                return _text(left) + _text(right)
            case "||", left, right:
                return self.value(right) if (left := self.value(left)) in (None, 0, "") else left
            case "??", left, right:
                return self.value(right) if (left := self.value(left)) is None else left
            case "assign", target, source:
                return self._assign(target, self.value(source))
            case "return", result:
                self.value(result)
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
            self.outcome.final = arguments
            raise _End
        if name == "String":
            return _text(first)
        if name == "JSON.stringify":
            if second is not None:
                raise CannotFollow("it gives JSON.stringify a replacer")
            return None if first is None else json.dumps(first)
        if name == "console.log":
            return self.outcome.results.append({"log": arguments})
        self.outcome.results.append(result := self._session.call(name, first))
        return result

    def _counted(self, value: Any) -> Any:
        self._characters += len(repr(value))
        if self._characters > _MAX_CHARACTERS:
            raise CannotFollow("its values are too large")
        return value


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
