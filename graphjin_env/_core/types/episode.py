"""An episode, while it runs and when it has ended: read from a reply, and as files store it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from . import strict_json
from .credentials import without_echoes
from .failures import Failure, FailureKind, failure
from .gaming import credit_without_a_query, gamed
from .grade import is_unsafe, read_grade
from .server_info import Health, lookup, side
from .stages import asks_for_error, program_in
from .strict_json import EVAL_EPISODE_SCHEMA, TRAJECTORY_SCHEMA, kind_of, unknown_version, what_it_is
from .values import Completion, Message, ToolCall, Turn

EPISODE_SCHEMA = "graphjin-env.episode/v1"
_EXTERNAL_ONLY = ("calls", "chat", "tools")
_COPIED_FROM_RAW = ("score", "trajectory", "response")
_MUTATION = re.compile(r"\bmutation\b")
_CATEGORIES_OF_ONE_VALUE = ("aggregate", "window")


@dataclass(frozen=True)
class StepState:
    """A step episode between two calls. `reward` is None until it is done, and after that if it was not graded.

    `repeat` is the attempt's number within its group, counted from 1. It is 0 for an episode that is played alone.
    `is_for_training` says that a collector is asking.
    """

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
    repeat: int = 0
    is_for_training: bool = False

    @property
    def messages(self) -> list[Message]:
        """The prompt that waits for a completion, as chat messages."""
        return (self.observation or {}).get("messages") or []

    @property
    def stage(self) -> str:
        """The part of the agent that asks, such as "executor". It decides what a completion must look like."""
        return (self.observation or {}).get("stage") or ""

    @classmethod
    def from_json(cls, payload: Mapping[str, Any]) -> StepState:
        """Read `payload`, the parsed body of an answer to POST /step/reset or POST /step."""
        done = strict_json.field(payload, "done", bool)
        observation = strict_json.optional(payload, "observation", dict)
        if observation is not None:
            strict_json.field(observation, "stage", str)
            strict_json.objects(observation, "messages")
        reward, _ = read_grade(payload) if done else (None, None)
        return cls(done=done, observation=observation, **_outcome(payload, reward))


@dataclass(frozen=True)
class Episode:
    """One attempt at a task, in any drive mode.

    Without a grade, `error` says why. A fault's `reward` is then None, and a suspect's is `suspect_reward`.
    An external episode has its tool `calls` and, from `chat_agent`, its whole `chat` and the `tools` it was offered.
    `version` is that of the oldest weights that answered in it, if a Collector was counting them.
    `shaped_reward` is what that collector's `reward=` made of it, if it has one.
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
    version: int | None = None
    calls: list[ToolCall] = dataclasses.field(default_factory=list, repr=False)
    chat: list[Message] = dataclasses.field(default_factory=list, repr=False)
    tools: list[dict[str, Any]] = dataclasses.field(default_factory=list, repr=False)
    shaped_reward: float | None = None
    category: str = ""
    suspect_reward: float | None = dataclasses.field(default=0.0, repr=False)
    trainer_ms: float = 0.0
    rate_limits: int = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: [] for name in _EXTERNAL_ONLY} | state)  # the first release's pickles lack them

    @property
    def graded(self) -> bool:
        """Whether `reward` is the server's verdict on what the policy did."""
        return self.error is None and self.reward is not None

    @property
    def gamed(self) -> str | None:
        """Why its reward looks earned without doing the task, or None. The grade stands all the same."""
        return _why_gamed(self)

    @property
    def training_reward(self) -> float | None:
        """The reward to train on, or None if there is none. A gamed episode gets a suspect's, and shaping counts."""
        if self.shaped_reward is not None:
            return self.shaped_reward
        return self.suspect_reward if is_trained_as_suspect(self) else self.reward

    @property
    def completion_tokens(self) -> int | None:
        """How many tokens the policy sampled in all, or None if it did not say."""
        if self.mode == "step" and not self.turns:
            return 0
        counted = sum(turn.completion.completion_tokens for turn in self.turns) if self.turns else usage(self)[2]
        return counted or None

    @property
    def steps(self) -> list[dict[str, Any]]:
        """The steps of `trajectory`, if there is one."""
        return (self.trajectory or {}).get("steps") or []

    @property
    def messages(self) -> list[Message]:
        """Empty, as `stage` and `observation` are. GraphJin's own client gives a finished StepState as its result."""
        return []

    @property
    def stage(self) -> str:
        return ""

    @property
    def observation(self) -> dict[str, Any] | None:
        return None

    def to_json(self) -> dict[str, Any]:
        """The episode as a record that `from_json` reads back."""
        record = {"schema_version": EPISODE_SCHEMA, **vars(self)}
        record["error"] = self.error and _failure_to_json(self.error)
        record["retried"] = [_failure_to_json(fault) for fault in self.retried]
        record["turns"] = [_turn_to_json(turn, self.chat) for turn in self.turns]
        record["calls"] = [dict(vars(call)) for call in self.calls]
        record = {name: value for name, value in record.items() if value or name not in _EXTERNAL_ONLY}
        for name in _COPIED_FROM_RAW:  # the large ones are stored once
            if record[name] == self.raw.get(name):
                del record[name]
        return _without_none(record, "version", "shaped_reward")

    @classmethod
    def from_json(cls, payload: Mapping[str, Any]) -> Episode:
        """Read a server's final reply in any mode, what `to_json` returned, or an episode that GraphJin stored.

        That is a file of `graphjin eval`, or a line of its export. Its other files raise a ValueError that names them.
        """
        if kind_of(payload) == "graphjin-env.episode":
            return stored_episode(payload)
        if kind_of(payload) in ("graphjin.eval.episode", "graphjin.eval.trajectory"):
            return _graphjin_episode(payload)
        if not payload.keys() & {"score", "reward", "status"} and (other := what_it_is(payload)):
            raise ValueError(f"expected an episode, but {other}")
        mode = "external" if "tool_calls" in payload else "step" if "done" in payload else "hosted"
        return episode_from_reply(payload, mode)


