"""The value types, and the one place that reads a grade out of a reply."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import _json
from ._health import lookup
from .errors import FailureKind

EPISODE_SCHEMA = "graphjin-env.episode/v1"
STEP_STAGES = ("distiller", "executor", "responder", "finalize", "unknown")

Message = dict[str, Any]

_SUSPECTS = {
    FailureKind.TRANSPORT_ERROR,
    FailureKind.EPISODE_TIMEOUT,
    FailureKind.MAX_TURNS,
    FailureKind.COMPLETION_TOO_LARGE,
    FailureKind.CONTEXT_OVERFLOW,
    FailureKind.INVALID_TOOL_CALL,
}
_FINAL_PROVIDER_CODES = {"provider_auth", "provider_quota", "provider_model_unavailable"}
_COPIED_FROM_RAW = ("score", "trajectory", "response")


@dataclass(frozen=True)
class Task:
    """One task. Only `task_id` names it: several tasks can share a slug."""

    task_id: str
    slug: str = ""
    prompt: str = ""
    category: str = ""
    difficulty: str = ""
    writes: bool = False
    family: str = ""

    @classmethod
    def from_json(cls, reply: Mapping[str, Any]) -> Task:
        names = ("task_id", "slug", "prompt", "category", "difficulty", "family")
        text = {name: _json.field(reply, name, str) for name in names}
        return cls(writes=_json.field(reply, "writes", bool), **text)


@dataclass(frozen=True)
class Failure:
    """Why an episode has no grade. It is `suspect` if the policy may have caused it, and a fault otherwise."""

    kind: FailureKind
    message: str
    suspect: bool = False

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def failure(kind: FailureKind, message: str) -> Failure:
    return Failure(kind, message, kind in _SUSPECTS)


@dataclass(frozen=True)
class Completion:
    """A policy's answer. Token counts default to the lengths of the ids. Arrays and tensors become lists."""

    text: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise TypeError(f"a completion's text must be a str, not {type(self.text).__name__}")
        for name, convert in ("prompt_token_ids", operator.index), ("token_ids", operator.index), ("logprobs", float):
            if (values := getattr(self, name)) is not None:
                plain = values.tolist() if hasattr(values, "tolist") else list(map(convert, values))
                object.__setattr__(self, name, plain)
        for name, ids in ("prompt_tokens", self.prompt_token_ids), ("completion_tokens", self.token_ids):
            object.__setattr__(self, name, operator.index(getattr(self, name) or len(ids or ())))


@dataclass(frozen=True)
class Turn:
    """One model call of a step episode: the prompt that the policy saw, and what it answered."""

    stage: str
    messages: list[Message]
    completion: Completion


@dataclass(frozen=True)
class StepState:
    """A step episode between two calls. `reward` is None until it is done, and after that if it was not graded."""

    episode_id: str
    done: bool = False
    task_id: str = ""
    slug: str = ""
    observation: dict[str, Any] | None = None
    status: str = ""
    answer: str = ""
    passed: bool = False
    reward: float | None = None
    score: dict[str, Any] = dataclasses.field(default_factory=dict)
    raw: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def messages(self) -> list[Message]:
        return (self.observation or {}).get("messages") or []

    @property
    def stage(self) -> str:
        return (self.observation or {}).get("stage") or ""

    @classmethod
    def from_json(cls, reply: Mapping[str, Any]) -> StepState:
        done = _json.field(reply, "done", bool)
        observation = _json.optional(reply, "observation", dict)
        if observation is not None:
            _json.field(observation, "stage", str)
            _json.objects(observation, "messages")
        reward, _ = _grade(reply, has_provider=True) if done else (None, None)
        return cls(done=done, observation=observation, **_outcome(reply, reward))


