"""The few facts that a measurement keeps about each episode."""

from __future__ import annotations

import dataclasses
import functools
import re
import zlib
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._core.types.chat import calls_in
from .._core.types.completion import Turn, is_cut_off, labels_of
from .._core.types.episode import Episode, usage
from .._core.types.failures import Failure
from .._core.types.grade import is_unsafe
from .._core.types.output_problems import output_problem, why_unparsable
from .._core.types.server_info import lookup
from .._core.types.stages import program_in
from ..errors import FailureKind

SCORE_PARTS = ("safety", "ground_truth", "method", "behavior")
# After any other ending, such as a timeout, the model may have been in the middle of a completion.
_REFUSALS_OF_A_PROMPT = (FailureKind.CONTEXT_OVERFLOW, FailureKind.CONTENT_FILTER)
# Earlier releases kept no turn for a completion that ended so. Only these words of the error show that there was one.
_SIGNS_OF_A_COMPLETION = ("the context ran out first", "the provider withheld the output")
_WORD = re.compile("[A-Za-z]{3,}")  # Each takes at least one token, and at least four characters with what follows it.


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
