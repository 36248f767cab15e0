"""What a server's /health means. Older servers send neither `build` nor `capabilities`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

Health = Mapping[str, Any]

SANDBOX_NOTICE = "These are sandbox results, not a GraphJin score."
HOSTED_ON_STEP = (
    "runs with --step, where a hosted episode waits for a completion that nobody sends and ends as "
    "transport_error after about 300 s"
)

_COMPARABLE = (
    "reward_version",
    "dataset.catalog_hash",
    "dataset.data_anchor",
    "dataset.seed_manifest_hash",
    "suite.version",
    "capabilities.suite_fingerprint",
    "build.version",
)


def lookup(health: Health, path: str) -> Any:
    value: Any = health
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def health_in(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """The /health of the first server in a Runner's provenance that has answered."""
    return next((server["health"] for server in provenance["servers"] if server.get("health")), {})


def pool_size(health: Health) -> int | None:
    size = health.get("workers") or lookup(health, "capabilities.pool")
    return size if type(size) is int and size > 0 else None


def serves(health: Health, mode: str) -> bool | None:
    """Whether the server lists the step or the external mode. None if it does not say."""
    modes = lookup(health, "capabilities.drive_modes")
    return mode in modes if isinstance(modes, list) else None


def side(health: Health) -> str | None:
    """The side of the split that is served, or None. Without a split, /health still says `train`."""
    if lookup(health, "capabilities.split") in (None, "", "none"):
        return None
    return str(lookup(health, "capabilities.side") or "train")


def is_sandbox(health: Health) -> bool:
    return "sandbox" in str(health.get("reward_version"))


def is_plain_sandbox(health: Health) -> bool:
    return is_sandbox(health) and "ax" not in re.split(r"[\W_]", health["reward_version"])


def identity(health: Health, reward_profile: str | None) -> dict[str, Any]:
    """The fields on which two results must agree to be comparable."""
    fields = {path: lookup(health, path) for path in _COMPARABLE}
    return fields | {"reward_profile": reward_profile or health.get("reward_profile")}


def cautions(one: Health, other: Health) -> list[str]:
    """Differences between two servers that deserve a warning, and leave their results comparable."""
    first, second = (lookup(health, "build.binary_sha256") for health in (one, other))
    if first and second and first != second:
        return [
            f"the servers' binaries differ (build.binary_sha256 {first!s:.12} and {second!s:.12}), "
            "as they do when one version runs on two architectures"
        ]
    return []


def differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Each field on which two identities disagree, with both values."""
    names = [name for name in {**one, **other} if one.get(name) != other.get(name)]
    return [f"{name} ({one.get(name)!r} and {other.get(name)!r})" for name in names]
