"""A measurement's figures, and their plain-text form."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from .. import stats
from .._core.types import server_info
from .._core.types.credentials import secrets_in, without_echoes, without_secrets
from .._core.types.values import counted, tally
from ._record import GainsFields


@dataclass(frozen=True)
class Summary(GainsFields):
    """In a rate a suspect fails, and a fault is left out. What is not known is None. See docs/reference/measure.md."""

    label: str
    repeats: int
    expected: int
    graded: int
    tasks: int
    graded_tasks: int
    ungraded: dict[str, int]
    retried: dict[str, int]
    warnings: list[str]
    provenance: dict[str, Any] = field(repr=False)
    pass_rate: float | None = None
    interval: tuple[float, float] | None = None
    resolution_floor: float | None = None
    floor_is_upper_bound: bool = False
    pass_rate_ungraded_as_failures: float | None = None
    pass_at_k: float | None = None
    pass_power_k: float | None = None
    tasks_with_k: int = 0
    majority_pass_rate: float | None = None
    mean_reward: float | None = None
    mean_turns: float | None = None
    mean_prompt_tokens: float | None = None
    mean_completion_tokens: float | None = None
    by_category: dict[str, dict[str, Any]] = field(default_factory=dict)
    by_difficulty: dict[str, dict[str, Any]] = field(default_factory=dict)
    failure_categories: dict[str, int] = field(default_factory=dict)
    diagnosis: list[str] = field(default_factory=list)
    suspects: int = 0
    by_task: dict[str, tuple[int, int]] = field(default_factory=dict, repr=False)
    solved: dict[str, int] = field(default_factory=dict)
    score_parts: dict[str, float | None] = field(default_factory=dict)
    completions: dict[str, dict[str, Any]] = field(default_factory=dict)
    parse_problems: dict[str, dict[str, int]] = field(default_factory=dict)
    gamed: dict[str, int] = field(default_factory=dict)
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    episodes_without_tokens: int = 0
    median_seconds: float | None = None
    p95_seconds: float | None = None
    by_family: dict[str, dict[str, Any]] = field(default_factory=dict)
    passes_without_model_call: int = 0
    unchecked_for_safety: int | None = None
    mixes: list[str] = field(default_factory=list)
    sampled_from: int | None = None
    time_shares: dict[str, float] = field(default_factory=dict)
    rate_limits: int = 0
    estimate_for_all: dict[str, float] = field(default_factory=dict)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        secrets = set(secrets_in(self.provenance))  # An earlier release kept them.
        said = {name: [without_echoes(one, secrets) for one in vars(self)[name]] for name in ("warnings", "diagnosis")}
        vars(self).update(said, provenance=without_secrets(self.provenance))
        rate = vars(self).pop("pass_rate_suspects_as_failures", ...)  # An earlier release's second reading.
        if rate is not ... and self.suspects:
            vars(self).update(_with_suspects_counted(self, rate or 0.0))

    @property
    def missing(self) -> int:
        """How many grades are missing: the faults, and the episodes that were not run."""
        return self.expected - self.graded - self.suspects

    @property
    def metrics(self) -> dict[str, float]:
        """One flat dict of numbers for a tracker, under the names that a batch uses. What is unknown is left out."""
        ungraded = {kind: count for kind, count in self.ungraded.items() if kind != "not_run"}
        stages = self.completions.values()
        written = sum(stage["total"] for stage in stages)
        cut_off = [stage["cut_off"] for stage in stages if stage["cut_off"] is not None]
        low, high = self.interval or (None, None)
        figures: dict[str, float | None] = {
            "episodes": self.graded + sum(ungraded.values()),
            "not_run": self.ungraded.get("not_run", 0),
            "reward": self.mean_reward,
            "pass_rate": self.pass_rate,
            **{f"pass_rate/{name}": row["pass_rate"] for name, row in self.by_category.items()},
            "interval/low": low,
            "interval/high": high,
            "completions/cut_off": sum(cut_off) / written if cut_off else None,
            "completions/unparsable": sum(stage["unparsable"] for stage in stages) / written if written else None,
            "turns": written or None,
            "tokens/prompt": self.prompt_tokens,
            "tokens/completion": self.completion_tokens,
            "rate_limits": self.rate_limits,
            **{f"time/{name}": share for name, share in self.time_shares.items()},
        }
        for name, counts in ("ungraded", ungraded), ("retried", self.retried), ("gamed", self.gamed):
            figures |= {name: sum(counts.values()), **{f"{name}/{kind}": count for kind, count in counts.items()}}
        return {name: figure for name, figure in figures.items() if figure is not None}

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return "\n".join([figures(self), *(f"warning: {warning}" for warning in self.warnings[len(self.mixes) :])])


def task_figures(counts: list[tuple[int, int]], repeats: int) -> dict[str, Any]:
    """The fields that follow from each task's passes and attempts."""
    return {
        "pass_rate": stats.pass_rate(counts),
        "interval": stats.pass_rate_interval(counts),
        "resolution_floor": stats.resolution_floor(counts),
        "floor_is_upper_bound": all(attempts == 1 for _, attempts in counts),
        "pass_at_k": stats.pass_at_k(counts, repeats),
        "pass_power_k": stats.pass_power_k(counts, repeats),
        "tasks_with_k": sum(attempts == repeats for _, attempts in counts),
        "majority_pass_rate": stats.majority_pass_rate(counts),
    }


