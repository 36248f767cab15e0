"""What must never reach a trainer: held-out tasks, and rows from other weights than those that they name."""

from __future__ import annotations

from collections.abc import Iterable, Set

from .._core.types import server_info
from .._core.types.completion import labels_of
from .._core.types.group import Group
from ..errors import FailureKind, InvalidRequest, PolicyError, RunAborted
from ..pool import Pool
from ..runner import Runner

_UNLABELLED = "default"  # What vLLM and SGLang call the weights that they were started with.


def require_training_side(source: Runner | Pool) -> None:
    """Refuse a runner or a pool whose servers serve the held-out side. A collector and every port call this."""
    for server in source.provenance["servers"]:
        if server_info.side(server["health"]) == "eval":
            raise InvalidRequest(
                f"{server['url']} serves the held-out side, and training on it would spoil every later measurement. "
                "Train on a server that was started with GJ_ENV_SIDE=train (the sandbox: --side train)",
                url=server["url"],
            )


class LabelCheck:
    """Compares the inference server's labels with the versions that a collector gives its rows.

    Once a policy has loaded weights, it checks each answer itself. This covers the time before that, and other loaders.
    `chosen` are the labels that the user has loaded for a new run to start from.
    """

    def __init__(self, first_step: int, chosen: Set[str]) -> None:
        self._first_step = first_step
        self._starting_labels = {str(first_step)} | (set() if first_step else {_UNLABELLED, *chosen})
        self._labelled_since: dict[str, int] = {}  # By stage, the first step whose batch had labelled weights.

    def require_right_weights(self, step: int, groups: Iterable[Group]) -> None:
        turns = [turn for group in groups for episode in group for turn in episode.turns if turn.completion.token_ids]
        answers = {(turn.stage, turn.version or 0, label) for turn in turns for label in labels_of(turn.completion)}
        for stage, version, label in sorted(answers):
            # The first batch ends before any update, so it shows which weights the run really starts from.
            if step == self._first_step and label not in self._starting_labels and _is_a_version(label):
                raise _wrong_weights(label, version, "it has restarted, or holds the weights of another step or run")
            if label == _UNLABELLED and version > self._labelled_since.get(stage, version):
                raise _wrong_weights(label, version, "it has restarted, or a replica missed an update")
            if label != _UNLABELLED:
                self._labelled_since.setdefault(stage, step)


def _is_a_version(label: str) -> bool:
    """Any other label is a name that the user gave, which says nothing about the step."""
    return label == _UNLABELLED or label.isdecimal()


def _wrong_weights(label: str, version: int, cause: str) -> RunAborted:
    message = (
        f"the model's server answered with the weights {label!r:.40} where version {version} was due: {cause}. "
        "Before the first batch, call `load_weights(policy, checkpoint, version=collector.step)`. "
        "Give a helper that is not trained `train=False`"
    )
    return RunAborted(PolicyError(message, kind=FailureKind.POLICY_REFUSED))
