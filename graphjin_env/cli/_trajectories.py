"""The file of graded episodes that `rollout` writes and `sft` reads."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from .._core.storage.files import replacing
from .._core.storage.jsonl import Path, encode_record
from .._core.types import server_info
from .._core.types.episode import Episode, episode_record
from ..errors import RunAborted

log = logging.getLogger(__name__)

_KINDS = ("graphjin-env.episode", "graphjin.eval.trajectory")


@contextlib.contextmanager
def saving_trajectories(path: Path, episodes: Sequence[Episode], health: server_info.Health) -> Iterator[None]:
    """Write the graded ones of `episodes` once the block has filled the list, even if its run stops early.

    A path that cannot be written fails before the block. With nothing graded, an earlier file is left alone.
    """
    stopped: BaseException | None = None
    with contextlib.suppress(_NothingGraded), replacing(path, own_kinds=_KINDS) as file:
        try:
            yield
        except (RunAborted, KeyboardInterrupt) as error:
            stopped = error
        if not (graded := [episode for episode in episodes if episode.graded]):
            raise _NothingGraded
        file.writelines(encode_record(_record(episode, health)) for episode in graded)
    if stopped:
        raise stopped


class _NothingGraded(Exception):
    pass


def _record(episode: Episode, health: server_info.Health) -> dict[str, Any]:
    """Return the server's trajectory, or else our episode. It names its side, so that `sft` can drop held-out ones."""
    if episode.trajectory:
        mark = {"split_side": side} if (side := server_info.side(health)) else {}
        return episode.trajectory | {"provenance": (episode.trajectory.get("provenance") or {}) | mark}
    if episode.trajectory_error:
        log.warning("%s has no trajectory: %s", episode.slug, episode.trajectory_error)
    return episode_record(episode, health)
