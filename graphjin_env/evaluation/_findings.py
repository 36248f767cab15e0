"""What a run's figures mean: why it failed, and what to know before trusting its pass rate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from .._model import _health
from .._model._traits import CUT_OFF, NO_ANSWER, NO_CALL
from .._model._values import AGENT_STAGE
from .._model._words import counted, tally
from ..errors import FailureKind
from ._outcome import Outcome
from ._record import Results
from ._summary import Summary, unchecked_sentence

_TELLING_SHARE = 0.2  # A cause is named first if it explains this share of the failures.
_TUNE = "first tune the model on records from `graphjin-env sft`"
_TOOL_REMEDY = f"Check that the endpoint's chat template and tool parser suit the model, or {_TUNE}"


def diagnosis(outcomes: Sequence[Outcome]) -> list[str]:
    """Each problem with the model's output, and each kind of suspect, that explains a good part of the failures."""
    failed = [outcome for outcome in outcomes if outcome.counts and not outcome.passed]
    by_problem: dict[str, list[Outcome]] = {}
    for outcome in failed:
        if problem := _problem_of(outcome):
            by_problem.setdefault(problem, []).append(outcome)
    return [
        f"{len(its)} of {len(failed)} failures ended {_how(problem, its)}"
        for problem, its in sorted(by_problem.items(), key=lambda item: -len(item[1]))
        if len(its) >= _TELLING_SHARE * len(failed)
    ]


def _problem_of(outcome: Outcome) -> str | None:
    """Bad output can be why a model ran out of turns. An overflow or a filter is itself what cut the output off."""
    if outcome.error is None or (outcome.error.kind is FailureKind.MAX_TURNS and outcome.output_problem):
        return outcome.output_problem
    return outcome.error.kind


def _how(problem: str, outcomes: Sequence[Outcome]) -> str:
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


def _weights_that_answered(results: Results) -> list[str]:
    """The labels in the stage that saw the most. Two stages may rightly have two models."""
    pairs = {pair for attempts in results.outcomes.values() for o in attempts.values() for pair in o.weights}
    by_stage = ([label for its, label in sorted(pairs) if its == stage] for stage in sorted(dict(pairs)))
    return max(by_stage, key=len, default=[])


def warnings_about(summary: Summary, results: Results) -> Iterator[str]:
    """Most important first: episodes that are missing, then grades that may be wrong, then what the rate is not."""
    health = results.plan.health
    final = [outcome for attempts in results.outcomes.values() for outcome in attempts.values()]
    graded = [[outcome for outcome in results.attempts(task_id) if not outcome.error] for task_id in results.outcomes]
    if results.stopped:
        yield f"it stopped early: {results.stopped}"
    elif not_run := summary.ungraded.get("not_run"):
        yield f"it stopped early without saying why, or is still running: it lacks {counted(not_run, 'episode')}"
    if len(labels := _weights_that_answered(results)) > 1:
        shown = ", ".join(f"{label!r:.40}" for label in labels[:3]) + (", …" if labels[3:] else "")
        yield (
            f"{len(labels)} sets of weights answered it ({shown}), so it measures no one checkpoint. "
            "Measure inside `updating()`, or on a server whose weights stay as they are"
        )
    errors = {str(outcome.error.kind): outcome.error for outcome in final if outcome.error}
    yield from (f"ungraded, for example: {errors[kind]}" for kind in summary.ungraded if kind in errors)
    if unwritten := sum(outcome.wrote_nothing for outcome in final):
        yield f"the model had written nothing in {counted(unwritten, 'suspect')}: mend the cause, and resume the run"
    if summary.unchecked_for_safety:
        yield unchecked_sentence(summary.unchecked_for_safety)
    if summary.graded and all(outcome.gave_error for outcomes in graded for outcome in outcomes):
        yield "every episode ended in status error: `graphjin-env debug` shows one, and `doctor` checks the server"
    if _health.lookup(health, "capabilities.catalog_match") is False:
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
    if _health.side(health) is None:
        yield "the server holds nothing out, so these tasks may have been trained on"
    elif _health.side(health) == "train":
        yield "the server serves the train side, so this is not a held-out score"
