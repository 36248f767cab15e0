"""An episode as a list of typed parts, in the order that a reader wants them.

`PARTS` in assets/transcript.js draws each kind. To show something new, yield a part here, and add its kind there if
none fits.
"""

from __future__ import annotations

import bisect
import enum
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from ..._core.types import strict_json
from ..._core.types.episode import Episode, usage
from ..._core.types.gaming import has_failed
from ..._core.types.output_problems import calls_in, tool_names, why_unparsable
from ..._core.types.stages import program_in
from ..._core.types.strict_json import kind_of
from ..._core.types.values import Message, Task, ToolCall, Turn, counted, is_cut_off
from ._tables import encode

Kind = Literal["facts", "heading", "code", "output", "result", "error", "caution", "note", "folded", "prompt", "score"]

_LONGEST_TEXT = 100_000  # characters


class Part(NamedTuple):
    kind: Kind
    title: str
    text: str = ""


def transcript(episode: Episode) -> Iterator[Part]:
    for part in _parts(episode):
        if (extra := len(part.text) - _LONGEST_TEXT) > 0:
            part = part._replace(text=f"{part.text[:_LONGEST_TEXT]}\n… the log has {extra:,} more characters")
        yield part


def _parts(episode: Episode) -> Iterator[Part]:
    yield Part("facts", "", _facts(episode))
    if episode.error:
        blame = "the model's doing, so a failure" if episode.error.suspect else "a fault, not the model's doing"
        yield Part("caution", f"Not graded ({blame})", str(episode.error))
    if episode.chat:
        yield from _chat(episode)
    else:
        yield from _turns(episode)
        for index, call in enumerate(episode.calls):
            yield Part("heading", f"Call {index + 1}")
            yield from _call(call)
    for index, step in enumerate(episode.steps):
        yield from _step(index + 1, step)
    if not (episode.turns or episode.steps or episode.calls):
        yield Part("note", "No steps were kept", _why_no_steps(episode))
    if episode.status or episode.answer or episode.score:
        yield Part("heading", "Outcome", episode.status)
        yield Part("output", "Answer", episode.answer)
    if errors := (episode.response or {}).get("errors"):
        yield Part("error", "The server's errors", _text(errors))
    if episode.score:
        yield Part("score" if episode.graded else "folded", "The score as sent", _text(episode.score))
    if episode.retried:
        yield Part("folded", "Faults that were retried", "\n".join(map(str, episode.retried)))


def _facts(episode: Episode) -> str:
    calls, prompt_tokens, completion_tokens = usage(episode)
    facts = [
        calls and counted(calls, "model call"),
        episode.tool_calls and counted(episode.tool_calls, "tool call"),
        prompt_tokens and f"{prompt_tokens:,} prompt tokens",
        completion_tokens and f"{completion_tokens:,} completion tokens",
        episode.latency_ms and f"{episode.latency_ms / 1000:,.3f} s",
        episode.version is not None and f"weights version {episode.version}",
    ]
    return " · ".join(str(fact) for fact in facts if fact)


def _turns(episode: Episode) -> Iterator[Part]:
    for index, turn in enumerate(episode.turns):
        yield from _turn(episode, index + 1, turn, [])
        if index + 1 < len(episode.turns):
            yield from _news(turn.messages, episode.turns[index + 1].messages)
        yield from _prompt(turn.messages)


def _chat(episode: Episode) -> Iterator[Part]:
    """A chat only grows, so its opening is the one prompt to show."""
    yield from _prompt(episode.turns[0].messages if episode.turns else episode.chat)
    yield Part("folded", f"Tools ({', '.join(tool_names(episode.tools))})", _text(episode.tools))
    as_written = iter(episode.calls)  # The chat has them mended, because an endpoint would refuse them.
    for index, turn in enumerate(episode.turns):
        yield from _turn(episode, index + 1, turn, [next(as_written, call) for call in calls_in(episode, turn)])


def _turn(episode: Episode, number: int, turn: Turn, calls: list[ToolCall]) -> Iterator[Part]:
    yield Part("heading", f"Turn {number}", turn.stage)
    if turn.completion.reasoning:
        yield Part("folded", "Reasoning", turn.completion.reasoning)
    if (program := program_in(turn.stage, turn.completion.text)) is not None:
        yield Part("code", "Program", program)
    elif turn.completion.text.strip() or not calls:
        yield Part("output", "Completion", turn.completion.text)
    if is_cut_off(turn.completion):
        yield Part("caution", "Cut off", "it reached the limit on tokens")
    if problem := why_unparsable(episode, turn):
        yield Part("caution", "Invalid tool call" if episode.chat else "Did not parse", problem)
    for call in calls:
        yield from _call(call)


def _call(call: ToolCall) -> Iterator[Part]:
    """A query gets a part of its own, because as a JSON string it would lose its lines."""
    arguments, query = call.arguments, None
    if isinstance(arguments, dict) and isinstance(arguments.get("query"), str):
        arguments = dict(arguments)
        query = arguments.pop("query")
    yield Part("code", "Tool call", call.name if query and not arguments else f"{call.name}({_text(arguments)})")
    if query is not None:
        yield Part("output", "Query", query)
    yield Part("error", "The call failed", call.result) if has_failed(call) else Part("result", "Result", call.result)


