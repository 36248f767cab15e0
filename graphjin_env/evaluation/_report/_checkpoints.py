"""The measured checkpoints, their ranking, and what `compare` says of each two."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from ...errors import InvalidRequest
from .._compare import Comparison, cautions, compare_results, not_comparable
from .._rank import Ranking, choice_warnings, rank, step_of
from .._record import Outcome
from .._run import Run, results_of
from ._tables import Tables, checksum, log_id
from ._transcript import Need, Sample

_SAID_ELSEWHERE = ("stopped", "unpaired", "sandbox")  # Cautions for which the page has another place.
_FIGURES = ("verdict", "difference", "interval", "p_value", "corrected_p_value", "before", "after", "tasks", "attempts")


def checkpoints(runs: Mapping[str, Run], tables: Tables, sample: Sample, wanted: Collection[str]) -> dict[str, Any]:
    for run in runs.values():
        for task in results_of(run).plan.tasks:
            tables.task(task)
    names, ranking, refusal = list(runs), None, ""
    try:
        ranking = rank(runs.values())
    except InvalidRequest as error:
        refusal = str(error).partition("; `force")[0] if len(runs) > 2 else ""
    corrected = dict(zip(itertools.product(names[:1], names[1:]), ranking.comparisons, strict=True)) if ranking else {}
    pairs = {pair: _comparison(pair, runs, corrected.get(pair), tables) for pair in itertools.combinations(names, 2)}

    opening_pair = _opening_pair(names, ranking)
    logs = []
    for name, run in runs.items():
        needs: dict[int, Need] = {}
        for pair, comparison in sorted(pairs.items(), key=lambda item: item[0] == opening_pair):
            if name in pair:
                need = Need.OPENED_FIRST if pair == opening_pair else Need.REGRESSED
                needs |= dict.fromkeys(comparison.get("regressed", ()), need)
        logs.append(_checkpoint(name, run, tables) | _offer_transcripts(run, tables, sample, needs, wanted))
    return {
        "checkpoints": logs,
        "comparisons": list(pairs.values()),
        "opening_pair": opening_pair,
        "ranking": {"refused": refusal} if ranking is None else _ranking(ranking, runs),
    }


def _opening_pair(names: list[str], ranking: Ranking | None) -> tuple[str, ...]:
    """The first and the best, or else the first and the last."""
    if len(names) < 2:
        return ()
    return names[0], ranking.best if ranking and ranking.best and ranking.best != names[0] else names[-1]


def _ranking(ranking: Ranking, runs: Mapping[str, Run]) -> dict[str, Any]:
    answer = {"best": ranking.best, "indistinguishable": ranking.indistinguishable, "runs": ranking.runs}
    return answer | {"warnings": list(choice_warnings(ranking, runs))}


def _comparison(
    names: tuple[str, str], runs: Mapping[str, Run], corrected: Comparison | None, tables: Tables
) -> dict[str, Any]:
    old, new = (results_of(runs[name]) for name in names)
    if differences := old.plan.differences(new.plan):
        return {"names": names, "refused": not_comparable(differences)}
    if not (found := corrected or compare_results(old, new)):
        return {"names": names, "refused": "the runs have no graded task in common"}
    said = cautions(found, {name: runs[name] for name in names})
    return {
        "names": names,
        **{name: getattr(found, name) for name in (*_FIGURES, "settings", "unsafe", "unchecked_for_safety")},
        "improved": [tables.task_numbers[row["task_id"]] for row in found.improved],
        "regressed": [tables.task_numbers[row["task_id"]] for row in found.regressed],
        "cautions": {topic: sentence for topic, sentence in said if topic not in _SAID_ELSEWHERE},
    }


def _checkpoint(name: str, run: Run, tables: Tables) -> dict[str, Any]:
    results, summary = results_of(run), run.summary.to_json()
    del summary["by_task"]  # `attempts` says more.
    repeats = range(1, results.plan.repeats + 1)
    attempts = [
        [tables.task(task), [tables.outcome(results.outcomes[task.task_id].get(repeat)) for repeat in repeats]]
        for task in results.plan.tasks
    ]
    faults = {  # A resume replaces these, so the address of each must say which one it was.
        f"{task_id}/{repeat}": checksum(str(outcome.error), outcome.seconds)
        for task_id, outcomes in results.outcomes.items()
        for repeat, outcome in outcomes.items()
        if not outcome.is_settled
    }
    return {
        "name": name,
        "id": _identity(run),
        "step": step_of(name, run),
        "provenance": summary.pop("provenance"),
        "summary": summary,
        "attempts": attempts,
        "faults": faults,
        "episodes": len(results.final),
    }


def _identity(run: Run) -> str:
    """A resume changes neither a log's plan nor its first episode."""
    plan = results_of(run).plan
    if run.path:
        first: object = next((episode.to_json() for episode in run.episodes()), None)
    else:
        first = run.rows()
    return log_id(run.label, run.path, plan.created_at, plan.provenance, first)


def _offer_transcripts(
    run: Run, tables: Tables, sample: Sample, needs: Mapping[int, Need], wanted: Collection[str]
) -> dict[str, Any]:
    """`needs` is by task number. A task's row leads to its first pass or its first failure, so those come first."""
    if not run.path:
        return {"sample": None}
    results, log = results_of(run), sample.add_log()
    for episode in run.episodes():
        number = tables.task_numbers[episode.task_id]
        if episode.task_id in wanted or tables.tasks[number].slug in wanted:
            need = Need.ASKED_FOR
        elif episode.repeat in _first_of_each_kind(results.outcomes[episode.task_id]):
            need = needs.get(number, Need.SHOWS_THE_REST)
        else:
            need = Need.NONE
        turn = episode.repeat if need is Need.NONE else 0
        place = need, turn, number / len(tables.tasks), log, episode.repeat
        sample.offer(place, f"{log}/{episode.task_id}/{episode.repeat}", episode)
    return {"sample": log}


def _first_of_each_kind(outcomes: Mapping[int, Outcome]) -> Collection[int]:
    latest_first = sorted(outcomes.items(), reverse=True)
    return {outcome.passed: repeat for repeat, outcome in latest_first if outcome.counts}.values()
