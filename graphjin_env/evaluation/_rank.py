"""Choosing the best of many checkpoints, without taking chance for a difference."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import stats
from .._core.storage.jsonl import Path
from .._core.types import server_info
from .._core.types.values import counted
from ..errors import InvalidRequest
from ._compare import Comparison, at_worst, cautions, checks, compare_results, mixes_in, not_comparable, with_warnings
from ._gate import filled
from ._record import GainsFields, Plan, Results
from ._run import Run, as_run, results_of
from ._summary import columns, known, percent, sample_sentence

_TOPICS_TO_REPEAT = ("servers", "opening", "settings", "gamed")  # Of the cautions about each run and the first.


@dataclass(frozen=True)
class Ranking(GainsFields):
    """What `rank` found. A run goes by its label, with the end of its path if that is needed to tell it apart.

    Attributes:
        best: The run with the highest pass rate, if each missing grade is a failure. None if no run has an attempt.
        could_overtake: The runs that could become the best, once their missing grades are filled in.
        indistinguishable: The runs that the best is not sure to beat, because of chance or of missing grades.
        runs: The `label`, `pass_rate`, `interval` and `is_complete` of each run, in the order given, and how many of
            its episodes are `unsafe`, `unchecked_for_safety` and `gamed`.
        comparisons: Of each later run with the first, with verdicts that are corrected for their number.
            There is None for a run that shares no result with the first.
    """

    best: str | None
    indistinguishable: list[str]
    runs: list[dict[str, Any]]
    comparisons: list[Comparison | None]
    warnings: list[str]
    could_overtake: list[str] = dataclasses.field(default_factory=list)

    def __setstate__(self, state: Any) -> None:
        """An earlier release had a second rate, with suspects as failures, and a warning about the first."""
        super().__setstate__(state)
        self.warnings[:] = [one for one in self.warnings if "leads only because" not in one]
        for run in self.runs:
            run["pass_rate"] = run.pop("pass_rate_suspects_as_failures", run["pass_rate"])
            run.setdefault("unchecked_for_safety", None)
            run.setdefault("gamed", None)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        answer = [("best", "none" if self.best is None else self.best)]
        if self.best is not None:
            answer.append(("cannot be told from", ", ".join(self.indistinguishable) or "none: it beats every other"))
        first = self.runs[0]["label"]
        table = [("run", f"pass rate  unsafe  unchecked    gamed  against {first}")]
        for run, found in zip(self.runs, [None, *self.comparisons], strict=True):
            if run["label"] == self.best and found:
                answer += [(f"against {first}", _against_the_first(found)), *checks(found)]
            counts = f"{run['unsafe']:6}  {known(run['unchecked_for_safety'], 'd'):>9}  {known(run['gamed'], 'd'):>7}"
            verdict = "" if run["label"] == first else _against_the_first(found)
            table.append((run["label"], f"{percent(run['pass_rate']):>9}  {counts}  {verdict}"))
        method = f"Each p-value is corrected for {counted(len(self.comparisons), 'comparison')}."
        notes = [f"note: {warning}" for warning in self.warnings]
        return "\n".join([columns(answer), *notes, "", columns(table), "", method])


def rank(runs: Iterable[Run | Path], *, force: bool = False) -> Ranking:
    """Name the best of two runs or more, and judge each against the first. Each is a run, or a path to load.

    Runs on servers that grade differently are refused. With `force`, they are ranked with a warning.
    """
    loaded = [] if isinstance(runs, (Run, str, os.PathLike)) else [as_run(run) for run in runs]
    if len(loaded) < 2:
        raise InvalidRequest("ranking takes a list of at least two runs")
    named = by_name(loaded)
    results = {name: results_of(run) for name, run in named.items()}
    first, *later = named
    for name in later:
        if (differences := results[first].plan.differences(results[name].plan)) and not force:
            raise InvalidRequest(f"{first} and {name}: {not_comparable(differences)}; `force=True` ranks them anyway")

    usual = _usual_plan(results.values())
    suite = [task.task_id for task in usual.tasks]
    rows = [_row(name, run, usual) for name, run in named.items()]
    best, could_overtake = _choose(results, suite, [row["label"] for row in rows if row["pass_rate"] is not None])
    beaten = [] if best is None else _beaten_by(best, results, suite)
    rivals = [name for name in named if best and name != best and (name in could_overtake or name not in beaten)]
    against_first = [compare_results(results[first], results[name]) for name in later]
    p_values = stats.holm([found.p_value if found else 1.0 for found in against_first])
    comparisons = [
        found and with_warnings(_judged_by(found, p_value), named[first], named[name])
        for name, found, p_value in zip(later, against_first, p_values, strict=True)
    ]
    ranking = Ranking(best, rivals, rows, comparisons, [], could_overtake)
    return dataclasses.replace(ranking, warnings=list(_warnings(ranking, named)))


def _usual_plan(runs: Iterable[Results]) -> Plan:
    """A plan with the tasks that the most runs planned. Rates on other tasks do not compare."""
    plans = [(run.plan, frozenset(run.outcomes)) for run in runs]
    planned = Counter(tasks for _, tasks in plans)
    return max(plans, key=lambda pair: (planned[pair[1]], len(pair[1]), pair[0].is_sample))[0]


def _row(name: str, run: Run, usual: Plan) -> dict[str, Any]:
    results, suite = results_of(run), {task.task_id for task in usual.tasks}
    counts = [count for task_id, count in results.tally().items() if task_id in suite]
    attempts = sum(its for _, its in counts)
    return {
        "label": name,
        "pass_rate": stats.pass_rate(counts) if attempts else None,
        "interval": results.plan.interval(counts) if attempts and not usual.is_sample else None,
        "unsafe": sum(outcome.is_unsafe for outcome in results.final),
        "unchecked_for_safety": run.summary.unchecked_for_safety,
        "gamed": sum(run.summary.gamed.values()),
        "is_complete": attempts == len(suite) * results.plan.repeats,
    }


def _choose(runs: Mapping[str, Results], suite: list[str], candidates: list[str]) -> tuple[str | None, list[str]]:
    """The best if each missing grade is a failure, and the runs that would take its place if theirs were passes."""

    def standing(name: str, *, missing_passed: bool) -> tuple[float, int]:
        """Of two runs with the same rate, the earlier stands higher."""
        repeats = runs[name].plan.repeats
        passes = sum(count for count, _ in filled(runs[name], suite, repeats, missing_passed=missing_passed))
        return passes / (len(suite) * repeats), -list(runs).index(name)

    if not candidates:
        return None, []
    lowest = {name: standing(name, missing_passed=False) for name in candidates}
    best = max(lowest, key=lowest.__getitem__)
    return best, [name for name in runs if name != best and standing(name, missing_passed=True) > lowest[best]]


def _beaten_by(best: str, runs: Mapping[str, Results], suite: list[str]) -> list[str]:
    """The runs that the best beats by more than chance, however the missing grades of both would turn out."""
    counts = {name: at_worst(run, runs[best], suite) for name, run in runs.items() if name != best}
    p_values = [
        stats.paired_p_value(theirs, its) if stats.pass_rate(its) > stats.pass_rate(theirs) else 1.0
        for theirs, its in counts.values()
    ]
    return [name for name, p_value in zip(counts, stats.holm(p_values), strict=True) if p_value < stats.LEVEL]


def _judged_by(comparison: Comparison, p_value: float) -> Comparison:
    corrected, (low, high) = dataclasses.replace(comparison, corrected_p_value=p_value), comparison.interval
    if p_value < stats.LEVEL:
        return corrected
    return dataclasses.replace(corrected, verdict="indistinguishable", interval=(min(0.0, low), max(0.0, high)))


def _warnings(ranking: Ranking, runs: Mapping[str, Run]) -> Iterator[str]:
    yield from choice_warnings(ranking, runs)
    first, *later = runs
    concerned: dict[str, list[str]] = {}
    for name, comparison in zip(later, ranking.comparisons, strict=True):
        for topic, sentence in cautions(comparison, {first: runs[first], name: runs[name]}) if comparison else ():
            if topic in _TOPICS_TO_REPEAT:
                concerned.setdefault(sentence, []).append(name)
    yield from (f"{', '.join(names)} against {first}: {sentence}" for sentence, names in concerned.items())
    if any(server_info.is_sandbox(results_of(run).plan.health) for run in runs.values()):
        yield server_info.SANDBOX_NOTICE


def choice_warnings(ranking: Ranking, runs: Mapping[str, Run]) -> Iterator[str]:
    """What to know about how the best was chosen."""
    yield from mixes_in(runs)
    if ranking.could_overtake:
        yield (
            f"{', '.join(ranking.could_overtake)} could overtake {ranking.best} once the missing grades are in. "
            "Until then those count as failures: resume each run that lacks them"
        )
    if samples := {name: run.summary for name, run in runs.items() if run.summary.sampled_from}:
        yield f"{', '.join(samples)}: {sample_sentence(next(iter(samples.values())))}"
    yield from order_warnings(runs)
    if ranking.best is not None and len(runs) > 2:
        yield f"being chosen flatters the rate of {ranking.best}: measure it afresh before you quote it"


def _against_the_first(comparison: Comparison | None) -> str:
    if comparison is None:
        return "no result in common"
    return f"{comparison.verdict} ({100 * comparison.difference:+.1f} points, p = {comparison.corrected_p_value:.2g})"


_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_STEP = re.compile(r"(?<![a-z])(?:step|checkpoint|ckpt)[-_ =]?(\d{1,9})(?!\d)", re.IGNORECASE)


def by_name(runs: Sequence[Run]) -> dict[str, Run]:
    return dict(zip(distinct_names([(run.label, run.path) for run in runs]), runs, strict=True))


def distinct_names(logs: Sequence[tuple[str, Path | None]]) -> list[str]:
    """A distinct name for each label and path, which does not depend on their order unless nothing else differs.

    It is the label, with as much of the path's end as it takes to tell it from the others.
    """

    def name(label: str, path: Path | None, depth: int) -> str:
        folders = os.path.abspath(path).split(os.sep) if path else []
        if not label:
            return "/".join(folders[-1 - depth :]) or "run"
        return f"{label} ({'/'.join(folders[-depth:])})" if depth and folders else label

    names = []
    for log in logs:
        others = [other for other in logs if other != log]
        unique = (depth for depth in range(32) if all(name(*other, depth) != name(*log, depth) for other in others))
        names.append(name(*log, next(unique, 0)).encode("utf-8", "replace").decode())  # An address must be Unicode.
    seen: Counter[str] = Counter()
    for index, text in enumerate(names):
        seen[text] += 1
        names[index] = text if seen[text] == 1 else f"{text} #{seen[text]}"
    return names


def step_of(name: str, run: Run) -> int | None:
    """The training step that a name such as step-100 gives, or else the version that `load_weights` gave the server."""
    if named := _STEP.search(name):
        return int(named[1])
    versions = {version for outcome in results_of(run).final for _, version in outcome.weights}
    return int(version) if len(versions) == 1 and re.fullmatch(r"[0-9]{1,9}", version := versions.pop()) else None


def order_warnings(runs: Mapping[str, Run]) -> Iterator[str]:
    """A shell sorts step-1000 before step-200. Only names that differ in nothing but their numbers have an order."""
    latest: dict[str, str] = {}
    for name in runs:
        earlier = latest.get(pattern := _NUMBER.sub("#", name))
        if earlier and _numbers(earlier) > _numbers(name):
            yield (
                f"the runs are not in the order of their labels' numbers: {earlier} comes before {name}. "
                "A shell sorts names as text, and `ls -v` sorts them by number"
            )
            return
        latest[pattern] = name
    times = [(name, time) for name, run in runs.items() if (time := results_of(run).plan.created_at)]
    for (earlier, one), (later, other) in itertools.pairwise(times):
        if one > other:
            yield f"the runs are not in the order in which they were measured: {later} is older than {earlier}"
            return


def _numbers(name: str) -> list[float]:
    return [float(number) for number in _NUMBER.findall(name)]
