"""Step episodes on a framework's engine: render each prompt, check its length, decode the reply, and share a runner."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import Completer, Completion, Episode, FailureKind, InvalidRequest, PolicyError, Pool, Runner, StepState

Messages = list[dict[str, Any]]
Generate = Callable[[list[list[int]]], Iterable[tuple[list[int], list[float]]]]

_THOUGHT_TAGS = ("<think>", "</think>")
_GPT_OSS_FIELDS = {  # For a tokenizer that has its tokens and no `response_template`.
    "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", "repeats": True, "join": "\n"},
    "content": {"open_pattern": r"<\|channel\|>final.{0,40}?<\|message\|>", "close": ["<|end|>", "<|return|>"]},
}
_RUNNER_OPTIONS = inspect.signature(Runner).parameters.keys() - {"url_or_urls", "policy", "agent"}

# verl and Trinity make an object for each episode and have no hook for clean-up, so these last as long as the process.
_pools: dict[tuple[tuple[str, ...], int | None], Pool] = {}
_runners: dict[tuple[Pool, str], Runner] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Recorded(Completion):
    """A completion with the framework's own record of it, so that a failed attempt's records go with its turns."""

    record: Any = None


def record_of(completion: Completion) -> Any:
    assert isinstance(completion, Recorded)
    return completion.record


@dataclass(frozen=True)
class TokenChat:
    """`encode` applies the chat template. `stop_ids` are all the tokens that end a reply, or None if unknown."""

    tokenizer: Any
    encode: Callable[[Messages], list[int]]
    max_new_tokens: int
    context_length: int | None
    stop_ids: Sequence[int] | None
    temperature: float | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)  # A fast tokenizer serves one thread at a time.

    def prompt(self, state: StepState) -> list[int]:
        """The ids of the waiting prompt. It is never cut: one that leaves no room for a reply is a PolicyError."""
        if not state.messages:
            raise PolicyError(f"the server sent no messages for the {state.stage} stage")
        with self._lock:
            ids = self.encode(state.messages)
        if self.context_length is not None and len(ids) + self.max_new_tokens > self.context_length:
            sizes = f"a prompt of {len(ids)} tokens and up to {self.max_new_tokens} new ones"
            raise PolicyError(f"{sizes} do not fit a context of {self.context_length}", kind="context_overflow")
        return ids

    def completion(self, prompt: list[int], tokens: list[int], logprobs: list[float] | None) -> Completion:
        """The stop token was sampled, so it stays in the ids. A reply that the engine broke off is a PolicyError."""
        if tokens and tokens[-1] in (self.stop_ids or ()):
            said, reason = tokens[:-1], "stop"
        elif len(tokens) >= self.max_new_tokens:
            said, reason = tokens, "length"
        elif tokens and self.stop_ids is None:
            said, reason = tokens, "stop"
        else:
            raise PolicyError(f"the engine broke off after {len(tokens)} tokens, before a stop token or the limit")
        text, thought = self._split(prompt, said) or (self._decode(said), None)
        sampled: dict[str, Any] = {"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": logprobs}
        return Completion(text, finish_reason=reason, reasoning=thought, temperature=self.temperature, **sampled)

    def answer_all(self, states: list[StepState], generate: Generate) -> list[Completion | PolicyError]:
        """A batched policy. `generate` gives the sampled tokens and their logprobs for each prompt that fits."""
        answers: dict[int, Completion | PolicyError] = {}
        prompts: dict[int, list[int]] = {}
        for position, state in enumerate(states):
            try:
                prompts[position] = self.prompt(state)
            except PolicyError as error:
                answers[position] = error
        samples = generate(list(prompts.values())) if prompts else ()
        for (position, prompt), sample in zip(prompts.items(), samples, strict=True):
            try:
                answers[position] = self.completion(prompt, *sample)
            except PolicyError as error:
                answers[position] = error
        return [answers[position] for position in range(len(states))]

    def _split(self, prompt: list[int], tokens: list[int]) -> tuple[str, str | None] | None:
        """The answer and the thought before it, if the tokenizer can tell them apart."""
        with self._lock, contextlib.suppress(Exception):  # A model may write what its tokenizer cannot parse.
            template = getattr(self.tokenizer, "response_template", None)
            if template or "<|channel|>" in self.tokenizer.get_added_vocab():
                template = template or {"start_anchor": "<|start|>assistant", "fields": _GPT_OSS_FIELDS}
                reply = self.tokenizer.parse_response(tokens, template, prefix=prompt)
                text, thought = reply.get("content", ""), reply.get("thinking") or reply.get("reasoning_content")
                if (text or thought) and isinstance(text, str):
                    return text, thought
        return None

    def _decode(self, tokens: list[int]) -> str:
        """The text without special tokens. A thought's tags stay, so that it can be told from the answer."""
        with self._lock:
            added = self.tokenizer.get_added_vocab()
            tags = {added[tag] for tag in _THOUGHT_TAGS if tag in added}
            return "".join(
                self.tokenizer.decode(list(run), skip_special_tokens=not is_tag, clean_up_tokenization_spaces=False)
                for is_tag, run in itertools.groupby(tokens, tags.__contains__)
            )