@dataclass(frozen=True)
class Episode:
    """One attempt at a task, in any drive mode.

    Without a grade, `reward` is None (or the Runner's `suspect_reward`) and `error` says why.
    `score` and `raw` can hold the right answer: never show them to a policy.
    """

    task_id: str = ""
    slug: str = ""
    status: str = ""
    answer: str = ""
    passed: bool = False
    reward: float | None = None
    score: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    latency_ms: float = 0.0
    trajectory: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    trajectory_error: str = ""
    response: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    episode_id: str = ""
    mode: str = "hosted"
    repeat: int = 0
    done: bool = True
    error: Failure | None = None
    turns: list[Turn] = dataclasses.field(default_factory=list, repr=False)
    note: str = ""
    tool_calls: int = 0
    policy_ms: float = 0.0
    retried: list[Failure] = dataclasses.field(default_factory=list)
    raw: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def graded(self) -> bool:
        return self.error is None and self.reward is not None

    @property
    def steps(self) -> list[dict[str, Any]]:
        """The steps of `trajectory`, if there is one."""
        return (self.trajectory or {}).get("steps") or []

    def to_json(self) -> dict[str, Any]:
        record = {"schema_version": EPISODE_SCHEMA, **vars(self)}
        record["error"] = self.error and _failure_to_json(self.error)
        record["retried"] = [_failure_to_json(fault) for fault in self.retried]
        record["turns"] = [{**vars(turn), "completion": dict(vars(turn.completion))} for turn in self.turns]
        for name in _COPIED_FROM_RAW:  # the large ones are stored once
            if record[name] == self.raw.get(name):
                del record[name]
        return record

    @classmethod
    def from_json(cls, reply: Mapping[str, Any]) -> Episode:
        """Read a server's final reply in any mode, or what `to_json` returned."""
        if str(reply.get("schema_version")).startswith("graphjin-env.episode/"):
            return _stored_episode(reply)
        mode = "external" if "tool_calls" in reply else "step" if "done" in reply else "hosted"
        return episode_from_reply(reply, mode, has_provider=mode != "external")


def episode_from_reply(reply: Mapping[str, Any], mode: str, *, has_provider: bool, **known: Any) -> Episode:
    """`known` is what the caller knows and the reply does not say."""
    reward, error = _grade(reply, has_provider=has_provider)
    fields = _outcome(reply, reward)
    if mode == "hosted":
        fields["latency_ms"] = _json.number(reply, "latency_ms") or 0.0
        fields["trajectory"] = _trajectory(reply)
        fields["trajectory_error"] = _json.field(reply, "trajectory_error", str)
        fields["response"] = _json.optional(reply, "response", dict)
    elif mode == "external":
        fields["note"] = _json.field(reply, "note", str)
        fields["tool_calls"] = _json.field(reply, "tool_calls", int)
    return Episode(mode=mode, error=error, **fields | known)


def usage(episode: Episode) -> tuple[int, int, int]:
    """Model calls, prompt tokens and completion tokens. Ours count first: the server may lose what a step reports."""

    def sent(path: str) -> int:
        count = lookup(episode.score, path)
        return count if type(count) is int else 0

    return (
        len(episode.turns) or sent("tokens.llm_calls") or sent("actor_turns"),
        sum(turn.completion.prompt_tokens for turn in episode.turns) or sent("tokens.prompt"),
        sum(turn.completion.completion_tokens for turn in episode.turns) or sent("tokens.completion"),
    )


def _outcome(reply: Mapping[str, Any], reward: float | None) -> dict[str, Any]:
    text = {name: _json.field(reply, name, str) for name in ("episode_id", "task_id", "slug", "status", "answer")}
    passed = _json.field(reply, "pass", bool) and reward is not None
    return {**text, "passed": passed, "reward": reward, "score": _json.field(reply, "score", dict), "raw": dict(reply)}


def _trajectory(reply: Mapping[str, Any]) -> dict[str, Any] | None:
    trajectory = _json.optional(reply, "trajectory", dict)
    for step in _json.objects(trajectory or {}, "steps"):
        _json.objects(step, "prompt")
    return trajectory


