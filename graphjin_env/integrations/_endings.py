"""What the ports do when an episode ends: hand out its reward, or try again after a fault.

Whose doing an ending is has been decided by then. A port never decides that itself.
"""

from __future__ import annotations

import contextlib

from .. import Episode, FailureKind, GraphJinError, Lease, PolicyError


def end_unanswered(lease: Lease, reason: PolicyError) -> Episode:
    """End a lease whose model will not answer. It is a fault all the same, if one hit any of its calls."""
    with contextlib.suppress(PolicyError), lease:
        raise reason
    return lease.episode


def require_reward(episode: Episode) -> float:
    """The reward to train on. An episode without one raises, because frameworks read a missing reward as 0."""
    if (reward := episode.training_reward) is not None:
        return reward
    if episode.error:
        raise GraphJinError(f"an episode of {episode.task_id} has no grade: {episode.error}", kind=episode.error.kind)
    raise GraphJinError(f"an episode of {episode.task_id} looks gamed ({episode.gamed}), and suspect_reward is None")


def figures(episode: Episode) -> dict[str, float]:
    """What a port reports beside the reward to train on. The rest of a score can hold the right answer."""
    return {
        "server_reward": (episode.reward or 0.0) if episode.graded else 0.0,
        "passed": episode.passed,
        "suspect": not episode.graded,
        "gamed": episode.gamed is not None,
    }


def pause_before_retry(error: GraphJinError, retried: int, retries: int) -> float:
    """How many seconds to wait. It raises `error` if the retries are used up, or cannot mend it."""
    hopeless = error.kind in (FailureKind.REFUSED, FailureKind.CANCELLED) or error.code == "no_world_available"
    if hopeless or retried >= retries:
        raise error
    return min(0.1 * 2.0 ** min(retried, 6), 5.0)
