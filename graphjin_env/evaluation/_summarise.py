"""Working out a run's figures from its outcomes."""

from __future__ import annotations

import dataclasses
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from .. import stats
from .._model._values import Task
from ._findings import diagnosis, warnings_about
from ._outcome import SCORE_PARTS, Outcome
from ._record import Results
from ._summary import Summary


def summarise(results: Results) -> Summary:
    plan = results.plan
    final = [outcome for attempts in results.outcomes.values() for outcome in attempts.values()]
    graded = [outcome for outcome in final if outcome.error is None]
    by_task = {task: _count(results.graded(task.task_id).values()) for task in plan.tasks}
    expected = len(plan.tasks) * plan.repeats
    ungraded = Counter(str(o.error.kind) for o in final if o.error) + Counter(not_run=expected - len(final))
    settled = [_count(o for o in attempts.values() if o.is_settled) for attempts in results.outcomes.values()]
    seconds = [outcome.seconds for outcome in final if outcome.is_settled and outcome.seconds]
    summary = Summary(
        label=plan.label,
        repeats=plan.repeats,
        expected=expected,
        graded=len(graded),
        tasks=len(plan.tasks),
        graded_tasks=sum(attempts > 0 for _, attempts in by_task.values()),
        ungraded=dict(ungraded.most_common()),
        retried=dict(results.retried.most_common()),
        warnings=[],
        provenance={**plan.provenance, "created_at": plan.created_at},
        suspects=sum(attempts for _, attempts in settled) - len(graded),
        pass_rate_suspects_as_failures=stats.pass_rate(settled) if graded else None,
        by_task={task.task_id: count for task, count in by_task.items()},
        prompt_tokens=sum(outcome.usage[1] for outcome in final) or None,
        completion_tokens=sum(outcome.usage[2] for outcome in final) or None,
        episodes_without_tokens=sum(outcome.tokens is None for outcome in final),
        median_seconds=statistics.median(seconds) if seconds else None,
        p95_seconds=statistics.quantiles(seconds, n=20, method="inclusive")[-1]
        if seconds[1:]
        else sum(seconds) or None,
        gamed=dict(Counter(outcome.gamed for outcome in graded if outcome.gamed).most_common()),
        diagnosis=diagnosis(final),
        **_completions(final),
    )
    if graded:
        with_grades = {task: count for task, count in by_task.items() if count[1]}
        figures = _rates(with_grades, plan.repeats, expected) | _of_episodes(graded)
        summary = dataclasses.replace(summary, solved=_solved(settled), **figures)
    return dataclasses.replace(summary, warnings=list(warnings_about(summary, results)))


def mean_usage(outcomes: Sequence[Outcome]) -> dict[str, float | None]:
    """Each mean is over the episodes for which the figure is known."""
    counted = [outcome.usage for outcome in outcomes if outcome.tokens is not None]
    return {
        "mean_turns": _mean(outcome.turns for outcome in outcomes),
        "mean_prompt_tokens": _mean(usage[1] for usage in counted) or None,
        "mean_completion_tokens": _mean(usage[2] for usage in counted) or None,
    }


def failure_categories(graded: Iterable[Outcome]) -> dict[str, int]:
    return dict(Counter(outcome.failure_category for outcome in graded if not outcome.passed).most_common())


def _count(outcomes: Iterable[Outcome]) -> tuple[int, int]:
    passed = [outcome.passed for outcome in outcomes]
    return sum(passed), len(passed)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _rates(by_task: dict[Task, tuple[int, int]], repeats: int, expected: int) -> dict[str, Any]:
    def table(attribute: str) -> dict[str, dict[str, Any]]:
        parts: dict[str, list[tuple[int, int]]] = {}
        for task, count in by_task.items():
            parts.setdefault(getattr(task, attribute) or "unnamed", []).append(count)
        return {
            name: {"tasks": len(part), "pass_rate": stats.pass_rate(part), "interval": stats.pass_rate_interval(part)}
            for name, part in sorted(parts.items())
        }

    counts = list(by_task.values())
    return {
        "pass_rate": stats.pass_rate(counts),
        "interval": stats.pass_rate_interval(counts),
        "resolution_floor": stats.resolution_floor(counts),
        "floor_is_upper_bound": all(attempts == 1 for _, attempts in counts),
        "pass_rate_ungraded_as_failures": sum(passes for passes, _ in counts) / expected,
        "pass_at_k": stats.pass_at_k(counts, repeats),
        "pass_power_k": stats.pass_power_k(counts, repeats),
        "tasks_with_k": sum(attempts == repeats for _, attempts in counts),
        "majority_pass_rate": stats.majority_pass_rate(counts),
        "by_category": table("category"),
        "by_difficulty": table("difficulty"),
        "by_family": table("family"),
    }


def _solved(counts: Iterable[tuple[int, int]]) -> dict[str, int]:
    rates = [passes / attempts for passes, attempts in counts if attempts]
    return {"never": rates.count(0), "sometimes": sum(0 < rate < 1 for rate in rates), "always": rates.count(1)}


def _of_episodes(graded: Sequence[Outcome]) -> dict[str, Any]:
    return {
        "mean_reward": statistics.fmean(outcome.reward for outcome in graded),
        "score_parts": {name: _mean(o.score_parts[n] for o in graded) for n, name in enumerate(SCORE_PARTS)},
        "failure_categories": failure_categories(graded),
        "passes_without_model_call": sum(outcome.passed and outcome.turns == 0 for outcome in graded),
        **mean_usage(graded),
    }


def _completions(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    stages: dict[str, dict[str, Any]] = {}
    reasons: dict[str, Counter[str]] = {}
    written = Counter(one for outcome in outcomes for one in outcome.completions or ())
    for one, count in sorted(written.items(), key=lambda item: item[0].stage):
        counts = stages.setdefault(one.stage, {"total": 0, "cut_off": None, "unparsable": 0})
        counts["total"] += count
        if one.cut_off is not None:
            counts["cut_off"] = (counts["cut_off"] or 0) + count * one.cut_off
        if one.parse_problem:
            counts["unparsable"] += count
            reasons.setdefault(one.stage, Counter())[one.parse_problem] += count
    return {"completions": stages, "parse_problems": {stage: dict(why.most_common()) for stage, why in reasons.items()}}
