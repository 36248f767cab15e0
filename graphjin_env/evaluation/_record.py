"""What a measurement keeps in memory: its plan, and a few numbers for each episode."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._model import _health, _json
from .._model._episode import Episode, usage
from .._model._values import Failure, Task

RUN_SCHEMA = "graphjin-env.run/v1"
_COMPARED_SINCE_REVISION_2 = ("dataset.seed_manifest_hash", "suite.version")


@dataclass(frozen=True)
class Plan:
    """The first record of a run log."""

    label: str
    created_at: str
    repeats: int
    provenance: dict[str, Any]
    tasks: list[Task]
    revision: int = 2  # a log of revision 1 says less about its policy, and may say less about its server

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", "" if self.label is None else str(self.label))  # often a step number

    @property
    def health(self) -> dict[str, Any]:
        return _health.health_in(self.provenance)

    @property
    def identity(self) -> dict[str, Any]:
        """What two runs must agree on to be comparable."""
        mode = "external" if self.provenance.get("mode") == "external" else "hosted or step"
        return _health.identity(self.health, self.provenance.get("reward_profile")) | {"mode": mode}

    def differences(self, other: Plan) -> list[str]:
        """Why this run and the other are not comparable, if they are not."""
        ours, theirs = self.identity, other.identity
        for name in _COMPARED_SINCE_REVISION_2:
            if any(plan.revision < 2 and plan.identity[name] is None for plan in (self, other)):
                del ours[name], theirs[name]
        return _health.differences(ours, theirs)

    def to_json(self) -> dict[str, Any]:
        return {"schema_version": RUN_SCHEMA, **vars(self), "tasks": [dataclasses.asdict(task) for task in self.tasks]}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Plan:
        version = record.get("schema_version")
        if version != RUN_SCHEMA:
            if str(version).startswith("graphjin-env.run/"):
                raise ValueError(f"unknown schema version {version!r:.60}; a newer graphjin-env may read it")
            raise ValueError(f"this is not a run log, which starts with a {RUN_SCHEMA} record")
        provenance, repeats = _json.field(record, "provenance", dict), _json.field(record, "repeats", int)
        tasks = [Task.from_json(task) for task in _json.objects(record, "tasks")]
        servers = [_json.field(server, "health", dict) for server in _json.objects(provenance, "servers")]
        if not (servers and tasks and repeats > 0):
            raise ValueError("the run log's first record names no servers, tasks or repeats")
        created_at, revision = _json.field(record, "created_at", str), _json.field(record, "revision", int) or 1
        return cls(record.get("label", ""), created_at, repeats, provenance, tasks, revision)


@dataclass(frozen=True, slots=True)
class Outcome:
    """An episode without its transcript."""

    error: Failure | None
    passed: bool
    reward: float
    gave_error: bool
    failure_category: str
    usage: tuple[int, int, int]
    fingerprint: int  # of what the policy wrote


@dataclass
class Results:
    plan: Plan
    outcomes: dict[str, dict[int, Outcome]] = field(init=False)  # by task id, then by repeat
    retried: Counter[str] = field(default_factory=Counter)
    stopped: str = ""  # why it ended early

    def __post_init__(self) -> None:
        self.outcomes = {task.task_id: {} for task in self.plan.tasks}

    def add(self, episode: Episode) -> bool:
        """Record an episode, unless its task and repeat are settled. Only a fault can be replaced."""
        if episode.task_id not in self.outcomes or not 1 <= episode.repeat <= self.plan.repeats:
            raise ValueError(f"repeat {episode.repeat} of task {episode.task_id!r:.40} is not part of this run")
        if episode.error is None and episode.reward is None:
            raise ValueError("the episode has neither a reward nor an error")
        if self.is_settled(episode.task_id, episode.repeat):
            return False
        earlier = self.outcomes[episode.task_id].get(episode.repeat)
        self.retried.update(str(fault.kind) for fault in [*episode.retried, earlier and earlier.error] if fault)
        written = [turn.completion.text for turn in episode.turns], [step.get("program") for step in episode.steps]
        self.outcomes[episode.task_id][episode.repeat] = Outcome(
            error=episode.error,
            passed=episode.passed,
            reward=episode.reward or 0.0,
            gave_error=episode.status == "error",
            failure_category=str(episode.score.get("failure_category") or "unnamed"),
            usage=usage(episode),
            fingerprint=hash(str((written, episode.answer, usage(episode), episode.tool_calls))),
        )
        return True

    def is_settled(self, task_id: str, repeat: int) -> bool:
        """A suspect is settled too: running it again would hide a bad policy."""
        outcome = self.outcomes[task_id].get(repeat)
        return outcome is not None and (outcome.error is None or outcome.error.suspect)

    def graded(self, task_id: str) -> dict[int, Outcome]:
        return {repeat: outcome for repeat, outcome in self.outcomes[task_id].items() if outcome.error is None}