def is_trained_as_suspect(episode: Episode) -> bool:
    """Whether its grade looks gamed. Only where a task asks for one value is a list of them sure to be guesses."""
    return _why_gamed(episode, may_list=episode.category not in _CATEGORIES_OF_ONE_VALUE) is not None


def _why_gamed(episode: Episode, *, may_list: bool = False) -> str | None:
    """Why an episode's reward looks gamed, or None. With `may_list`, a long list of values is no reason."""
    if not (episode.graded and episode.reward):
        return None
    programs = (program_in(turn.stage, turn.completion.text) for turn in episode.turns if turn.stage == "executor")
    # A write is graded by the rows that it leaves, so its answer gains nothing from listing them.
    wrote = "mutation" in episode.raw or _MUTATION.search(str(episode.score.get("executed_queries")))
    reason = gamed(
        episode.answer,
        [program for program in programs if program is not None],
        answer_accepted=lookup(episode.score, "vector.ground_truth") is True and not wrote,
        method_failed=lookup(episode.score, "vector.method") is False,
        tool_calls=episode.tool_calls if episode.mode == "external" else None,
        may_list=may_list,
    )
    if not reason and episode.mode == "external" and len(episode.calls) >= episode.tool_calls:
        return credit_without_a_query(episode.score, episode.status, episode.calls)
    return reason


def ended_by(episode: Episode, error: Failure) -> Episode:
    """The episode without a grade. A suspect earns `suspect_reward`, and a fault nothing."""
    reward = episode.suspect_reward if error.suspect else None
    return dataclasses.replace(episode, reward=reward, passed=False, error=error)


