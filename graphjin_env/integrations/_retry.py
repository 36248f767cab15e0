"""Which faults the ports try again, and how long they wait first."""

from __future__ import annotations

from .. import FailureKind, GraphJinError


def pause_before_retry(error: GraphJinError, retried: int, retries: int) -> float:
    """How many seconds to wait. It raises `error` if the retries are used up, or cannot mend it."""
    hopeless = error.kind in (FailureKind.REFUSED, FailureKind.CANCELLED) or error.code == "no_world_available"
    if hopeless or retried >= retries:
        raise error
    return min(0.1 * 2.0 ** min(retried, 6), 5.0)
