"""The module names that pickles hold, which must outlive any move of a private module."""

from __future__ import annotations

import sys
import types
from collections.abc import Mapping
from typing import Any, get_type_hints

from . import external
from ._model import _completion, _episode, _group, _values
from ._net import _address, _http
from ._policies import _openai, _policy
from ._protocol import _mcp, _task_index
from .errors import InvalidRequest

# Where the first release had its classes, and where they are now.
_MOVED = {
    "_address": [_address],
    "_group": [_group],
    "_http": [_http],
    "_mcp": [_mcp],
    "_openai": [_openai],
    "_policy": [_policy],
    "_task_index": [_task_index],
    "_types": [_values, _completion, _episode],
}


class RemovedEnvironment:
    """What a pickled ExternalEnvironment opens as, so that the results beside it can be read. It does nothing."""

    def __init__(self, *_: object, **__: object) -> None:
        raise InvalidRequest("ExternalEnvironment is gone: use `with Pool(url) as pool, pool.lease(task) as lease`")


def keep_old_pickles_loading() -> None:
    vars(external)["ExternalEnvironment"] = RemovedEnvironment
    for name, homes in _MOVED.items():
        module = sys.modules[f"{__package__}.{name}"] = types.ModuleType(f"{__package__}.{name}")
        for home in homes:
            vars(module).update({key: value for key, value in vars(home).items() if not key.startswith("__")})


def pin_public_names(namespace: Mapping[str, Any]) -> None:
    """Make a public module's classes and functions name it as their home, in tracebacks, help and new pickles."""
    for name in namespace["__all__"]:
        value = namespace[name]
        if isinstance(value, (type, types.FunctionType)) and "._" in value.__module__:
            # Resolve the annotations now, because their names are not in the public module.
            if isinstance(value, type) and value.__annotations__:
                value.__annotations__ = get_type_hints(value)
            value.__module__ = namespace["__name__"]
