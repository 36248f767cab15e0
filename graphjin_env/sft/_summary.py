"""What a conversion kept and dropped."""

from __future__ import annotations

import json
import statistics
from collections import Counter
from dataclasses import dataclass, field

from .._core.storage.jsonl import BadRecord
from .._core.types import server_info
from .._core.types.gaming import CLAIMED_SUCCESS, EMPTY_PROGRAM, FAILED_QUERY, MANY_NUMBERS, NO_TOOL_CALL
from .._core.types.values import counted
from ._sources import Source

_AUTHORSHIP = (
    "the exporter reads it from a completion's text, and the providers openai-compatible, vllm and ollama force a "
    "tool call, which leaves none; collect in step mode, or set GJ_AGENT_PROVIDER=openai with the same base URL"
)
_NO_CHAT = "a hosted episode needs its trajectory, and an external one has a chat only if `chat_agent` played it"

# Each reason: what is counted, how it reads, and what would keep it.
_REASONS = {
    "bad_line": ("line", "unreadable", ""),
    "abandoned": ("episode", "from a training step that was abandoned", ""),
    "ungraded": ("episode", "not graded", ""),
    "status_error": ("episode", "ended in the status error", "an export cannot show that this was a grade"),
    "no_prompts": ("episode", "no recorded prompt", _NO_CHAT),
    "unresolved_authorship": ("episode", "unresolved authorship", _AUTHORSHIP),
    "eval_side": ("episode", "from the held-out side", "`allow_eval_side=True` overrides"),
    "holdout": ("episode", "named by `holdout=`", ""),
    "held_out_prompt": ("episode", "the very prompt of a held-out task", ""),
    "not_in_split": ("episode", "on neither side of `holdout=`", "it is the split of another suite, or it lacks them"),
    "earlier_chat": ("episode", "earlier turns that the model did not write", "`format=` prompt-completion masks them"),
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
    "cut_off": ("step", "cut off at the token limit", "a chat ends before such a call"),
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
                "file names no side, as when the server held nothing out, or nothing shows that the split is of their "
                "suite; give `holdout=` their split"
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
        unlisted = {key: ("episode", key.replace("_", " "), "") for key in self.dropped if key not in _REASONS}
        for reason, (unit, words, remedy) in (_REASONS | unlisted).items():
            if count := self.dropped[reason]:
                note = self._first_bad_line if reason == "bad_line" else remedy.format(best=self._best_low_reward)
                lines.append(f"dropped {counted(count, unit)}: {words}" + (f" ({note})" if note else ""))
        if self._prompt_lengths:
            median, longest = statistics.median_low(self._prompt_lengths.elements()), max(self._prompt_lengths)
            lines.append(
                f"prompts have {median:,} characters at the median and {longest:,} at most, "
                f"or about {median // _CHARACTERS_A_TOKEN:,} and {longest // _CHARACTERS_A_TOKEN:,} tokens"
            )
        if any(server_info.is_sandbox({"reward_version": version}) for version in self._reward_versions):
            lines.append(server_info.SANDBOX_NOTICE)
        return "\n".join(lines + [f"warning: {warning}" for warning in self.warnings])


def count_read(summary: Summary, source: Source | BadRecord) -> None:
    if isinstance(source, BadRecord):
        summary._first_bad_line = summary._first_bad_line or f"the first is {source}"
        summary.dropped["bad_line"] += 1
        return
    summary.episodes_read += 1
    summary._tasks_read.add(source.task.task_id)
    summary.dropped.update([source.refusal] if source.refusal else source.left_out)
    if source.refusal == "low_reward":
        summary._best_low_reward = max(summary._best_low_reward, source.reward)


def count_kept(summary: Summary, source: Source, *, is_side_known: bool) -> None:
    summary.episodes += 1
    summary.records += len(source.steps)
    summary.tasks.add(source.task.task_id)
    summary._with_notes += source.has_notes
    summary._without_side += not is_side_known
    chat = [*source.steps[-1].prompt, source.steps[-1].answer]
    summary._turns_with_several_calls += sum(len(message.get("tool_calls", ())) > 1 for message in chat)
    if source.reward_version:
        summary._reward_versions.add(source.reward_version)
    for step in source.steps:
        summary.stages[step.stage] += 1
        summary._unchecked_programs += step.is_error is None
        if step.tools:  # a template renders the tools and the calls too
            length = len(json.dumps([step.tools, step.prompt], ensure_ascii=False))
        else:
            length = sum(len(message["content"]) for message in step.prompt)
        summary._prompt_lengths[length] += 1