def template_encoder(tokenizer: Any, options: Mapping[str, Any]) -> Callable[[Messages], list[int]]:
    """Applies the tokenizer's chat template. If that has no system role, the system message opens the user's."""

    def render(messages: Messages) -> str:
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options))

    def encode(messages: Messages) -> list[int]:
        text = render(messages if has_system_role else _without_system_role(messages))
        return list(tokenizer.encode(text, add_special_tokens=False, truncation=False, verbose=False))

    has_system_role = _has_system_role(render)
    return encode


def require_room_for_first_prompt(episode: Episode, remedy: str) -> None:
    """The first prompt holds nothing that the model wrote, so one that does not fit is a mistake in the set-up."""
    if episode.error and episode.error.kind is FailureKind.CONTEXT_OVERFLOW and not episode.turns:
        raise InvalidRequest(f"the first prompt of {episode.task_id} is too long ({episode.error.message}): {remedy}")


def check_settings(where: str, settings: Mapping[str, Any], own: Iterable[str]) -> None:
    """A framework's settings for a port are its `url`, its `own` others, and the options of a Runner."""
    if unknown := sorted(settings.keys() - {"url", *own, *_RUNNER_OPTIONS}):
        raise InvalidRequest(f"{where} has no option {', '.join(unknown)}, and neither has a Runner")
    if not settings.get("url"):
        raise InvalidRequest(f"{where} needs the url of a step server")


def shared_pool(url: str | Sequence[str], concurrency: int | None) -> Pool:
    key = (url,) if isinstance(url, str) else tuple(url), concurrency
    with _lock:
        if key not in _pools:
            _pools[key] = Pool(*key)
        return _pools[key]


def shared_runner(
    pool: Pool, policy: Completer, sampling: object, settings: Mapping[str, Any], *, is_evaluation: bool
) -> Runner:
    """Episodes with equal sampling and settings share one, so that each is a witness of the others' time-outs."""
    options = {name: settings[name] for name in sorted(_RUNNER_OPTIONS & settings.keys())}
    if is_evaluation:  # The frameworks' means leave out an episode without a reward.
        options["suspect_reward"] = 0.0
    key = pool, json.dumps([sampling, options], default=lambda value: type(value).__name__)
    with _lock:
        if key not in _runners:
            _runners[key] = Runner(pool, policy, **options)
        return _runners[key]


def _has_system_role(render: Callable[[Messages], str]) -> bool:
    """A template without one either raises an error or silently leaves the message out."""
    marker = "graphjin system marker"
    try:
        return marker in render([{"role": "system", "content": marker}, {"role": "user", "content": "Hi"}])
    except Exception:  # A template that is broken in another way raises again for the real prompt.
        return False


def _without_system_role(messages: Messages) -> Messages:
    """The messages with the system's as the user's. Neighbours of one role are joined, as such templates demand."""
    runs = itertools.groupby(messages, lambda message: "user" if message["role"] == "system" else message["role"])
    return [{"role": role, "content": "\n\n".join(message["content"] for message in run)} for role, run in runs]
