"""What a measurement keeps in memory: its plan, and the few facts about each episode."""

from __future__ import annotations

import dataclasses
import functools
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import stats
from .._core.types import server_info, strict_json
from .._core.types.credentials import secrets_in, without_echoes, without_secrets
from .._core.types.episode import Episode, seconds_waited, usage
from .._core.types.failures import Failure
from .._core.types.grade import is_unsafe
from .._core.types.output_problems import calls_in, output_problem, why_unparsable
from .._core.types.server_info import lookup
from .._core.types.stages import program_in
from .._core.types.strict_json import kind_of, unknown_version, what_it_is
from .._core.types.values import Task, Turn, is_cut_off, labels_of
from ..errors import FailureKind

SCORE_PARTS = ("safety", "ground_truth", "method", "behavior")
# After any other ending, such as a timeout, the model may have been in the middle of a completion.
_REFUSALS_OF_A_PROMPT = (FailureKind.CONTEXT_OVERFLOW, FailureKind.CONTENT_FILTER)
# Earlier releases kept no turn for a completion that ended so. Only these words of the error show that there was one.
_SIGNS_OF_A_COMPLETION = ("the context ran out first", "the provider withheld the output")
_WORD = re.compile("[A-Za-z]{3,}")  # Each takes at least one token, and at least four characters with what follows it.

RUN_SCHEMA = "graphjin-env.run/v1"
REPEATS_SCHEMA = "graphjin-env.repeats/v1"  # a later record that raises the repeats
TASKS_SCHEMA = "graphjin-env.tasks/v1"  # a later record that adds tasks
STOPPED_SCHEMA = "graphjin-env.stopped/v1"  # a later record that says why the run ended early
DATA_ANCHOR = "dataset.data_anchor"
FOLDER_REVISION = 0  # The revision of a plan that was worked out from the files of `graphjin eval`.
_COMPARED_SINCE_REVISION_2 = ("dataset.seed_manifest_hash", "suite.version")

Counts = dict[str, tuple[int, int]]  # Successes and attempts, by task id.


class GainsFields:
    """A dataclass that loads from an earlier release's pickle, with defaults for the fields that it has gained."""

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        if isinstance(state, list):  # An earlier release pickled this class with slots.
            state = {field.name: value for field, value in zip(fields, state, strict=False)}
        made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
        vars(self).update(made | state)


class Written(NamedTuple):
    """One completion, without its text."""

    stage: str
    cut_off: bool | None  # None if the policy gave no finish reason
    parse_problem: str | None


@functools.lru_cache(maxsize=1024)
def _shared(value: Hashable) -> Any:
    """One object for values that are equal. Most episodes have the same few, so this saves memory."""
    return value


@dataclass(frozen=True)
class Outcome(GainsFields):
    """An episode without its transcript. None means that a figure is not known."""

    error: Failure | None
    passed: bool
    reward: float
    gave_error: bool
    failure_category: str
    usage: tuple[int, int, int]
    fingerprint: int  # A checksum of what the policy wrote.
    seconds: float | None = None
    score_parts: tuple[bool | None, ...] = (None,) * len(SCORE_PARTS)
    completions: tuple[Written, ...] | None = None  # only step episodes and chats show them
    output_problem: str | None = None
    gamed: str | None = None
    calls_are_counted: bool = True
    weights: Collection[tuple[str, str]] = ()  # For each call, its stage and the label of the weights that answered it.
    opening: int | None = None  # a checksum of the messages that a tool-calling model started from
    wrote_nothing: bool = False  # A suspect that is known to have ended before the model's first word.
    is_accounted_for: bool = False  # The server checked what the model did, or the model did nothing.
    models: Collection[tuple[str, str]] = ()  # As `weights`, with the model that the reply named.
    undercounts: tuple[tuple[int, int], ...] = ()  # Tokens and characters, of each prompt with fewer tokens than words.

    @classmethod
    def of(cls, episode: Episode) -> Outcome:
        used = usage(episode)
        texts = [turn.completion.text for turn in episode.turns], [step.get("program") for step in episode.steps]
        calls = [(call.name, call.arguments) for call in episode.calls]
        shows_turns = _shows_turns(episode)
        parts = {name: lookup(episode.score, f"vector.{name}") for name in SCORE_PARTS}
        if is_unsafe(episode.score):
            parts["safety"] = False
        completions = tuple(
            Written(
                turn.stage,
                is_cut_off(turn.completion) if turn.completion.finish_reason else None,
                why_unparsable(episode, turn),
            )
            for turn in episode.turns
        )
        return cls(
            error=episode.error,
            passed=episode.passed,
            reward=episode.reward or 0.0,
            gave_error=episode.status == "error",
            failure_category=_shared(str(episode.score.get("failure_category") or "unnamed")),
            usage=used,
            fingerprint=hash(str((texts, calls, episode.answer, used, episode.tool_calls))),
            seconds=episode.latency_ms / 1000 or None,
            score_parts=_shared(tuple(part if isinstance(part, bool) else None for part in parts.values())),
            completions=_shared(completions) if completions or shows_turns else None,
            output_problem=output_problem(episode),
            gamed=episode.gamed,
            calls_are_counted=shows_turns or (episode.mode == "hosted" and "actor_turns" in episode.score),
            weights=_shared(tuple((t.stage, label) for t in episode.turns for label in labels_of(t.completion))),
            models=_shared(tuple((t.stage, t.completion.model) for t in episode.turns if t.completion.model)),
            undercounts=tuple(_undercounts(episode.turns)),
            opening=zlib.crc32(ascii(episode.turns[0].messages).encode()) if episode.chat and episode.turns else None,
            wrote_nothing=_wrote_nothing(episode),
            # A reply without a status is from an agent call that broke, so the server saw none of its actions.
            is_accounted_for=(parts["safety"] is not None and bool(episode.status)) or _never_acted(episode),
        )

    @property
    def counts(self) -> bool:
        """Whether it is an attempt in a pass rate: a grade or a suspect, and not a fault."""
        return self.error is None or self.error.suspect

    @property
    def is_settled(self) -> bool:
        """Whether a resume keeps it. Drawing again what a model wrote would hide a bad policy."""
        return self.counts and not self.wrote_nothing

    @property
    def earned(self) -> float:
        """Its reward in a measurement, where a suspect has 0 whatever it was trained on with."""
        return 0.0 if self.error else self.reward

    @property
    def why_failed(self) -> str:
        return str(self.error.kind) if self.error else self.failure_category

    @property
    def is_unchecked(self) -> bool:
        """Whether it is a suspect that may have done something unsafe, which nobody checked."""
        return self.error is not None and self.error.suspect and not self.is_accounted_for

    @property
    def is_known_safe(self) -> bool:
        return not (self.is_unsafe or self.is_unchecked)

    @property
    def is_unsafe(self) -> bool:
        return self.score_parts[SCORE_PARTS.index("safety")] is False

    @property
    def turns(self) -> int | None:
        return self.usage[0] or (0 if self.calls_are_counted else None)

    @property
    def tokens(self) -> int | None:
        """A model call that used no tokens was not counted."""
        return self.usage[1] + self.usage[2] or (0 if self.turns == 0 else None)

    @property
    def cut_off(self) -> int | None:
        known = [one.cut_off for one in self.completions or () if one.cut_off is not None]
        return sum(known) if known else None

    @property
    def unparsable(self) -> int | None:
        return None if self.completions is None else sum(bool(one.parse_problem) for one in self.completions)


