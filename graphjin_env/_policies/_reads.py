"""What a policy's code can read, so that a run log can tell two functions of one name apart."""

from __future__ import annotations

import contextlib
import datetime
import dis
import functools
import numbers
import re
import sys
import types
from collections.abc import Iterator, Mapping
from itertools import islice, pairwise
from typing import Any

from .._model._secrets import is_secret_name, without_secrets
from ._fingerprint import fingerprint

_MAX_DEPTH = 12
_MOST_ITEMS = 4096  # Of one list or dict, with all that is inside it.
_NAME_OF_NO_SETTING = re.compile(r"(.*_)?(urls?|uri|hosts?|ports?|address|endpoint|pid|resume|repeats)", re.I)
# An address, a UUID, or a reading of a clock. Each differs from one run of a program to the next.
_TEXT_OF_NO_SETTING = re.compile(
    r"\w+://\S*|[\d.]+:\d+|[\da-f]{8}(-?[\da-f]{4}){6}|\d{10,}(\.\d+)?|\d{2,}\.\d{4,}|\d{4}-\d\d-\d\d[ T][\d:.+-]+"
)


def describes_itself(value: Any) -> bool:
    """A subclass of one of our policies can do more than the `describe` that it inherits says."""
    if isinstance(value, type) or not (callable(value) and callable(getattr(value, "describe", None))):
        return False
    return _package_of(value.describe) != "graphjin_env" or _package_of(value) == "graphjin_env"


class Reads:
    """`found` has a policy's variables, defaults and arguments, and the attributes that its code names.

    Each goes by a dotted name. A number or a model's name is given as text, and anything else as a digest.
    """

    def __init__(self, policy: object) -> None:
        self._home = _package_of(getattr(policy, "func", policy))
        self._words = {"__call__", "__wrapped__", "name_or_path"}  # The attributes and keys that are worth following.
        known = 0
        while known < len(self._words):  # One function can name an attribute of what another holds.
            known = len(self._words)
            self._seen: dict[object, object] = {}
            self.found = dict(self._walk(policy, (), _MOST_ITEMS))

    def _walk(self, value: Any, path: tuple[str, ...], room: int) -> Iterator[tuple[str, str]]:
        name, parts = path[-1] if path else "", dict[str, Any]()
        if len(path) > _MAX_DEPTH or not _may_be_a_setting(name):
            return
        with contextlib.suppress(Exception):  # Any object can be here, and another thread may be changing it.
            if isinstance(value, (str, numbers.Number, datetime.date)):
                value = "" if _TEXT_OF_NO_SETTING.fullmatch(str(value)) else without_secrets(value)
            elif isinstance(value, (Mapping, list, tuple)):
                value, parts = self._items(value, room)
            elif not room or (key := (id(value), path[:1])) in self._seen:
                value = type(value)
            else:
                self._seen[key] = value
                named = self._variables(value)
                if parts := named | ({} if describes_itself(value) else self._attributes(value)):
                    value = sorted(filter(_may_be_a_setting, named)) or type(value)
            is_shown = type(value) in (bool, int, float) or (type(value) is str and name.lower() == "model")
            yield ".".join(path) or "(itself)", str(value) if is_shown else f"digest {fingerprint(value)}"
        for name, part in parts.items():
            yield from self._walk(part, (*path, name), room)

    def _items(self, value: Any, room: int) -> tuple[object, dict[str, Any]]:
        """Functions, and keys that the code names, are kept apart from the rest, which may be running state."""
        parts, rest = {}, list[tuple[str, str]]()
        for key, item in list(islice(value.items() if isinstance(value, Mapping) else enumerate(value), room)):
            name = str(key) if isinstance(key, (str, int)) else fingerprint(key)
            if re.fullmatch(r"\w+", name) and (name in self._words or callable(item)):
                parts[name] = item
            else:
                rest += self._walk(item, (name,), room // (len(value) + 1))
        return [len(value), sorted(rest), sorted(parts)], parts

    def _variables(self, value: Any) -> dict[str, Any]:
        """What a callable was made of."""
        if callable(value) and not isinstance(value, type) and callable(getattr(value, "describe", None)):
            described = dict(value.describe())
            return {**described.pop("options", {}), **described}
        if isinstance(value, functools.partial):
            return {"func": value.func, **{str(n): one for n, one in enumerate(value.args)}, **value.keywords}
        if isinstance(value, (types.MethodType, classmethod, staticmethod, property)):
            links = ("__func__", "__self__", "fget")
            return {name.strip("_"): getattr(value, name) for name in links if hasattr(value, name)}
        if not isinstance(value, types.FunctionType):
            return {}
        code, cells = value.__code__, zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        held = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        if not self._is_the_users(value.__globals__.get("__name__")):  # It may be a decorator around the user's.
            return {name: one for name, one in held.items() if callable(one)}
        steps = list(_instructions(code))
        constants = [one.argval for one in steps if one.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
        constants = [one for one in constants if not isinstance(one, types.CodeType | None)]
        self._words.update(one.argval for one in steps if isinstance(one.argval, str))
        used = {one.argval for one in steps if one.opname == "LOAD_GLOBAL"} & value.__globals__.keys()
        held |= {name: value.__globals__[name] for name in sorted(used)} | (value.__kwdefaults__ or {})
        held |= dict(zip(code.co_varnames[: code.co_argcount][::-1], (value.__defaults__ or ())[::-1], strict=False))
        state = {one.argval for one in steps if one.opname in ("STORE_GLOBAL", "STORE_DEREF")} - {*code.co_cellvars}
        state |= {one.argval for one, after in pairwise(steps) if after.argval in ("append", "add", "setdefault")}
        return {name: one for name, one in held.items() if name not in state} | {"(constants)": constants}

    def _attributes(self, value: Any) -> dict[str, Any]:
        """A dataclass's fields, and whatever the code names. No property is run, and no library's code is read."""
        is_class, members = isinstance(value, type), dict(getattr(value, "__dict__", {}))
        home = value.__name__ if isinstance(value, types.ModuleType) else value.__module__ if is_class else None
        if home and not self._is_the_users(home):
            return {}
        for base in (value if is_class else type(value)).__mro__:
            members = dict(vars(base) if self._is_the_users(base.__module__) else {}) | members
        members |= {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
        wanted = self._words | ({"__init__"} if is_class else {*getattr(type(value), "__dataclass_fields__", ())})
        return {name: members[name] for name in sorted(wanted & members.keys())}

    def _is_the_users(self, module: Any) -> bool:
        if (package := str(module).partition(".")[0]) == "graphjin_env" or package in sys.stdlib_module_names:
            return False
        return package == self._home or "-packages" not in str(getattr(sys.modules.get(module), "__file__", ""))


def _package_of(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _may_be_a_setting(name: str) -> bool:
    return not (is_secret_name(name) or _NAME_OF_NO_SETTING.fullmatch(name))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
