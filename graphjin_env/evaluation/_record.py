"""What a measurement keeps in memory: its plan, and each episode's outcome."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import stats
from .._core.types import server_info, strict_json
from .._core.types.credentials import secrets_in, without_echoes, without_secrets
from .._core.types.episode import Episode
from .._core.types.file_kinds import kind_of, unknown_version, what_it_is
from .._core.types.values import Task
from ._outcome import Outcome as Outcome  # the first release's pickles look for it here

RUN_SCHEMA = "graphjin-env.run/v1"
REPEATS_SCHEMA = "graphjin-env.repeats/v1"  # a later record that raises the repeats
STOPPED_SCHEMA = "graphjin-env.stopped/v1"  # a later record that says why the run ended early
DATA_ANCHOR = "dataset.data_anchor"
FOLDER_REVISION = 0  # The revision of a plan that was worked out from the files of `graphjin eval`.
_COMPARED_SINCE_REVISION_2 = ("dataset.seed_manifest_hash", "suite.version")

Counts = dict[str, tuple[int, int]]  # Successes and attempts, by task id.


@dataclass(frozen=True)
class Plan:
    """The first record of a run log."""

    label: str
    created_at: str
    repeats: int
    provenance: dict[str, Any]
    tasks: list[Task]
    revision: int = 2  # a log of revision 1 says less about its policy, and may say less about its server
    sampled_from: int = 0  # How many tasks `--limit` chose from. The run is a sample for as long as it has fewer.

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", "" if self.label is None else str(self.label))  # often a step number
        object.__setattr__(self, "provenance", without_secrets(self.provenance))  # Earlier releases stored them.

    @property
    def is_sample(self) -> bool:
        return len(self.tasks) < self.sampled_from

    @property
    def health(self) -> dict[str, Any]:
        return server_info.health_in(self.provenance)

    @property
    def identity(self) -> dict[str, Any]:
        """What two runs must agree on to be comparable."""
        mode = "external" if self.provenance.get("mode") == "external" else "hosted or step"
        return server_info.identity(self.health, self.provenance.get("reward_profile")) | {"mode": mode}

    def interval(self, counts: list[tuple[int, int]]) -> tuple[float, float] | None:
        """Of the pass rate on these tasks' passes and attempts. A sample is not drawn fairly, so it has none."""
        return None if self.is_sample else stats.pass_rate_interval(counts)

    def differences(self, other: Plan) -> list[str]:
        """Why this run and the other are not comparable, if they are not."""
        ours, theirs = self.identity, other.identity
        for name in self._unrecorded() | other._unrecorded():
            del ours[name], theirs[name]
        if self.is_from_another_day(other):
            del ours[DATA_ANCHOR], theirs[DATA_ANCHOR]
        return server_info.differences(ours, theirs)

    def is_from_another_day(self, other: Plan) -> bool:
        """`graphjin eval` anchors its data on the day of each run, and still compares two such runs."""
        days = {self.identity[DATA_ANCHOR], other.identity[DATA_ANCHOR]} - {None}
        return self.revision == other.revision == FOLDER_REVISION and len(days) == 2

    def _unrecorded(self) -> set[str]:
        """The fields of the identity that this plan lacks because its format had no place for them."""
        optional = {FOLDER_REVISION: tuple(self.identity), 1: _COMPARED_SINCE_REVISION_2}.get(self.revision, ())
        return {name for name in optional if self.identity[name] is None}

    @property
    def settings(self) -> dict[str, Any]:
        return settings_in(self.provenance)

    def to_json(self) -> dict[str, Any]:
        return {"schema_version": RUN_SCHEMA, **vars(self), "tasks": [dataclasses.asdict(task) for task in self.tasks]}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Plan:
        if record.get("schema_version") != RUN_SCHEMA:
            if kind_of(record) == "graphjin-env.run":
                raise unknown_version(record)
            raise ValueError(f"not a run log: {what_it_is(record) or f'one starts with a {RUN_SCHEMA} record'}")
        provenance, repeats = strict_json.field(record, "provenance", dict), strict_json.field(record, "repeats", int)
        tasks = [Task.from_json(task) for task in strict_json.objects(record, "tasks")]
        servers = [strict_json.field(server, "health", dict) for server in strict_json.objects(provenance, "servers")]
        if not (servers and tasks and repeats > 0):
            raise ValueError("the run log's first record names no servers, tasks or repeats")
        created_at, revision = (
            strict_json.field(record, "created_at", str),
            strict_json.field(record, "revision", int) or 1,
        )
        sampled_from = strict_json.field(record, "sampled_from", int)
        return cls(record.get("label", ""), created_at, repeats, provenance, tasks, revision, sampled_from)


