"""The module names that pickles hold, which must outlive any move of a private module."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Mapping
from functools import partial
from typing import Any, get_type_hints

# Each private module that a release's pickled results name, and where its classes are now.
MOVED = {
    "graphjin_env._group": ("graphjin_env", ["Group", "GroupStatus"]),
    "graphjin_env._mcp": ("graphjin_env", ["ToolResult"]),
    "graphjin_env._types": ("graphjin_env", ["Completion", "Episode", "Failure", "StepState", "Task", "Turn"]),
    "graphjin_env.evaluation._outcome": ("graphjin_env.evaluation._record", ["Outcome", "Written"]),
}


def keep_old_pickles_loading() -> None:
    for old_home, (new_home, names) in MOVED.items():
        module = sys.modules[old_home] = types.ModuleType(old_home)
        vars(module)["__getattr__"] = partial(_find, new_home, names)


def _find(home: str, names: list[str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return getattr(importlib.import_module(home), name)


def pin_public_names(namespace: Mapping[str, Any]) -> None:
    """Make a public module's classes and functions name it as their home, in tracebacks, help and new pickles."""
    for name in namespace["__all__"]:
        value = namespace[name]
        if isinstance(value, (type, types.FunctionType)) and "._" in value.__module__:
            # Resolve the annotations now, because their names are not in the public module.
            if isinstance(value, type) and value.__annotations__:
                value.__annotations__ = get_type_hints(value)
            value.__module__ = namespace["__name__"]
