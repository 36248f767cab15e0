"""Which of the groups that were drawn make up a batch. Only their order and their rewards decide, never their speed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from .._core.types.failures import Failure
from .._core.types.group import Group, is_informative
from .._core.types.words import tally
from ..errors import GraphJinError, RunAborted

_BATCHES_WITHOUT_A_GRADE = 3
_GROUPS_WITHOUT_A_GRADE = 24  # So many, because a quarter of a suite's tasks can be broken, or too long for the model.
_SUSPECT_GROUPS_AT_THE_START = 4


class Selection:
    """Is shown the finished groups in the order drawn, and says which are replaced by a further one."""

    def __init__(self, refill: int) -> None:
        self.refills = 0
        self._refill = refill

    def replaces(self, group: Group) -> bool:
        """A group without any reward is always replaced. One that ties is, while there are refills left."""
        if all(episode.training_reward is None for episode in group):
            return True
        if self.refills < self._refill and not is_informative(group):
            self.refills += 1
            return True
        return False


class UngradedStreak:
    """The groups in a row in which nothing that the model did was graded. A long one ends the run."""

    def __init__(self, groups_a_batch: int, *, is_resumed: bool = False) -> None:
        self._least = _BATCHES_WITHOUT_A_GRADE * groups_a_batch
        self._errors: list[Failure] = []
        self._has_graded = is_resumed

    def add(self, group: Group) -> None:
        errors = [episode.error for episode in group if episode.error]
        if any(episode.graded and (episode.turns or episode.mode != "step") for episode in group):
            self._errors, self._has_graded = [], True
        elif errors:
            self._errors.append(errors[0])
            is_setup = not self._has_graded and all(error.suspect for error in self._errors)
            if len(self._errors) >= max(
                self._least, _SUSPECT_GROUPS_AT_THE_START if is_setup else _GROUPS_WITHOUT_A_GRADE
            ):
                raise RunAborted(_reason(self._errors))


def _reason(errors: Sequence[Failure]) -> GraphJinError:
    kinds = tally(Counter(str(error.kind) for error in errors))
    message = f"nothing can be graded: {len(errors)} groups in a row have no grade ({kinds}), last {errors[-1]}"
    return GraphJinError(message, kind=errors[-1].kind)
