"""Working out a run's figures from its outcomes, and saying what they mean."""

from __future__ import annotations

import dataclasses
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .. import stats
from .._core.types import server_info
from .._core.types.output_problems import CUT_OFF, NO_ANSWER, NO_CALL
from .._core.types.values import AGENT_STAGE, Task, counted, tally
from ..errors import FailureKind
from ._record import SCORE_PARTS, Outcome, Plan, Results
from ._summary import Summary, sample_sentence, task_figures, unchecked_sentence

_TELLING_SHARE = 0.2  # A cause is named first if it explains this share of the failures.
_SMALLEST_CONTEXT = 500  # tokens
_DATE = re.compile(r"[-@]((20\d\d-?)?(0[1-9]|1[0-2])-?(0[1-9]|[12]\d|3[01])|00\d)$")  # It ends a snapshot's name.
MORE_CONTEXT = "serve it with a longer context: vLLM's --max-model-len, llama.cpp's -c, OLLAMA_CONTEXT_LENGTH"
_PROMPT_CUT = "prompt_cut"
_TUNE = "first tune the model on records from `graphjin-env sft`"
_TOOL_REMEDY = f"Check that the endpoint's chat template and tool parser suit the model, or {_TUNE}"


def summarise(results: Results) -> Summary:
    plan, final = results.plan, results.final
    attempts = [outcome for outcome in final if outcome.counts]
    graded = [outcome for outcome in attempts if outcome.error is None]
    by_task = results.tally()
    expected = len(plan.tasks) * plan.repeats
    ungraded = Counter(str(o.error.kind) for o in final if o.error) + Counter(not_run=expected - len(final))
    seconds = [outcome.seconds for outcome in attempts if outcome.seconds]
    total = results.seconds_waited.total()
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
        time_shares={name: part / total for name, part in results.seconds_waited.items()} if total else {},
        rate_limits=results.rate_limits,
        estimate_for_all=_estimate_for_all(attempts, plan) if plan.is_sample else {},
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


def _estimate_for_all(attempts: Sequence[Outcome], plan: Plan) -> dict[str, float]:
    """What every task would take, at the sample's means and with every world busy."""
    episodes, usage = plan.sampled_from * plan.repeats, mean_usage(attempts)
    worlds = sum(server_info.pool_size(server["health"]) or 1 for server in plan.provenance["servers"])
    means = {
        "prompt_tokens": usage["mean_prompt_tokens"],
        "completion_tokens": usage["mean_completion_tokens"],
        "seconds": (_mean(outcome.seconds for outcome in attempts) or 0) / worlds,
    }
    return {"episodes": episodes, "worlds": worlds} | {name: mean * episodes for name, mean in means.items() if mean}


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


def diagnosis(outcomes: Sequence[Outcome]) -> list[str]:
    """Each problem with the prompts or the output, and each kind of suspect, that explains many of the failures."""
    failed, kept = [outcome for outcome in outcomes if outcome.counts and not outcome.passed], _tokens_kept(outcomes)
    by_problem: dict[str, list[Outcome]] = {}
    for outcome in failed:
        if problem := _PROMPT_CUT if kept in dict(outcome.undercounts) else _problem_of(outcome):
            by_problem.setdefault(problem, []).append(outcome)
    return [
        f"{len(its)} of {len(failed)} failures ended {_how(problem, its, kept)}"
        for problem, its in sorted(by_problem.items(), key=lambda item: -len(item[1]))
        if len(its) >= _TELLING_SHARE * len(failed)
    ]


def _tokens_kept(outcomes: Sequence[Outcome]) -> int | None:
    """The size to which the endpoint cuts long prompts, if it does.

    One that leaves out cached tokens counts too few as well, but its counts vary with the prompt.
    """
    prompts = [prompt for outcome in outcomes for prompt in outcome.undercounts]
    for kept, count in Counter(tokens for tokens, _ in prompts).most_common(1):
        lengths = {characters for tokens, characters in prompts if tokens == kept}
        if kept >= _SMALLEST_CONTEXT and count >= 0.75 * len(prompts) and len(lengths) > 1:
            return kept
    return None


def _problem_of(outcome: Outcome) -> str | None:
    """Bad output can be why a model ran out of turns. An overflow or a filter is itself what cut the output off."""
    if outcome.error is None or (outcome.error.kind is FailureKind.MAX_TURNS and outcome.output_problem):
        return outcome.output_problem
    return outcome.error.kind