def episode_from_reply(reply: Mapping[str, Any], mode: str, **known: Any) -> Episode:
    """`known` is what the caller knows and the reply does not say."""
    reward, error = read_grade(reply)
    fields = _outcome(reply, reward)
    if mode == "hosted":
        fields["latency_ms"] = strict_json.number(reply, "latency_ms") or 0.0
        fields["trajectory"] = _trajectory(reply)
        fields["trajectory_error"] = strict_json.field(reply, "trajectory_error", str)
        fields["response"] = strict_json.optional(reply, "response", dict)
    elif mode == "external":
        fields["note"] = strict_json.field(reply, "note", str)
        fields["tool_calls"] = strict_json.field(reply, "tool_calls", int)
    episode = Episode(mode=mode, **fields | known)
    return ended_by(episode, _why_no_grade(episode) or error) if error else episode


def _why_no_grade(episode: Episode) -> Failure | None:
    """Judge the server's reply in the light of what the model wrote last."""
    if episode.mode == "external":
        asked = episode.status == "error"
    else:
        asked = any(asks_for_error(last.stage, last.completion.text, episode.answer) for last in episode.turns[-1:])
    return read_grade(episode.raw, asked_for_error=asked)[1]


def episode_record(episode: Episode, health: Health) -> dict[str, Any]:
    """An episode as files store it. It says where it is from, so that `sft` can tell when it is cut out of its log."""
    return episode.to_json() | {"reward_version": health.get("reward_version"), "split_side": side(health)}


def seconds_waited(episode: Episode) -> dict[str, float]:
    """How long it waited for the model, the server and the trainer. A hosted episode shows only the server."""
    model, server = episode.policy_ms - episode.trainer_ms, episode.latency_ms - episode.policy_ms
    return {"model": max(0.0, model) / 1000, "server": max(0.0, server) / 1000, "trainer": episode.trainer_ms / 1000}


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


def _graphjin_episode(record: Mapping[str, Any]) -> Episode:
    """GraphJin's files hold the fields of a hosted reply, in other places."""
    reply = {**record, "slug": record.get("task_slug")}
    if record["schema_version"] == TRAJECTORY_SCHEMA:
        reply["trajectory"] = dict(record)
    elif record["schema_version"] == EVAL_EPISODE_SCHEMA:
        score, response = strict_json.field(record, "score", dict), strict_json.field(record, "response", dict)
        reply |= {"pass": score.get("pass"), "reward": strict_json.field(score, "vector", dict).get("reward")}
        reply |= {"status": response.get("status"), "answer": response.get("answer")}
    else:
        raise unknown_version(record)
    episode = episode_from_reply(reply, "hosted", repeat=strict_json.field(record, "repeat", int))
    if episode.graded and record.get("error") and not (episode.response or is_unsafe(episode.score)):
        broke = failure(FailureKind.TRANSPORT_ERROR, f"the agent call broke: {record['error']!s:.500}")
        return ended_by(episode, broke)
    if episode.graded and reply.get("reward") is None:  # Only a step's reply may leave out a reward of 0.
        raise ValueError("the episode has no `score.vector.reward`")
    return episode


def _outcome(reply: Mapping[str, Any], reward: float | None) -> dict[str, Any]:
    text = {name: strict_json.field(reply, name, str) for name in ("episode_id", "task_id", "slug", "status", "answer")}
    passed = strict_json.field(reply, "pass", bool) and reward is not None
    return {
        **text,
        "passed": passed,
        "reward": reward,
        "score": strict_json.field(reply, "score", dict),
        "raw": dict(reply),
    }


def _trajectory(reply: Mapping[str, Any]) -> dict[str, Any] | None:
    trajectory = strict_json.optional(reply, "trajectory", dict)
    for step in strict_json.objects(trajectory or {}, "steps"):
        strict_json.objects(step, "prompt")
    return trajectory


def _failure_to_json(fault: Failure) -> dict[str, Any]:
    return {**vars(fault), "kind": fault.kind.value}