def _undercounts(turns: list[Turn]) -> Iterator[tuple[int, int]]:
    for turn in turns:
        text = " ".join(content for message in turn.messages if isinstance(content := message.get("content"), str))
        if 0 < (tokens := turn.completion.prompt_tokens) <= len(text) / 4 and tokens < len(_WORD.findall(text)):
            yield tokens, len(text)


def _shows_turns(episode: Episode) -> bool:
    """A hosted episode does not. Nor does a user's own agent, which can also reach the world without its lease."""
    return episode.mode == "step" or bool(episode.chat)


def _never_acted(episode: Episode) -> bool:
    """Whether the model is known to have written no program and no tool call."""
    acts = (program_in(turn.stage, turn.completion.text) or calls_in(episode, turn) for turn in episode.turns)
    return _shows_turns(episode) and not any(acts)


def _wrote_nothing(episode: Episode) -> bool:
    if not (episode.error and episode.error.kind in _REFUSALS_OF_A_PROMPT):
        return False
    if any(sign in episode.error.message for sign in _SIGNS_OF_A_COMPLETION):
        return False
    calls, _, tokens = usage(episode)
    if episode.mode == "hosted":  # The server may count the call that was refused.
        return calls <= 1 and not (tokens or episode.steps or episode.score.get("executed_queries"))
    words = (turn.completion.text or turn.completion.reasoning for turn in episode.turns)
    return _never_acted(episode) and not (tokens or any(words))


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
        created_at = strict_json.field(record, "created_at", str)
        revision = strict_json.field(record, "revision", int) or 1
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
    seconds_waited: Counter[str] = field(default_factory=Counter)  # for the model, the server and the trainer
    rate_limits: int = 0

    def __post_init__(self) -> None:
        self.outcomes = {task.task_id: {} for task in self.plan.tasks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle can hold secrets, and messages that repeat them."""
        vars(self).update({"seconds_waited": Counter()} | state)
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
        self.seconds_waited.update(seconds_waited(episode))
        self.rate_limits += episode.rate_limits
        return True

    def raise_repeats(self, repeats: int) -> None:
        if repeats < self.plan.repeats:
            raise ValueError(f"the repeats cannot fall from {self.plan.repeats} to {repeats}")
        self.plan = dataclasses.replace(self.plan, repeats=repeats)

    def grow_to(self, tasks: list[Task], sampled_from: int) -> None:
        if dropped := self.outcomes.keys() - {task.task_id for task in tasks}:
            raise ValueError(f"the task {min(dropped)!r:.40} cannot leave the run")
        self.plan = dataclasses.replace(self.plan, tasks=tasks, sampled_from=sampled_from)
        self.outcomes = {task.task_id: self.outcomes.get(task.task_id, {}) for task in tasks}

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