def _how(problem: str, outcomes: Sequence[Outcome], kept: int | None) -> str:
    if problem == _PROMPT_CUT:
        return (
            f"after the endpoint had cut a prompt to {kept:,} tokens. The model never saw the rest, so {MORE_CONTEXT}"
        )
    if isinstance(problem, FailureKind):
        return f"in {outcomes[0].error!s:.300}".rstrip(".")
    if problem == CUT_OFF:
        cause = "was cut off at the token limit. Raise `max_tokens=`, or have the model think less"
    elif problem == NO_ANSWER:
        cause = f"was empty, or had only a thought. A parser may have cut a broken call out of it. {_TOOL_REMEDY}"
    elif problem == NO_CALL:
        cause = f"answered before any tool was called. {_TOOL_REMEDY}"
    else:
        written = [one for outcome in outcomes for one in outcome.completions or ()]
        reasons = Counter(one.parse_problem for one in written if one.parse_problem).most_common(1)
        why = "".join(f" (most often, {reason})" for reason, _ in reasons)
        if any(one.stage == AGENT_STAGE for one in written):
            cause = f"held an invalid tool call{why}. {_TOOL_REMEDY}"
        else:
            cause = f"did not parse{why}. Use an endpoint that enforces the stage's response_format, or {_TUNE}"
    return f"on a completion that {cause}"


def mixes(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """A sentence if several models answered one stage, and one for weights. Two stages may rightly have two models."""
    models = Counter((stage, name) for outcome in outcomes for stage, name in outcome.models)
    weights = Counter(pair for outcome in outcomes for pair in outcome.weights)
    for what, calls, remedy in (
        ("models", _by_model(models), "Turn off the gateway's fallbacks, or ask the model's own server"),
        ("sets of weights", weights, "Measure inside `updating()`, or on a server whose weights stay as they are"),
    ):
        for stage, count in Counter(stage for stage, _ in sorted(calls)).most_common(1):
            shares = [f"{name!r:.60} {counted(n, 'call')}" for (its, name), n in calls.most_common() if its == stage]
            if count > 1:
                shown = ", ".join(shares[:3]) + (", …" if shares[3:] else "")
                yield f"{count} {what} answered it ({stage}: {shown}), so it measures no one checkpoint. {remedy}"


def _by_model(calls: Counter[tuple[str, str]]) -> Counter[tuple[str, str]]:
    """The calls, with one spelling for each model: no folder, and no date unless two dates tell snapshots apart."""
    names = {name: re.sub(r"^.*/(?=.)|(/|\.gguf|[-:]latest)$", "", name.lower()) for _, name in calls}
    snapshots = Counter(_DATE.sub("", name) for name in set(names.values()) if _DATE.search(name))
    merged: Counter[tuple[str, str]] = Counter()
    for (stage, name), count in calls.items():
        undated = _DATE.sub("", names[name])
        merged[stage, names[name] if snapshots[undated] > 1 else undated] += count
    return merged


def warnings_about(summary: Summary, results: Results) -> Iterator[str]:
    """Most important first: a mix, episodes that are missing, grades that may be wrong, and what the rate is not."""
    health = results.plan.health
    final = results.final
    graded = [[outcome for outcome in results.attempts(task_id) if not outcome.error] for task_id in results.outcomes]
    yield from summary.mixes
    if results.stopped:
        yield f"it stopped early: {results.stopped}"
    elif not_run := summary.ungraded.get("not_run"):
        yield f"it stopped early without saying why, or is still running: it lacks {counted(not_run, 'episode')}"
    errors = {str(outcome.error.kind): outcome.error for outcome in final if outcome.error}
    yield from (f"ungraded, for example: {errors[kind]}" for kind in summary.ungraded if kind in errors)
    if unwritten := sum(outcome.wrote_nothing for outcome in final):
        yield f"the model had written nothing in {counted(unwritten, 'suspect')}: mend the cause, and resume the run"
    if summary.unchecked_for_safety:
        yield unchecked_sentence(summary.unchecked_for_safety)
    if summary.graded and all(outcome.gave_error for outcomes in graded for outcome in outcomes):
        yield "every episode ended in status error: `graphjin-env debug` shows one, and `doctor` checks the server"
    if server_info.lookup(health, "capabilities.catalog_match") is False:
        yield "catalog_match is false: the answers were computed for another schema, so right answers can fail"
    if gamed := sum(summary.gamed.values()):
        yield (
            f"the reward looks gamed in {counted(gamed, 'episode')} ({tally(summary.gamed)}): "
            "the grade stands, but `sft` drops such episodes"
        )
    if summary.passes_without_model_call:
        yield (
            f"{summary.passes_without_model_call} of {sum(passes for passes, _ in summary.by_task.values())} passes "
            "came with no model call at all, as when the server itself refuses a request. Any model gets those"
        )
    same = [len({outcome.fingerprint for outcome in outcomes}) == 1 for outcomes in graded if len(outcomes) > 1]
    # The words of an external agent are seen only if it keeps its chat.
    is_seen = results.plan.provenance.get("mode") != "external" or summary.completions
    # Not all of them: greedy decoding on a GPU is not quite deterministic.
    if same and sum(same) >= 0.9 * len(same) and is_seen:
        yield (
            f"the repeats were identical on {sum(same)} of {len(same)} tasks, as with greedy sampling: they add "
            "nothing, and the floor is too low. Raise the temperature (hosted: GJ_AGENT_TEMPERATURE), or use 1 repeat"
        )
    if summary.sampled_from:
        yield sample_sentence(summary)
    if server_info.side(health) is None:
        yield "the server holds nothing out, so these tasks may have been trained on"
    elif server_info.side(health) == "train":
        yield "the server serves the train side, so this is not a held-out score"