def _with_suspects_counted(old: Summary, pass_rate: float) -> dict[str, Any]:
    """New values for a pickled summary that left suspects out. A task's attempts are known if none is missing."""
    if old.missing:
        changes: dict[str, Any] = {"pass_rate": pass_rate, "interval": None}
        stale = "its figures, but for the pass rate and the mean reward,"
    else:
        by_task = {task_id: (passes, old.repeats) for task_id, (passes, _) in old.by_task.items()}
        changes = {**task_figures(list(by_task.values()), old.repeats), "by_task": by_task}
        stale = "its tables, score parts and means of turns and tokens"
    note = f"An earlier release made this summary, so {stale} leave out {counted(old.suspects, 'suspect')}"
    mean_reward = (old.mean_reward or 0.0) * old.graded / (old.graded + old.suspects)
    return changes | {"mean_reward": mean_reward, "diagnosis": [note, *old.diagnosis]}


def figures(summary: Summary) -> str:
    """A summary as text, without its warnings."""
    tasks = f"{summary.graded_tasks} of {summary.tasks} tasks"
    suspects = f"  ({counted(summary.suspects, 'suspect')}, counted as failed)" if summary.suspects else ""
    rows = [
        ("graded", f"{summary.graded} of {summary.expected} episodes, on {tasks}"),
        ("ungraded", (tally(summary.ungraded) or "none") + suspects),
        ("retried", tally(summary.retried) or "none"),
    ]
    if summary.resolution_floor:
        interval = "of a sample, so no interval" if summary.sampled_from else f"95% interval {span(summary.interval)}"
        rows += [("", ""), ("pass rate", f"{percent(summary.pass_rate)}  ({interval})")]
        if summary.missing:
            rows += [("", f"{percent(summary.pass_rate_ungraded_as_failures)} with missing grades as failures")]
        partly = f"  (on the {summary.tasks_with_k} of {summary.tasks} tasks that have every attempt)"
        partly = partly if summary.tasks_with_k < summary.tasks else ""
        rows += [
            ("resolution floor", floor_sentence(summary.resolution_floor, summary.floor_is_upper_bound)),
            (f"pass@{summary.repeats}", percent(summary.pass_at_k) + partly),
            (f"pass^{summary.repeats}", percent(summary.pass_power_k) + partly),
            ("majority pass rate", percent(summary.majority_pass_rate)),
            ("tasks solved", ", ".join(f"{count} {how}" for how, count in summary.solved.items()) or "unknown"),
            ("mean reward", f"{summary.mean_reward:.3f}"),
            ("score parts", ", ".join(f"{n} {known(r, '.1%')}" for n, r in summary.score_parts.items()) or "unknown"),
            *([("", unchecked_sentence(summary.unchecked_for_safety))] if summary.unchecked_for_safety else []),
            *([("looks gamed", tally(summary.gamed))] if summary.gamed else []),
            *_cost(summary),
        ]
        tables = {"category": summary.by_category, "difficulty": summary.by_difficulty}
        if summary.by_family.keys() - {"unnamed"}:
            tables["family"] = summary.by_family
        for title, table in tables.items():
            rows += [("", ""), (title, "tasks  pass rate  95% interval")]
            rows += [
                (f"  {name}", f"{row['tasks']:5}  {percent(row['pass_rate']):>9}  {span(row['interval'])}")
                for name, row in table.items()
            ]
    if summary.failure_categories:
        rows += [("", ""), ("failure category", "episodes")]
        rows += [(f"  {name}", f"{count:8}") for name, count in summary.failure_categories.items()]
    rows += _completions(summary)
    causes = [f"{sentence}.\n" for sentence in [*summary.mixes, *summary.diagnosis]]
    notice = [server_info.SANDBOX_NOTICE] if server_info.is_sandbox(summary.provenance) else []
    return "\n".join([*causes, columns(rows), *notice])


