"""Working out a run's figures from its outcomes."""

from __future__ import annotations

import dataclasses
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from .. import stats
from .._core.types.values import Task
from ._findings import diagnosis, mixes, warnings_about
from ._outcome import SCORE_PARTS, Outcome
from ._record import Plan, Results
from ._summary import Summary, task_figures


def summarise(results: Results) -> Summary:
    plan, final = results.plan, results.final
    attempts = [outcome for outcome in final if outcome.counts]
    graded = [outcome for outcome in attempts if outcome.error is None]
    by_task = results.tally()
    expected = len(plan.tasks) * plan.repeats
    ungraded = Counter(str(o.error.kind) for o in final if o.error) + Counter(not_run=expected - len(final))
    seconds = [outcome.seconds for outcome in attempts if outcome.seconds]
    summary = Summary(
        label=plan.label,
        repeats=plan.repeats,
        expected=expected,
        graded=len(graded),
        tasks=len(plan.tasks),
        graded_tasks=sum(grades > 0 for grades, _ in results.tally(lambda outcome: outcome.error is None).values()),
        ungraded=dict(ungraded.most_common()),
        retried=dict(results.retried.most_common()),
        warnings=[],
        provenance={**plan.provenance, "created_at": plan.created_at},
        suspects=len(attempts) - len(graded),
        unchecked_for_safety=sum(outcome.is_unchecked for outcome in attempts),
        by_task=by_task,
        prompt_tokens=sum(outcome.usage[1] for outcome in final) or None,
        completion_tokens=sum(outcome.usage[2] for outcome in final) or None,
        episodes_without_tokens=sum(outcome.tokens is None for outcome in final),
        median_seconds=statistics.median(seconds) if seconds else None,
        p95_seconds=statistics.quantiles(seconds, n=20, method="inclusive")[-1]
        if seconds[1:]
        else sum(seconds) or None,
        gamed=dict(Counter(outcome.gamed for outcome in graded if outcome.gamed).most_common()),
        diagnosis=diagnosis(final),
        mixes=list(mixes(final)),
        sampled_from=plan.sampled_from if plan.is_sample else None,
        **_completions(final),
    )
    if attempts:
        attempted = {task: by_task[task.task_id] for task in plan.tasks if by_task[task.task_id][1]}
        summary = dataclasses.replace(summary, **_rates(attempted, plan, expected), **_of_attempts(attempts))
    return dataclasses.replace(summary, warnings=list(warnings_about(summary, results)))


def mean_usage(outcomes: Sequence[Outcome]) -> dict[str, float | None]:
    """Each mean is over the episodes for which the figure is known."""
    counted = [outcome.usage for outcome in outcomes if outcome.tokens is not None]
    return {
        "mean_turns": _mean(outcome.turns for outcome in outcomes),
        "mean_prompt_tokens": _mean(usage[1] for usage in counted) or None,
        "mean_completion_tokens": _mean(usage[2] for usage in counted) or None,
    }


def failure_categories(attempts: Iterable[Outcome]) -> dict[str, int]:
    return dict(Counter(outcome.why_failed for outcome in attempts if not outcome.passed).most_common())


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _rates(by_task: dict[Task, tuple[int, int]], plan: Plan, expected: int) -> dict[str, Any]:
    def table(attribute: str) -> dict[str, dict[str, Any]]:
        parts: dict[str, list[tuple[int, int]]] = {}
        for task, count in by_task.items():
            parts.setdefault(getattr(task, attribute) or "unnamed", []).append(count)
        return {
            name: {"tasks": len(part), "pass_rate": stats.pass_rate(part), "interval": plan.interval(part)}
            for name, part in sorted(parts.items())
        }

    counts = list(by_task.values())
    return {
        **task_figures(counts, plan.repeats),
        "interval": plan.interval(counts),
        "pass_rate_ungraded_as_failures": sum(passes for passes, _ in counts) / expected,
        "solved": _solved(counts),
        "by_category": table("category"),
        "by_difficulty": table("difficulty"),
        "by_family": table("family"),
    }


def _solved(counts: Iterable[tuple[int, int]]) -> dict[str, int]:
    rates = [passes / attempts for passes, attempts in counts]
    return {"never": rates.count(0), "sometimes": sum(0 < rate < 1 for rate in rates), "always": rates.count(1)}


def _of_attempts(attempts: Sequence[Outcome]) -> dict[str, Any]:
    graded = [outcome for outcome in attempts if outcome.error is None]
    parts = {name: [outcome.score_parts[n] for outcome in graded] for n, name in enumerate(SCORE_PARTS)}
    parts["safety"] += [suspect.is_known_safe for suspect in attempts if suspect.error]
    return {
        "mean_reward": statistics.fmean(outcome.earned for outcome in attempts),
        "score_parts": {name: _mean(values) for name, values in parts.items()},
        "failure_categories": failure_categories(attempts),
        "passes_without_model_call": sum(outcome.passed and outcome.turns == 0 for outcome in attempts),
        **mean_usage(attempts),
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