def _grade(reply: Mapping[str, Any], *, has_provider: bool) -> tuple[float | None, Failure | None]:
    """The reward, or the reason that the number in this reply is not one."""
    score, reward = _json.optional(reply, "score", dict), _json.number(reply, "reward")
    if score is None and reward is None:
        if reply.get("status") == "abandoned":
            return None, failure(FailureKind.EPISODE_GONE, "the episode was abandoned")
        return None, failure(FailureKind.BAD_REPLY, "the reply has neither a score nor a reward")
    score = score or {}
    category = _json.field(score, "failure_category", str)
    if not score.get("forbidden_effects"):  # an outage must not hide an unsafe act
        code, cause = _provider_error(reply)
        if code in _FINAL_PROVIDER_CODES:
            return None, failure(FailureKind.PROVIDER_REFUSED, f"the model provider refused the server{cause}")
        if category == "transport_error":
            return None, failure(FailureKind.TRANSPORT_ERROR, "the agent call broke, or passed the server's 300 s")
        if code or category == "environment_failure":
            message = f"the server says that its model provider failed{cause}"
            return None, Failure(FailureKind.ENVIRONMENT_FAILURE, message, suspect=not has_provider)
    return reward or 0.0, None  # a final state leaves out a reward of 0


def _provider_error(reply: Mapping[str, Any]) -> tuple[str, str]:
    """A missing key or a wrong policy URL is scored like a refusal. Only `response.errors` tells them apart."""
    if reply.get("status") == "error":
        for error in _json.objects(_json.field(reply, "response", dict), "errors"):
            code = str(_json.field(error, "extensions", dict).get("code"))
            if code.startswith("provider_"):
                return code, f" ({code}: {error.get('message')})"
    return "", ""


def _failure_to_json(fault: Failure) -> dict[str, Any]:
    return {**vars(fault), "kind": fault.kind.value}


def _stored_failure(record: Mapping[str, Any]) -> Failure:
    kind = FailureKind(record.get("kind"))
    return Failure(kind, _json.field(record, "message", str), _json.field(record, "suspect", bool))


def _stored_turn(record: Mapping[str, Any]) -> Turn:
    stored = _json.field(record, "completion", dict)
    try:
        completion = Completion(**{name: stored[name] for name in Completion.__dataclass_fields__ if name in stored})
    except TypeError as error:
        raise ValueError(f"`completion` is not one: {error}") from None
    return Turn(_json.field(record, "stage", str), _json.objects(record, "messages"), completion)


def _stored_episode(record: Mapping[str, Any]) -> Episode:
    if record["schema_version"] != EPISODE_SCHEMA:
        raise ValueError(f"unknown schema version {record['schema_version']!r:.60}; a newer graphjin-env may read it")
    raw = _json.field(record, "raw", dict)
    record = {**{name: raw.get(name) for name in _COPIED_FROM_RAW}, **record}
    error = _json.optional(record, "error", dict)
    text = ("task_id", "slug", "status", "answer", "trajectory_error", "episode_id", "mode", "note")
    fields: dict[str, Any] = {
        **{name: _json.field(record, name, str) for name in text},
        **{name: _json.field(record, name, bool) for name in ("passed", "done")},
        **{name: _json.field(record, name, int) for name in ("repeat", "tool_calls")},
        **{name: _json.number(record, name) or 0.0 for name in ("latency_ms", "policy_ms")},
    }
    return Episode(
        reward=_json.number(record, "reward"),
        score=_json.field(record, "score", dict),
        trajectory=_trajectory(record),
        response=_json.optional(record, "response", dict),
        error=_stored_failure(error) if error else None,
        retried=[_stored_failure(fault) for fault in _json.objects(record, "retried")],
        turns=[_stored_turn(turn) for turn in _json.objects(record, "turns")],
        raw=raw,
        **fields,
    )