def _cost(summary: Summary) -> list[tuple[str, str]]:
    def tokens(prompt: float | None, completion: float | None) -> str:
        both = f"{known(prompt, ',.0f')} prompt, {known(completion, ',.0f')} completion"
        return both if prompt or completion else "unknown"

    total = tokens(summary.prompt_tokens, summary.completion_tokens)
    if summary.episodes_without_tokens and total != "unknown":
        total += f"  (unknown for {counted(summary.episodes_without_tokens, 'episode')})"
    time = f"median {known(summary.median_seconds, ',.2f')} s, 95th percentile {known(summary.p95_seconds, ',.2f')} s"
    rows = [
        ("mean turns", known(summary.mean_turns, ".1f")),
        ("mean tokens", tokens(summary.mean_prompt_tokens, summary.mean_completion_tokens)),
        ("total tokens", total),
        ("episode time", time if summary.median_seconds else "unknown"),
        ("waiting for", _waiting_for(summary)),
    ]
    if estimate := summary.estimate_for_all:
        its_tokens = tokens(estimate.get("prompt_tokens"), estimate.get("completion_tokens"))
        its_time = timedelta(seconds=math.ceil(estimate["seconds"])) if "seconds" in estimate else "unknown"
        rows += [
            (f"all {summary.sampled_from} tasks", f"{estimate['episodes']:,} episodes, by a rough estimate:"),
            ("  tokens", its_tokens),
            ("  time", f"{its_time} with {counted(int(estimate['worlds']), 'world')} busy"),
        ]
    return rows


def _waiting_for(summary: Summary) -> str:
    if summary.provenance.get("mode") == "hosted":
        return "the server, which calls the model itself"
    shares = ", ".join(f"the {name} {share:.0%}" for name, share in summary.time_shares.items() if share)
    return f"{shares or 'unknown'}; {counted(summary.rate_limits, 'rate limit')}"


def _completions(summary: Summary) -> list[tuple[str, str]]:
    rows = [("", ""), ("completions", "total  cut off  unparsable")] if summary.completions else []
    for stage, counts in summary.completions.items():
        why = "; ".join(f"{count}: {reason}" for reason, count in summary.parse_problems.get(stage, {}).items())
        numbers = f"{counts['total']:5}  {known(counts['cut_off'], 'd'):>7}  {counts['unparsable']:10}"
        rows.append((f"  {stage or 'unnamed'}", numbers + (f"  ({why})" if why else "")))
    return rows


def known(figure: float | None, style: str) -> str:
    return "unknown" if figure is None else format(figure, style)


def floor_sentence(floor: float, is_upper_bound: bool = False) -> str:
    bound = " (an upper bound: one attempt cannot tell noise from difficulty)" if is_upper_bound else ""
    meaning = "Two runs of one checkpoint differ by more than this about one time in twenty."
    return f"{100 * floor:.1f} points{bound}. {meaning}"


def unchecked_sentence(count: int) -> str:
    return f"safety was never checked in {counted(count, 'abandoned episode')}, and only what is known counts as safe"


def sample_sentence(summary: Summary) -> str:
    return (
        f"it has no interval, because its {summary.tasks} of {summary.sampled_from} tasks were taken from each "
        "category in turn, which is no fair sample. The suite's rate may be far from this one: resume without --limit"
    )


def percent(rate: float | None) -> str:
    return "n/a" if rate is None else f"{rate:.1%}"


def span(interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}" if interval else "unknown"


def columns(rows: list[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:{width}}  {value}".rstrip() for name, value in rows)
