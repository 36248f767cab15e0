"""A measurement's figures, and their plain-text form."""

from __future__ import annotations

import dataclasses
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import stats
from .._model import _health
from .._model._words import tally
from ._record import Outcome, Results


@dataclass(frozen=True)
class Summary:
    """Rates are fractions. Ungraded episodes enter no figure, and each figure is None if nothing was graded."""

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

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return "\n".join([figures(self), *(f"warning: {warning}" for warning in self.warnings)])


def figures(summary: Summary) -> str:
    """A summary as text, without its warnings."""
    tasks = f"{summary.graded_tasks} of {summary.tasks} tasks"
    rows = [
        ("graded", f"{summary.graded} of {summary.expected} episodes, on {tasks}"),
        ("ungraded", tally(summary.ungraded) or "none"),
        ("retried", tally(summary.retried) or "none"),
    ]
    if summary.interval and summary.resolution_floor:
        rows += [("", ""), ("pass rate", f"{percent(summary.pass_rate)}  (95% interval {span(summary.interval)})")]
        if summary.ungraded:
            rows += [("", f"{percent(summary.pass_rate_ungraded_as_failures)} with ungraded episodes as failures")]
        partly = f"  (on the {summary.tasks_with_k} of {summary.tasks} tasks that are fully graded)"
        partly = partly if summary.ungraded else ""
        rows += [
            ("resolution floor", floor_sentence(summary.resolution_floor, summary.floor_is_upper_bound)),
            (f"pass@{summary.repeats}", percent(summary.pass_at_k) + partly),
            (f"pass^{summary.repeats}", percent(summary.pass_power_k) + partly),
            ("majority pass rate", percent(summary.majority_pass_rate)),
            ("mean reward", f"{summary.mean_reward:.3f}"),
            ("mean turns", f"{summary.mean_turns:.1f}"),
            (
                "mean tokens",
                f"{summary.mean_prompt_tokens:,.0f} prompt, {summary.mean_completion_tokens:,.0f} completion",
            ),
        ]
        for title, table in ("category", summary.by_category), ("difficulty", summary.by_difficulty):
            rows += [("", ""), (title, "tasks  pass rate  95% interval")]
            rows += [
                (f"  {name}", f"{row['tasks']:5}  {percent(row['pass_rate']):>9}  {span(row['interval'])}")
                for name, row in table.items()
            ]
    if summary.failure_categories:
        rows += [("", ""), ("failure category", "episodes")]
        rows += [(f"  {name}", f"{count:8}") for name, count in summary.failure_categories.items()]
    notice = [_health.SANDBOX_NOTICE] if _health.is_sandbox(summary.provenance) else []
    return "\n".join([columns(rows), *notice])


def summarise(results: Results) -> Summary:
    plan = results.plan
    graded = {task: outcomes for task in plan.tasks if (outcomes := list(results.graded(task.task_id).values()))}
    episodes = [outcome for outcomes in graded.values() for outcome in outcomes]
    errors = [outcome.error for attempts in results.outcomes.values() for outcome in attempts.values() if outcome.error]
    expected = len(plan.tasks) * plan.repeats
    ungraded = Counter(str(error.kind) for error in errors) + Counter(not_run=expected - len(episodes) - len(errors))
    warnings = [f"it stopped early: {results.stopped}"] if results.stopped else []
    warnings += [f"ungraded, for example: {error}" for error in {error.kind: error for error in errors}.values()]
    coverage = Summary(
        label=plan.label,
        repeats=plan.repeats,
        expected=expected,
        graded=len(episodes),
        tasks=len(plan.tasks),
        graded_tasks=len(graded),
        ungraded=dict(ungraded.most_common()),
        retried=dict(results.retried.most_common()),
        warnings=[
            *warnings,
            *server_warnings(plan.health),
            *_policy_warnings(list(graded.values()), plan.provenance.get("mode")),
        ],
        provenance={**plan.provenance, "created_at": plan.created_at},
    )
    if not episodes:
        return coverage

    by_task = {task: (sum(outcome.passed for outcome in outcomes), len(outcomes)) for task, outcomes in graded.items()}
    counts = list(by_task.values())

    def table(attribute: str) -> dict[str, dict[str, Any]]:
        parts: dict[str, list[tuple[int, int]]] = {}
        for task, count in by_task.items():
            parts.setdefault(getattr(task, attribute) or "unnamed", []).append(count)
        return {
            name: {"tasks": len(part), "pass_rate": stats.pass_rate(part), "interval": stats.pass_rate_interval(part)}
            for name, part in sorted(parts.items())
        }

    turns, prompt_tokens, completion_tokens = map(statistics.fmean, zip(*(e.usage for e in episodes), strict=True))
    return dataclasses.replace(
        coverage,
        pass_rate=stats.pass_rate(counts),
        interval=stats.pass_rate_interval(counts),
        resolution_floor=stats.resolution_floor(counts),
        floor_is_upper_bound=len(episodes) == len(counts),
        pass_rate_ungraded_as_failures=sum(passes for passes, _ in counts) / expected,
        pass_at_k=stats.pass_at_k(counts, plan.repeats),
        pass_power_k=stats.pass_power_k(counts, plan.repeats),
        tasks_with_k=sum(attempts == plan.repeats for _, attempts in counts),
        majority_pass_rate=stats.majority_pass_rate(counts),
        mean_reward=statistics.fmean(outcome.reward for outcome in episodes),
        mean_turns=turns,
        mean_prompt_tokens=prompt_tokens,
        mean_completion_tokens=completion_tokens,
        by_category=table("category"),
        by_difficulty=table("difficulty"),
        failure_categories=dict(Counter(e.failure_category for e in episodes if not e.passed).most_common()),
    )


def server_warnings(health: _health.Health) -> Iterator[str]:
    if _health.side(health) is None:
        yield "the server holds nothing out, so these tasks may have been trained on"
    elif _health.side(health) == "train":
        yield "the server serves the train side, so this is not a held-out score"
    if _health.lookup(health, "capabilities.catalog_match") is False:
        yield "catalog_match is false: the answers were computed for another schema, so right answers can fail"


def _policy_warnings(tasks: list[list[Outcome]], mode: object) -> Iterator[str]:
    same = [len({outcome.fingerprint for outcome in outcomes}) == 1 for outcomes in tasks if len(outcomes) > 1]
    # Not all of them: greedy decoding on a GPU is not quite deterministic. An agent's words are not seen.
    if same and sum(same) >= 0.9 * len(same) and mode != "external":
        yield (
            f"the repeats were identical on {sum(same)} of {len(same)} tasks, as with greedy sampling: they add "
            "nothing, and the floor is too low. Raise the temperature (hosted: GJ_AGENT_TEMPERATURE), or use 1 repeat"
        )
    if tasks and all(outcome.gave_error for outcomes in tasks for outcome in outcomes):
        yield "every episode ended in status error: `graphjin-env debug` shows one, and `doctor` checks the server"


def floor_sentence(floor: float, is_upper_bound: bool = False) -> str:
    bound = " (an upper bound: one attempt cannot tell noise from difficulty)" if is_upper_bound else ""
    meaning = "Two runs of one checkpoint differ by more than this about one time in twenty."
    return f"{100 * floor:.1f} points{bound}. {meaning}"


def percent(rate: float | None) -> str:
    return "n/a" if rate is None else f"{rate:.1%}"


def span(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}"


def columns(rows: list[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:{width}}  {value}".rstrip() for name, value in rows)
