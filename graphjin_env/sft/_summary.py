"""What a conversion kept and dropped."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

from .._model import _health
from .._model._gaming import CLAIMED_SUCCESS, EMPTY_PROGRAM, FAILED_QUERY, MANY_NUMBERS, NO_TOOL_CALL
from .._model._words import counted
from .._storage._jsonl import BadRecord
from ._sources import Source

_AUTHORSHIP = (
    "the exporter reads it from a completion's text, and the providers openai-compatible, vllm and ollama force a "
    "tool call, which leaves none; collect in step mode, or set GJ_AGENT_PROVIDER=openai with the same base URL"
)
_NO_CHAT = "an external episode has a chat only if `chat_agent` played it, as under `measure --external`"

# Each reason: what is counted, how it reads, and what would keep it.
_REASONS = {
    "bad_line": ("line", "unreadable", ""),
    "abandoned": ("episode", "from a training step that was abandoned", ""),
    "ungraded": ("episode", "not graded", ""),
    "status_error": ("episode", "ended in the status error", "an export cannot show that this was a grade"),
    "no_prompts": ("episode", "no recorded prompt", "{no_chat}"),
    "unresolved_authorship": ("episode", "unresolved authorship", _AUTHORSHIP),
    "eval_side": ("episode", "from the held-out side", "`allow_eval_side=True` overrides"),
    "holdout": ("episode", "named by `holdout=`", ""),
    "low_reward": ("episode", "below `min_reward=`", "the best reward among them is {best:g}"),
    "failed": ("episode", "did not pass", "`include_failed=True` overrides"),
    EMPTY_PROGRAM: ("episode", "an empty program", "it passes a refusal task, and teaches nothing"),
    MANY_NUMBERS: ("episode", "an answer that lists many numbers or dates", "the grader accepts any of them"),
    NO_TOOL_CALL: ("episode", "a right answer without a tool call", "it is a guess"),
    FAILED_QUERY: ("episode", "credit for a query that failed", "the grader cannot tell"),
    CLAIMED_SUCCESS: ("episode", "a claim of success on a task that should be refused", ""),
    "no_steps": ("episode", "no steps", ""),
    "best_of": ("episode", "not among the task's `best_of=`", ""),
    "not_by_model": ("step", "not written by the model", ""),
    "no_prompt": ("step", "no prompt", ""),
    "unparsable": ("step", "nothing that the stage can parse", ""),
    "other_stage": ("step", "not the `stage=` asked for", ""),
    "error": ("step", "ended in an error", "because of `drop_errors=True`"),
    "no_answer": ("step", "a last reply that is empty, cut off or a tool call as text", ""),
    "invalid_reply": ("step", "a reply that the model was told to write again", ""),
    "invalid_call": ("tool call", "an unknown tool or invalid arguments", ""),
    "failed_call": ("tool call", "ended in an error", "because of `drop_errors=True`"),
    "duplicate": ("step", "exact duplicate", ""),
}
_CHARACTERS_A_TOKEN = 4
_TRL_MAX_LENGTH = 1024


@dataclass
class Summary:
    """`records` were written, from `episodes` of the `episodes_read`. `dropped` counts the rest by reason."""

    records: int = 0
    episodes: int = 0
    episodes_read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    stages: Counter[str] = field(default_factory=Counter)
    tasks: set[str] = field(default_factory=set, repr=False)
    _tasks_read: set[str] = field(default_factory=set, repr=False)
    _prompt_lengths: Counter[int] = field(default_factory=Counter, repr=False)
    _reward_versions: set[str] = field(default_factory=set, repr=False)
    _with_notes: int = field(default=0, repr=False)
    _best_low_reward: float = field(default=float("-inf"), repr=False)
    _first_bad_line: str = field(default="", repr=False)
    _lacks_chats: bool = field(default=False, repr=False)
    _without_side: int = field(default=0, repr=False)
    _unchecked_programs: int = field(default=0, repr=False)
    _turns_with_several_calls: int = field(default=0, repr=False)

    @property
    def warnings(self) -> list[str]:
        """What to check before training on the records."""
        warnings = []
        if self._without_side:
            warnings.append(
                f"held-out tasks may be among the records: for {counted(self._without_side, 'kept episode')} the "
                "server held nothing out, or the file does not name its side; `holdout=` drops a split's eval tasks"
            )
        if self._unchecked_programs:
            warnings.append(
                f"`drop_errors=True` cannot tell whether {counted(self._unchecked_programs, 'kept program')} failed: "
                "no later prompt shows the result in a form that it knows"
            )
        if self._turns_with_several_calls:
            warnings.append(
                f"the records have {counted(self._turns_with_several_calls, 'turn')} with several tool calls: "
                "gpt-oss's template silently keeps only the first call, and Llama 3.1's refuses them; "
                "`split_calls=True` gives each call its own turn"
            )
        if len(self.stages) > 1:
            stages = ", ".join(f"{count} {stage or 'unnamed'}" for stage, count in self.stages.most_common())
            warnings.append(f"the records mix stages ({stages}), which have different jobs; `stage=` picks one")
        if len(self._reward_versions) > 1:
            warnings.append(f"the records mix reward versions: {', '.join(sorted(self._reward_versions))}")
        if self._with_notes:
            warnings.append(f"{self._with_notes} kept episodes have trace_notes: their traces may be incomplete")
        if max(self._prompt_lengths, default=0) > _TRL_MAX_LENGTH * _CHARACTERS_A_TOKEN:
            warnings.append(f"TRL silently cuts or drops rows over max_length ({_TRL_MAX_LENGTH} by default): raise it")
        return warnings

    def __str__(self) -> str:
        lines = [
            f"kept {counted(self.records, 'record')} from {self.episodes} of {self.episodes_read} episodes, "
            f"covering {len(self.tasks)} of {len(self._tasks_read)} tasks"
        ]
        facts = {"best": self._best_low_reward, "no_chat": _NO_CHAT * self._lacks_chats}
        unlisted = {key: ("episode", key.replace("_", " "), "") for key in self.dropped if key not in _REASONS}
        for reason, (unit, words, remedy) in (_REASONS | unlisted).items():
            if count := self.dropped[reason]:
                note = self._first_bad_line if reason == "bad_line" else remedy.format(**facts)
                lines.append(f"dropped {counted(count, unit)}: {words}" + (f" ({note})" if note else ""))
        if self._prompt_lengths:
            median, longest = self._median_prompt(), max(self._prompt_lengths)
            lines.append(
                f"prompts have {median:,} characters at the median and {longest:,} at most, "
                f"or about {median // _CHARACTERS_A_TOKEN:,} and {longest // _CHARACTERS_A_TOKEN:,} tokens"
            )
        if any(_health.is_sandbox({"reward_version": version}) for version in self._reward_versions):
            lines.append(_health.SANDBOX_NOTICE)
        return "\n".join(lines + [f"warning: {warning}" for warning in self.warnings])

    def _median_prompt(self) -> int:
        lengths = sorted(self._prompt_lengths)
        totals = accumulate(self._prompt_lengths[length] for length in lengths)
        return next(length for length, total in zip(lengths, totals, strict=True) if 2 * total >= self.records)


class Ledger:
    """Fills in a summary while a conversion runs."""

    def __init__(self, *, drop_errors: bool, has_holdout: bool) -> None:
        self._drop_errors, self._has_holdout = drop_errors, has_holdout
        self.summary = Summary()
        self.dropped = self.summary.dropped

    def skip(self, bad: BadRecord) -> None:
        self.summary._first_bad_line = self.summary._first_bad_line or f"the first is {bad}"
        self.dropped["bad_line"] += 1

    def read(self, source: Source, refusal: str) -> None:
        """Count an episode, which is dropped if there is a `refusal`."""
        summary = self.summary
        summary.episodes_read += 1
        summary._tasks_read.add(source.task_id)
        if refusal:
            self.dropped[refusal] += 1
        if refusal == "no_prompts" and source.is_external:
            summary._lacks_chats = True
        if refusal == "low_reward":
            summary._best_low_reward = max(summary._best_low_reward, source.reward)

    def keep(self, source: Source) -> None:
        summary = self.summary
        summary.episodes += 1
        summary.records += len(source.steps)
        summary.tasks.add(source.task_id)
        summary._with_notes += source.has_notes
        summary._without_side += not (source.side or self._has_holdout)
        if self._drop_errors:
            summary._unchecked_programs += sum(step.is_error is None for step in source.steps)
        if source.is_external:
            last = source.steps[-1]  # its prompt is the rest of the chat
            chat = [*last.prompt, last.answer()]
            summary._turns_with_several_calls += sum(len(message.get("tool_calls", ())) > 1 for message in chat)
        if source.reward_version:
            summary._reward_versions.add(source.reward_version)
        for step in source.steps:
            summary.stages[step.stage] += 1
            if step.tools:  # a template renders the tools and the calls too
                length = len(json.dumps([step.tools, step.prompt], ensure_ascii=False))
            else:
                length = sum(len(message["content"]) for message in step.prompt)
            summary._prompt_lengths[length] += 1
