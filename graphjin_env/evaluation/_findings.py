"""What a run's figures mean: why it failed, and what to know before trusting its pass rate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from .._model import _health
from .._model._traits import CUT_OFF, NO_ANSWER, NO_CALL
from .._model._values import AGENT_STAGE
from .._model._words import counted, tally
from ._outcome import Outcome
from ._record import Results
from ._summary import Summary, percent

_TELLING_SHARE = 0.2  # A cause is named first if it explains this share of the failures.
_TUNE = "first tune the model on records from `graphjin-env sft`"
_TOOL_REMEDY = f"Check that the endpoint's chat template and tool parser suit the model, or {_TUNE}"


def diagnosis(outcomes: Sequence[Outcome]) -> list[str]:
    """Each problem with the model's output that explains a good part of the failures, with its remedy."""
    failed = [outcome for outcome in outcomes if outcome.is_settled and not outcome.passed]
    whole = "failures" if all(outcome.error is None for outcome in failed) else "failures and suspects"
    sentences = []
    for problem, count in Counter(o.output_problem for o in failed if o.output_problem).most_common():
        if count < _TELLING_SHARE * len(failed):
            break
        if problem == CUT_OFF:
            cause = "was cut off at the token limit. Raise `max_tokens=`, or have the model think less"
        elif problem == NO_ANSWER:
            cause = f"was empty, or had only a thought. A parser may have cut a broken call out of it. {_TOOL_REMEDY}"
        elif problem == NO_CALL:
            cause = f"answered before any tool was called. {_TOOL_REMEDY}"
        else:
            written = [one for o in failed if o.output_problem == problem for one in o.completions or ()]
            reasons = Counter(one.parse_problem for one in written if one.parse_problem).most_common(1)
            why = "".join(f" (most often, {reason})" for reason, _ in reasons)
            if any(one.stage == AGENT_STAGE for one in written):
                cause = f"held an invalid tool call{why}. {_TOOL_REMEDY}"
            else:
                cause = f"did not parse{why}. Use an endpoint that enforces the stage's response_format, or {_TUNE}"
        sentences.append(f"{count} of {len(failed)} {whole} ended on a completion that {cause}")
    return sentences


def _weights_that_answered(results: Results) -> list[str]:
    """The labels in the stage that saw the most. Two stages may rightly have two models."""
    pairs = {pair for attempts in results.outcomes.values() for o in attempts.values() for pair in o.weights}
    by_stage = ([label for its, label in sorted(pairs) if its == stage] for stage in sorted(dict(pairs)))
    return max(by_stage, key=len, default=[])


def warnings_about(summary: Summary, results: Results) -> Iterator[str]:
    """Most important first: episodes that are missing, then grades that may be wrong, then what the rate is not."""
    health = results.plan.health
    graded = [list(results.graded(task_id).values()) for task_id in results.outcomes]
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
    if summary.suspects and summary.graded:
        yield (
            f"the policy may have caused {counted(summary.suspects, 'ungraded episode')}: with such episodes as "
            f"failures, the pass rate is {percent(summary.pass_rate_suspects_as_failures)}"
        )
    errors = {
        str(o.error.kind): o.error for attempts in results.outcomes.values() for o in attempts.values() if o.error
    }
    yield from (f"ungraded, for example: {errors[kind]}" for kind in summary.ungraded if kind in errors)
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