def _news(before: list[Message], after: list[Message]) -> Iterator[Part]:
    """What a turn led to. A step episode records that only in its next prompt, so this is what that prompt adds."""
    if after[: len(before)] == before:
        for message in after[len(before) :]:
            if message.get("role") != "assistant":  # The assistant's words are the completion, which is already shown.
                yield Part("result", "Reply", _content(message.get("content")))
        return
    old, new = (
        [line for one in messages if one.get("role") != "system" for line in _content(one.get("content")).split("\n")]
        for messages in (before, after)
    )
    unchanged = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, old, new)))
    if added := new[unchanged:]:
        yield Part("result", "New in the next prompt", "\n".join(added))


def _step(number: int, step: dict[str, Any]) -> Iterator[Part]:
    by_server = step.get("author") == "environment"
    yield Part("heading", f"Step {number}", _text(step.get("stage")))
    yield Part("code", "Program, written by the server" if by_server else "Program", _text(step.get("program")))
    if observation := _text(step.get("observation")):
        yield Part("error", "Error", observation) if step.get("is_error") else Part("result", "Result", observation)
    if step.get("guidance"):
        yield Part("result", "Guidance", _text(step["guidance"]))
    yield from _prompt(step.get("prompt") or [])


def _prompt(messages: Iterable[Message]) -> Iterator[Part]:
    for message in messages:
        yield Part("prompt", _text(message.get("role")), _content(message.get("content")))


def _content(content: object) -> str:
    """A message's content, which may be text, null, a list of blocks, or anything else."""
    if isinstance(content, list):
        return "\n".join(_text(block.get("text", block) if isinstance(block, dict) else block) for block in content)
    return _text(content)


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(strict_json.storable(value), ensure_ascii=False)


def _why_no_steps(episode: Episode) -> str:
    if episode.trajectory_error:
        return f"the server could not build the trajectory: {episode.trajectory_error}"
    if kind_of(episode.raw) == "graphjin.eval.episode":
        return "`graphjin eval` stored this episode, and its files have no steps"
    if episode.mode == "external" and not episode.chat:
        return "an external agent makes its own model calls, and no tool call of this one was recorded by its lease"
    if episode.error:
        return "the episode broke off before any were recorded"
    if episode.mode == "step":
        return "the server ended the episode without asking the policy, as it does for some forbidden requests"
    if episode.trajectory is not None:
        return "the server's trajectory has none, so the model ran no program"
    return "a hosted episode has them only if its Runner was given `include_trajectory=True`"


TRANSCRIPT_BYTES = 14_000_000  # For the whole page.
_REFERENCE_BYTES = 5  # About what it takes to refer to a text by its number.

Rank = tuple[float, ...]  # It starts with a `Need`.

# Each prompt repeats the programs and results of the turns before it, and those are its long lines.
_LONG_LINE = re.compile(r"^(.{200,})", re.MULTILINE)


class Need(enum.IntEnum):
    """Why the page needs a transcript, the best reason first."""

    ASKED_FOR = 0
    OPENED_FIRST = 1  # A task that regressed in the pair that the page opens with, or a step that has a button.
    REGRESSED = 2  # In any other pair.
    SHOWS_THE_REST = 3  # A task's first attempt of each kind, or a step's first group and its gamed ones.
    NONE = 4


class Sample:
    """The transcripts of the lowest ranks that fit the budget, chosen in one pass and in bounded memory."""

    def __init__(self, tasks: Collection[str], steps: Collection[int]) -> None:
        self._asked_for = {*tasks, *steps}
        self._kept: list[tuple[Rank, str, list[list[str]]]] = []  # Each one's rank, key and parts, in order of rank.
        self._lowest_dropped: Rank | None = None
        self._texts: dict[str, str] = {}  # The one copy of each text.
        self._uses: Counter[str] = Counter()
        self._next_log = itertools.count()
        self._bytes = 0

    def add_log(self) -> int:
        """A number with which a log makes its ranks and keys its own."""
        return next(self._next_log)

    def need_of(self, task: Task, step: int | None, otherwise: Need) -> Need:
        return Need.ASKED_FOR if self._asked_for & {task.task_id, task.slug, step} else otherwise

    def offer(self, rank: Rank, key: str, episode: Episode) -> None:
        """The page finds the transcript by `key`. It replaces an earlier one of the same rank."""
        if self._lowest_dropped and rank >= self._lowest_dropped:
            return
        position = bisect.bisect_left(self._kept, (rank,))
        if position < len(self._kept) and self._kept[position][0] == rank:
            self._discard(position)
        parts = [[part.kind, part.title, *filter(None, _LONG_LINE.split(part.text))] for part in transcript(episode)]
        self._kept.insert(position, (rank, key, [list(map(self._use, part)) for part in parts]))
        self._bytes += len(encode(key))
        while self._bytes > TRANSCRIPT_BYTES:
            self._lowest_dropped = self._discard(-1)

    def to_json(self) -> dict[str, Any]:
        numbers = {text: number for number, text in enumerate(self._texts)}
        transcripts = {key: [[numbers[text] for text in part] for part in parts] for _, key, parts in self._kept}
        return {"transcripts": transcripts, "texts": list(self._texts)}

    def _use(self, text: str) -> str:
        self._bytes += _REFERENCE_BYTES + (0 if self._uses[text] else len(encode(text)))
        self._uses[text] += 1
        return self._texts.setdefault(text, text)

    def _discard(self, position: int) -> Rank:
        rank, key, parts = self._kept.pop(position)
        self._bytes -= len(encode(key))
        for text in itertools.chain(*parts):
            self._uses[text] -= 1
            self._bytes -= _REFERENCE_BYTES + (0 if self._uses[text] else len(encode(text)))
            if not self._uses[text]:
                del self._uses[text], self._texts[text]
        return rank
