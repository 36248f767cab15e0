"""The module names that pickles hold, which must outlive any move of a private module."""

from __future__ import annotations

import sys
import types
from collections.abc import Mapping
from typing import Any, get_type_hints

# Each private module that a release's pickled results name, and the classes that they look for in it.
MOVED = {
    "_group": ("Group", "GroupStatus"),
    "_mcp": ("ToolResult",),
    "_types": ("Completion", "Episode", "Failure", "StepState", "Task", "Turn"),
}


def keep_old_pickles_loading(namespace: Mapping[str, Any]) -> None:
    for old_home, names in MOVED.items():
        module = sys.modules[f"graphjin_env.{old_home}"] = types.ModuleType(f"graphjin_env.{old_home}")
        vars(module).update({name: namespace[name] for name in names})


def pin_public_names(namespace: Mapping[str, Any]) -> None:
    """Make a public module's classes and functions name it as their home, in tracebacks, help and new pickles."""
    for name in namespace["__all__"]:
        value = namespace[name]
        if isinstance(value, (type, types.FunctionType)) and "._" in value.__module__:
            # Resolve the annotations now, because their names are not in the public module.
            if isinstance(value, type) and value.__annotations__:
                value.__annotations__ = get_type_hints(value)
            value.__module__ = namespace["__name__"]
