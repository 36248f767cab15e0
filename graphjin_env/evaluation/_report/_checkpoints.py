"""The measured checkpoints, their ranking, and what `compare` says of each two."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from ...errors import InvalidRequest
from .. import _gate
from .._compare import Comparison, cautions, compare_results, not_comparable
from .._rank import choice_warnings, rank, step_of
from .._record import Outcome
from .._run import Run, results_of
from ._tables import Tables, checksum, log_id
from ._transcript import Need, Sample

_SAID_ELSEWHERE = ("stopped", "unpaired", "sandbox", "gamed")  # Cautions for which the page has another place.
_FIGURES = ("verdict", "difference", "interval", "p_value", "corrected_p_value", "before", "after", "tasks", "attempts")


def checkpoints(runs: Mapping[str, Run], tables: Tables, sample: Sample) -> dict[str, Any]:
    names = list(runs)
    try:
        ranking = rank(runs.values())
        answer: dict[str, Any] = vars(ranking) | {"warnings": list(choice_warnings(ranking, runs))}
    except InvalidRequest as error:
        answer = {"best": None, "comparisons": [], "runs": [], "warnings": [str(error).partition("; `force")[0]]}
    corrected = dict(zip(itertools.product(names[:1], names[1:]), answer.pop("comparisons"), strict=False))
    pairs = {pair: _comparison(pair, runs, corrected.get(pair)) for pair in itertools.combinations(names, 2)}
    # The page opens with the first and the best, or else with the first and the last.
    opening_pair = (names[0], answer["best"] if answer["best"] in names[1:] else names[-1]) if pairs else ()

    logs = []
    for name, run in runs.items():
        needs: dict[str, Need] = {}
        for pair in sorted((pair for pair in pairs if name in pair), key=lambda pair: pair == opening_pair):
            need = Need.OPENED_FIRST if pair == opening_pair else Need.REGRESSED
            needs |= dict.fromkeys([*pairs[pair].get("regressed", ()), *pairs[pair].get("failed the gate", ())], need)
        logs.append(_checkpoint(name, run, tables) | {"sample": _offer_transcripts(run, tables, sample, needs)})
    return {"checkpoints": logs, "comparisons": list(pairs.values()), "opening_pair": opening_pair, "ranking": answer}


def _comparison(names: tuple[str, str], runs: Mapping[str, Run], corrected: Comparison | None) -> dict[str, Any]:
    old, new = (results_of(runs[name]) for name in names)
    if differences := old.plan.differences(new.plan):
        return {"names": names, "refused": not_comparable(differences)}
    if not (found := corrected or compare_results(old, new)):
        return {"names": names, "refused": "the runs have no graded task in common"}
    said = cautions(found, {name: runs[name] for name in names})
    regressed = [row["task_id"] for row in found.regressed]
    fell = [task_id for _, its in _gate.failures(old, new) for task_id in its] if found.gate == "failed" else []
    return {
        "names": names,
        **{
            name: getattr(found, name)
            for name in (*_FIGURES, "settings", "gate", "gate_reasons", "categories_that_fell")
        },
        "improved": [row["task_id"] for row in found.improved],
        "regressed": regressed,
        "failed the gate": fell + regressed if _gate.IS_WORSE in found.gate_reasons else fell,
        "cautions": {topic: sentence for topic, sentence in said if topic not in _SAID_ELSEWHERE},
    }


def _checkpoint(name: str, run: Run, tables: Tables) -> dict[str, Any]:
    results, summary = results_of(run), run.summary.to_json()
    del summary["by_task"]  # The groups say more.
    groups = []
    for task in results.plan.tasks:
        outcomes = [results.outcomes[task.task_id].get(repeat) for repeat in range(1, results.plan.repeats + 1)]
        # A resume replaces these, so the address of each must say which one it was.
        faults = [checksum(str(one.error), one.seconds) if one and not one.is_settled else None for one in outcomes]
        groups.append({"task": tables.task(task), "outcomes": list(map(tables.outcome, outcomes)), "faults": faults})
    first = next((episode.to_json() for episode in run.episodes()), None) if run.path else run.rows()
    return {
        "name": name,
        "label": run.label,
        "id": log_id(run.label, run.path, results.plan.created_at, results.plan.provenance, first),
        "step": step_of(name, run),
        "provenance": summary.pop("provenance"),
        "summary": summary,
        "groups": groups,
        "episodes": len(results.final),
    }


def _offer_transcripts(run: Run, tables: Tables, sample: Sample, needs: Mapping[str, Need]) -> int | None:
    """Return the run's number in the sample, if it has transcripts. `needs` is by task id."""
    if not run.path:
        return None
    results, log = results_of(run), sample.add_log()
    tasks = {task.task_id: task for task in results.plan.tasks}
    for episode in run.episodes():
        if not (task := tasks.get(episode.task_id)):  # The log has gained tasks since the run was read.
            continue
        if episode.repeat in _first_of_each_kind(results.outcomes[task.task_id]):
            need, turn = needs.get(task.task_id, Need.SHOWS_THE_REST), 0
        else:
            need, turn = Need.NONE, episode.repeat
        place = turn, tables.task(task) / len(tables.tasks), log, episode.repeat
        sample.offer((sample.need_of(task, None, need), *place), f"{log}/{task.task_id}/{episode.repeat}", episode)
    return log


def _first_of_each_kind(outcomes: Mapping[int, Outcome]) -> Collection[int]:
    """A task's row leads to its first pass or failure, or under a filter to its first unsafe or gamed attempt."""
    latest_first = sorted(outcomes.items(), reverse=True)
    return {(one.passed, one.is_unsafe, one.gamed): repeat for repeat, one in latest_first if one.counts}.values()