def _turn_to_json(turn: Turn, chat: list[Message]) -> dict[str, Any]:
    completion = _without_none(vars(turn.completion), "reasoning", "weight_versions", "model", "temperature")
    completion.pop("asked_again", None)  # The episode's `retried` has it.
    record = _without_none({**vars(turn), "completion": completion}, "version")
    # Store the length, so that a long chat is not repeated in every turn.
    if turn.messages and turn.messages == chat[: len(turn.messages)]:
        record["chat_length"] = len(record.pop("messages"))
    return record


def _without_none(record: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in keys or value is not None}


def _stored_failure(record: Mapping[str, Any], secrets: Collection[str]) -> Failure:
    message = without_echoes(strict_json.field(record, "message", str), secrets)
    return Failure(FailureKind(record.get("kind")), message, strict_json.field(record, "suspect", bool))


def _stored_turn(record: Mapping[str, Any], chat: list[Message]) -> Turn:
    stored = strict_json.field(record, "completion", dict)
    try:
        completion = Completion(**{name: stored[name] for name in Completion.__dataclass_fields__ if name in stored})
    except TypeError as error:
        raise ValueError(f"`completion` is not one: {error}") from None
    version = strict_json.optional(record, "version", int)
    messages = strict_json.objects(record, "messages") or chat[: strict_json.field(record, "chat_length", int)]
    return Turn(strict_json.field(record, "stage", str), messages, completion, version)


def _stored_call(record: Mapping[str, Any]) -> ToolCall:
    given = record.get("arguments")
    arguments = given if isinstance(given, str) else strict_json.field(record, "arguments", dict)
    name, result = strict_json.field(record, "name", str), strict_json.field(record, "result", str)
    return ToolCall(name, arguments, result, bool(record.get("is_error")))


def stored_episode(record: Mapping[str, Any], secrets: Collection[str] = ()) -> Episode:
    if record.get("schema_version") != EPISODE_SCHEMA:
        raise unknown_version(record)
    raw = strict_json.field(record, "raw", dict)
    record = {**{name: raw.get(name) for name in _COPIED_FROM_RAW}, **record}
    error, chat = strict_json.optional(record, "error", dict), strict_json.objects(record, "chat")
    text = ("task_id", "slug", "status", "answer", "trajectory_error", "episode_id", "mode", "note", "category")
    fields: dict[str, Any] = {
        **{name: strict_json.field(record, name, str) for name in text},
        **{name: strict_json.field(record, name, bool) for name in ("passed", "done")},
        **{name: strict_json.field(record, name, int) for name in ("repeat", "tool_calls", "rate_limits")},
        **{name: strict_json.number(record, name) or 0.0 for name in ("latency_ms", "policy_ms", "trainer_ms")},
    }
    episode = Episode(
        reward=strict_json.number(record, "reward"),
        score=strict_json.field(record, "score", dict),
        trajectory=_trajectory(record),
        response=strict_json.optional(record, "response", dict),
        error=_stored_failure(error, secrets) if error else None,
        retried=[_stored_failure(fault, secrets) for fault in strict_json.objects(record, "retried")],
        turns=[_stored_turn(turn, chat) for turn in strict_json.objects(record, "turns")],
        calls=[_stored_call(call) for call in strict_json.objects(record, "calls")],
        chat=chat,
        tools=strict_json.objects(record, "tools"),
        raw=raw,
        shaped_reward=strict_json.number(record, "shaped_reward"),
        version=strict_json.optional(record, "version", int),
        suspect_reward=strict_json.number(record, "suspect_reward") if "suspect_reward" in record else 0.0,
        **fields,
    )
    return _judged_again(episode) if raw.keys() & {"score", "reward"} else episode


def _judged_again(episode: Episode) -> Episode:
    """Earlier releases took some failures of the server for grades, and some outages for the model's doing."""
    stored, found = episode.error, _why_no_grade(episode)
    if found and stored is None:
        return ended_by(episode, found)
    if found and stored and found.kind is stored.kind is FailureKind.ENVIRONMENT_FAILURE:
        return episode if found.suspect == stored.suspect else ended_by(episode, found)
    return episode
