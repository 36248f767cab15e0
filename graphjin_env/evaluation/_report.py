"""One self-contained HTML page for one or more runs.

Everything from a log is untrusted. It reaches the page escaped, through `_tag`, or as JSON that the script sets as
text. A content security policy forbids every request, and every script but ours.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import Any

from .._model import _health
from .._model._episode import Episode
from .._model._values import Task
from .._model._words import counted, tally
from .._storage._files import replacing
from .._storage._jsonl import Path
from ..errors import InvalidRequest
from ._record import Outcome
from ._run import Run, as_run, results_of
from ._summary import floor_sentence, percent, span

_COLOURS = 6


def report(runs: Iterable[Run | Path], out: Path) -> None:
    """Write one HTML page to the file `out`. `runs` are runs or the paths of their logs, shown in the order given."""
    loaded = [as_run(run) for run in ([runs] if isinstance(runs, (Run, str, os.PathLike)) else runs)]
    if not loaded:
        raise InvalidRequest("a report needs at least one run")
    style, script = ((resources.files(__package__) / name).read_text("utf-8") for name in ("report.css", "report.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    sections = _Page(loaded).sections()
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>graphjin-env report</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        f"content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'\">"
        f"<style>{style}</style>{_tag('main', *sections)}<script>{script}</script></html>"
    )
    with replacing(out, [run.path for run in loaded if run.path]) as file:
        file.write(page.encode("utf-8", "replace"))


class _Html(str):
    """Markup that is already safe."""


def _tag(name: str, *children: object, **attributes: object) -> _Html:
    inside = "".join(child if isinstance(child, _Html) else html.escape(str(child)) for child in children)
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(v))}"' for key, v in attributes.items())
    return _Html(f"<{name}{pairs}>" if name == "input" else f"<{name}{pairs}>{inside}</{name}>")


class _Page:
    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._names = [run.label or os.path.basename(run.path or f"run {n + 1}") for n, run in enumerate(runs)]
        self._tasks = list({task.task_id: task for run in runs for task in results_of(run).plan.tasks}.values())
        self._texts: dict[str, int] = {}  # each distinct text once: a real system prompt is 17 kB, on every turn

    def sections(self) -> Iterator[_Html]:
        yield _tag("h1", "graphjin-env report")
        yield from (_tag("p", notice, class_="notice") for notice in self._notices())
        for title, content in {
            "Pass rate": self._pass_rates(),
            "By category": self._categories(),
            "Failure causes": self._failures(),
            "Tasks and attempts": self._grid(),
            "Transcripts": self._transcripts(),
            "Provenance": self._provenance(),
        }.items():
            yield _tag("section", _tag("h2", title), *content)
        data = json.dumps(list(self._texts)).replace("<", "\\u003c")
        yield _tag("script", _Html(data), type="application/json", id="texts")

    def _notices(self) -> Iterator[str]:
        if any(_health.is_sandbox(results_of(run).plan.health) for run in self._runs):
            yield _health.SANDBOX_NOTICE
        first = results_of(self._runs[0])
        for name, run in zip(self._names, self._runs, strict=True):
            differences = first.plan.differences(results_of(run).plan)
            differences += ["tasks"] if first.outcomes.keys() != results_of(run).outcomes.keys() else []
            if differences:
                yield f"{self._names[0]} and {name} are not comparable: they differ in {', '.join(differences)}."
            for caution in _health.cautions(first.plan.health, results_of(run).plan.health):
                yield f"Between {self._names[0]} and {name}, {caution}."

    def _bar(self, index: int, rate: float | None, interval: tuple[float, float] | None) -> _Html:
        marks, figure = [], [_tag("b", percent(rate))]
        if rate is not None and interval:
            marks.append(_tag("i", class_=f"fill run{index % _COLOURS}", style=f"width:{rate:.2%}"))
            marks.append(_tag("i", class_="whisker", style=f"left:{interval[0]:.2%};right:{1 - interval[1]:.2%}"))
            figure.append(_tag("small", span(interval)))
        track = _tag("span", *marks, class_="track")
        return _tag("div", _tag("span", self._names[index]), track, _tag("span", *figure), class_="bar")

    def _pass_rates(self) -> Iterator[_Html]:
        yield _tag("p", "Whiskers are 95% intervals. Ungraded episodes enter no figure.", class_="hint")
        for index, summary in enumerate(run.summary for run in self._runs):
            yield self._bar(index, summary.pass_rate, summary.interval)
            notes = f"Graded {summary.graded} of {summary.expected}."
            for title, counts in ("Ungraded", summary.ungraded), ("Retried", summary.retried):
                notes += f" {title}: {tally(counts)}." if counts else ""
            if summary.resolution_floor:
                notes += f" Resolution floor: {floor_sentence(summary.resolution_floor, summary.floor_is_upper_bound)}"
            yield _tag("p", notes, class_="hint under")
            yield from (_tag("p", f"Warning: {warning}.", class_="hint under warning") for warning in summary.warnings)

    def _categories(self) -> Iterator[_Html]:
        tables = [run.summary.by_category for run in self._runs]
        for category in sorted({name for table in tables for name in table}):
            rows = {index: table[category] for index, table in enumerate(tables) if category in table}
            yield _tag("h3", category, _tag("small", counted(max(row["tasks"] for row in rows.values()), "task")))
            yield from (self._bar(index, row["pass_rate"], row["interval"]) for index, row in rows.items())

    def _table(self, corner: str, rows: Iterable[Sequence[object]]) -> _Html:
        head = _tag("tr", *(_tag("th", name) for name in [corner, *self._names]))
        body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
        return _tag("div", _tag("table", head, *body), class_="scroll")

    def _failures(self) -> Iterator[_Html]:
        causes = [
            Counter(run.summary.failure_categories | {f"ungraded: {k}": n for k, n in run.summary.ungraded.items()})
            for run in self._runs
        ]
        rows = [
            [cause, *(counts[cause] for counts in causes)] for cause, _ in sum(causes, Counter[str]()).most_common()
        ]
        yield self._table("episodes", rows) if rows else _tag("p", "Every episode passed.")

    def _grid(self) -> Iterator[_Html]:
        def cells(index: int, task: Task) -> _Html:
            results = results_of(self._runs[index])
            attempts = results.outcomes.get(task.task_id)
            repeats = range(1, results.plan.repeats + 1) if attempts is not None else []
            return _tag("span", *(_mark((attempts or {}).get(n), _anchor(index, task.task_id, n)) for n in repeats))

        yield _tag("p", "✓ passed, ✗ failed, ? ungraded, · not run. Each mark opens its transcript.", class_="hint")
        rows = ([task.slug or task.task_id, *(cells(n, task) for n in range(len(self._runs)))] for task in self._tasks)
        yield self._table("task", rows)

    def _transcripts(self) -> Iterator[_Html]:
        yield _tag("input", type="checkbox", id="failures-only")
        yield _tag("label", "Failures only", for_="failures-only")
        for index, run in enumerate(self._runs):
            yield _tag("h3", self._names[index])
            if run.path is None:
                yield _tag("p", "This run was not logged.", class_="hint")
                continue
            latest = {(e.task_id, e.repeat): self._transcript(index, e) for e in run.episodes()}
            order = {task.task_id: position for position, task in enumerate(self._tasks)}
            yield from (latest[key] for key in sorted(latest, key=lambda key: (order[key[0]], key[1])))

    def _transcript(self, index: int, episode: Episode) -> _Html:
        """A heading now. The script builds the rest from `data-parts` when it is opened."""
        parts = [self._texts.setdefault(str(text), len(self._texts)) for part in _parts(episode) for text in part]
        verdict = _verdict(episode)
        cause = episode.error.kind if episode.error else f"reward {episode.reward:.2f}"
        detail = "" if episode.passed or episode.error else f", {episode.score.get('failure_category', 'failed')}"
        heading = _tag(
            "summary",
            _mark(episode),
            f" {episode.slug or episode.task_id} #{episode.repeat}",
            _tag("small", f"{cause}{detail}"),
        )
        anchor = _anchor(index, episode.task_id, episode.repeat)
        return _tag("details", heading, id=anchor, class_=f"episode is-{verdict}", data_parts=json.dumps(parts))

    def _provenance(self) -> Iterator[_Html]:
        for name, run in zip(self._names, self._runs, strict=True):
            yield _tag("details", _tag("summary", name), _tag("pre", json.dumps(run.summary.provenance, indent=2)))


def _anchor(index: int, task_id: str, repeat: int) -> str:
    return f"run{index}-{task_id.encode('utf-8', 'replace').hex()}-{repeat}"


def _verdict(outcome: Outcome | Episode | None) -> str:
    return "missing" if outcome is None else "ungraded" if outcome.error else "passed" if outcome.passed else "failed"


def _mark(outcome: Outcome | Episode | None, anchor: str = "") -> _Html:
    verdict = _verdict(outcome)
    symbol = {"passed": "✓", "failed": "✗", "ungraded": "?", "missing": "·"}[verdict]
    link = {"href": f"#{anchor}"} if anchor and outcome else {}
    return _tag("a", symbol, class_=f"mark {verdict}", title=verdict, **link)


def _parts(episode: Episode) -> Iterator[tuple[str, Any]]:
    """A transcript, as titles and texts."""
    for turn in episode.turns:
        yield from ((f"{turn.stage}: {message.get('role')}", message.get("content")) for message in turn.messages)
        if turn.completion.reasoning:
            yield f"{turn.stage}: reasoning", turn.completion.reasoning
        yield f"{turn.stage}: completion", turn.completion.text
    for step in episode.steps:
        stage = step.get("stage") or "step"
        yield from ((f"{stage}: {message.get('role')}", message.get("content")) for message in step.get("prompt") or [])
        yield from ((f"{stage}: {key}", step[key]) for key in ("program", "observation") if step.get(key))
    if episode.error:
        yield "not graded", episode.error
    yield f"answer ({episode.status or 'no status'})", episode.answer
    yield "score", json.dumps(episode.score, indent=2)