def settings_in(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """How the episodes were played, by dotted name. Addresses are left out: a server comes back on another port."""
    played = {name: provenance.get(name) for name in ("mode", "policy", "max_turns", "episode_timeout")}
    return {name: value for name, value in _flattened(strict_json.storable(played)).items() if not name.endswith("url")}


def is_read(name: str) -> bool:
    """Whether a setting is something that the policy's code reads."""
    return ".reads." in name


def changed_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each setting that differs, with both values. What a policy reads counts if both say it."""
    shared = before.keys() & after.keys()
    ignored = {name for name in {*before, *after} - shared if is_read(name)}
    pairs = {name: (before.get(name), after.get(name)) for name in {**before, **after} if name not in ignored}
    return {name: (one, other) for name, (one, other) in pairs.items() if one != other}


def with_short_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix("policy.").removeprefix("options."): value for name, value in settings.items()}


def _flattened(value: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {prefix.rstrip("."): value}
    return {name: leaf for key, item in value.items() for name, leaf in _flattened(item, f"{prefix}{key}.").items()}


@dataclass
class Results:
    plan: Plan
    outcomes: dict[str, dict[int, Outcome]] = field(init=False)  # by task id, then by repeat
    retried: Counter[str] = field(default_factory=Counter)
    stopped: str = ""  # why it ended early

    def __post_init__(self) -> None:
        self.outcomes = {task.task_id: {} for task in self.plan.tasks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle can hold secrets, and messages that repeat them."""
        vars(self).update(state)
        secrets = set(secrets_in(self.plan.provenance))
        self.plan, self.stopped = dataclasses.replace(self.plan), without_echoes(self.stopped, secrets)
        for error in (outcome.error for outcome in self.final if outcome.error):
            object.__setattr__(error, "message", without_echoes(error.message, secrets))

    @property
    def final(self) -> list[Outcome]:
        """The last outcome of each task and repeat."""
        return [outcome for attempts in self.outcomes.values() for outcome in attempts.values()]

    def add(self, episode: Episode) -> bool:
        """Record an episode, unless its task and repeat are settled."""
        if episode.task_id not in self.outcomes or not 1 <= episode.repeat <= self.plan.repeats:
            raise ValueError(f"repeat {episode.repeat} of task {episode.task_id!r:.40} is not part of this run")
        if episode.error is None and episode.reward is None:
            raise ValueError("the episode has neither a reward nor an error")
        if self.is_settled(episode.task_id, episode.repeat):
            return False
        earlier = self.outcomes[episode.task_id].get(episode.repeat)
        self.retried.update(str(fault.kind) for fault in [*episode.retried, earlier and earlier.error] if fault)
        self.outcomes[episode.task_id][episode.repeat] = Outcome.of(episode)
        return True

    def raise_repeats(self, repeats: int) -> None:
        if repeats < self.plan.repeats:
            raise ValueError(f"the repeats cannot fall from {self.plan.repeats} to {repeats}")
        self.plan = dataclasses.replace(self.plan, repeats=repeats)

    def is_settled(self, task_id: str, repeat: int) -> bool:
        outcome = self.outcomes[task_id].get(repeat)
        return outcome is not None and outcome.is_settled

    def attempts(self, task_id: str) -> list[Outcome]:
        """The task's grades and suspects."""
        return [outcome for outcome in self.outcomes[task_id].values() if outcome.counts]

    def tally(self, succeeded: Callable[[Outcome], bool] = lambda outcome: outcome.passed) -> Counts:
        """Each task's passes, or other successes, and its attempts."""
        attempts = {task_id: self.attempts(task_id) for task_id in self.outcomes}
        return {task_id: (sum(map(succeeded, its)), len(its)) for task_id, its in attempts.items()}
