"""Telling two policies of one name apart in a run log, by what they hold, without showing it."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import enum
import functools
import hashlib
import numbers
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

from ..types.credentials import is_secret_name

_MAX_DEPTH = 12
# A new credential does not make another policy, and a weak one could be guessed from its digest.
_CREDENTIAL = re.compile(r"(.*[_-])?(api[_-]?key|secret|password|authorization|(access|auth|api|hf)[_-]token)", re.I)

_MOST_LINKS, _MOST_ITEMS = 10, 100
# Any prose counts, and other values only under such a name. The rest may be running state, or new in each process.
_SETTING = re.compile(
    r"([a-z]\w*_)?(model|checkpoint|adapter|prompt|system|instructions?|template)(_?(name|id|path|dir))?"
    r"|([a-z]\w*_)?(temperature|top_[pk]|max_\w*tokens)",
    re.I,
)
_LINKS = ("__call__", "__wrapped__", "fn", "default", "stages", "name_or_path")


def fingerprint(value: object) -> str:
    """It is the same in every process. An object that is not plain data counts only by its name or its type."""
    return hashlib.sha256(ascii(_stable(value, _MAX_DEPTH)).encode()).hexdigest()[:16]


def _stable(value: Any, depth: int) -> object:
    if getattr(value, "ndim", None) == 0:  # A number of numpy or torch.
        value = value.item()
    if isinstance(value, (enum.Enum, os.PathLike, datetime.date, datetime.timedelta, numbers.Number)):
        return [str(value)]
    if value is None or isinstance(value, (str, bytes, range, re.Pattern)):
        return value
    if depth and (parts := _parts(value)) is not None:
        stable = [ascii(_stable(part, depth - 1)) for part in parts]
        digest = hashlib.sha256(" ".join(sorted(stable) if isinstance(value, (Mapping, Set)) else stable).encode())
        return [digest.hexdigest()]
    return [getattr(value, "__qualname__", type(value).__qualname__)]


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        items = list(value.items())  # A policy may be adding to it.
        return [item for item in items if not (isinstance(item[0], str) and _CREDENTIAL.fullmatch(item[0]))]
    if isinstance(value, (list, tuple, Set)):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return None
    if callable(value) and callable(getattr(value, "describe", None)):
        return [{key: item for key, item in value.describe().items() if key != "url"}]
    if dataclasses.is_dataclass(value):
        return [{field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}]
    return [vars(value)] if isinstance(value, (types.SimpleNamespace, argparse.Namespace)) else None


def reads(policy: object) -> dict[str, str]:
    """By dotted name: what each policy inside it describes, each setting that it holds, and its own texts.

    A number or a model's name is given as text, and any other value as a digest.
    """
    names = set(_LINKS)
    for _ in range(3):  # One function can name an attribute of what another holds.
        found = dict(_walk(policy, (), names, {}))
    return found


def _walk(value: Any, path: tuple[str, ...], names: set[str], seen: dict[int, object]) -> Iterator[tuple[str, str]]:
    """`names` are the attributes and keys that the code so far has named. Only those are followed."""
    name = path[-1] if path else ""
    if is_secret_name(name) or len(path) > _MOST_LINKS:
        return
    if value is None or isinstance(value, (str, int, float, os.PathLike)):
        is_prose = isinstance(value, str) and " " in value.strip()
        if is_prose or _SETTING.fullmatch(name) or name == "name_or_path":
            yield ".".join(path), f"digest {fingerprint(value)}" if is_prose else str(value)
    elif id(value) not in seen:
        seen[id(value)] = value
        if path and callable(value) and callable(getattr(type(value), "describe", None)):
            yield from ((".".join((*path, key)), _shown(its)) for key, its in _described(value).items())
        for part_name, part in _members(value, names).items():
            yield from _walk(part, (*path, part_name), names, seen)


def _described(policy: Any) -> dict[str, Any]:
    """The options' names are an entry too, because a resume compares only the entries that both runs have."""
    own = dict(policy.describe())
    options = own.pop("options", {})
    own.pop("url", None)
    return {**options, **own, "options": ",".join(sorted(options))}


def _shown(value: object) -> str:
    return f"digest {fingerprint(value)}" if " " in str(value) else str(value)


def _members(value: Any, names: set[str]) -> dict[str, Any]:
    if isinstance(value, types.FunctionType):
        return _variables(value, names)
    if isinstance(value, functools.partial):
        return {"func": value.func, **{str(n): one for n, one in enumerate(value.args)}, **value.keywords}
    if isinstance(value, (list, tuple)):  # Data in a list that the code may add to is running state.
        return {str(n): one for n, one in enumerate(value[:_MOST_ITEMS]) if callable(one) or "append" not in names}
    if isinstance(value, Mapping):
        items = [(key, one) for key, one in list(value.items()) if isinstance(key, str)]
        return {key: one for key, one in items if key in names or key == "content" or callable(one)}
    if isinstance(value, (types.MethodType, property)):
        return {name: getattr(value, name, None) for name in ("__func__", "__self__", "fget")}
    if _is_a_librarys(value.__name__ if isinstance(value, types.ModuleType) else type(value).__module__):
        return {name: one for name, one in _own_attributes(value).items() if name in _LINKS or _SETTING.fullmatch(name)}
    held = {**vars(type(value)), **_own_attributes(value)}
    return {name: held[name] for name in sorted(held) if name in names or _SETTING.fullmatch(name)}


def _own_attributes(value: object) -> dict[str, Any]:
    return dict(vars(value)) if "__dict__" in dir(type(value)) else {}


def _is_a_librarys(module: object) -> bool:
    file = getattr(sys.modules.get(str(module)), "__file__", "")
    return str(module).partition(".")[0] in ("graphjin_env", *sys.stdlib_module_names) or "-packages" in str(file)


def _variables(function: types.FunctionType, names: set[str]) -> dict[str, Any]:
    """Its closure and, unless it is a library's, its defaults, its globals and the texts in its code."""
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    held = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    if _is_a_librarys(function.__globals__.get("__name__")):
        return held | {"__wrapped__": getattr(function, "__wrapped__", None)}
    used, texts = _words_in(code)
    names |= used | set(texts)
    held |= {name: function.__globals__[name] for name in sorted(used & function.__globals__.keys())}
    held |= dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False))
    return held | (function.__kwdefaults__ or {}) | {"(texts)": f"its texts: {texts}"}


def _words_in(code: types.CodeType) -> tuple[set[str], list[str]]:
    """The names that it uses and its literal texts, with those of the functions inside it."""
    used, texts = set(code.co_names), [one for one in code.co_consts if isinstance(one, str)]
    for inner in (one for one in code.co_consts if isinstance(one, types.CodeType)):
        inner_used, inner_texts = _words_in(inner)
        used, texts = used | inner_used, texts + inner_texts
    return used, texts
