"""A measurement's results: read back from a run log, and as a flat table."""

from __future__ import annotations

import csv
import io
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from .._core.storage.jsonl import BadRecord, Path, read_records
from .._core.types import strict_json
from .._core.types.credentials import secrets_in, without_echoes
from .._core.types.episode import EPISODE_SCHEMA, Episode, stored_episode
from .._core.types.values import Task
from ..errors import InvalidRequest
from ._folder import open_folder
from ._record import REPEATS_SCHEMA, STOPPED_SCHEMA, TASKS_SCHEMA, Plan, Results
from ._summarise import summarise
from ._summary import Summary

log = logging.getLogger(__name__)

FORMATS = ("csv", "jsonl")
COLUMNS = (
    *("task_id", "slug", "prompt", "category", "difficulty", "repeat", "graded", "passed", "reward"),
    *("failure_category", "error", "turns", "tokens", "seconds", "cut_off", "unparsable", "family"),
)

_FORMULA = re.compile(r"\t|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")  # the last four are their full-width forms
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Run:
    """One measurement. It holds each episode's numbers; the transcripts stay in the log at `path`, if there is one."""

    def __init__(self, results: Results, path: Path | None) -> None:
        self._results = results
        self.path = path
        self.label = results.plan.label

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).pop("summary", None)  # An earlier release may have worked it out by other rules.

    @cached_property
    def summary(self) -> Summary:
        """The run's coverage, figures and warnings."""
        return summarise(self._results)

    def rows(self) -> list[dict[str, Any]]:
        """One flat dict for each final attempt, as in `pandas.DataFrame(run.rows())`.

        An episode that was played again has no row. What is not known is None, and so is a fault's `passed`.
        docs/reference/measure.md lists the keys.
        """
        return list(rows_of(self._results))

    def episodes(self) -> Iterator[Episode]:
        """Read every episode from the log, one at a time. One that a resume replaced comes before its replacement."""
        if self.path is None:
            raise InvalidRequest("this run kept no transcripts: give measure a log to write with `out=`")
        return open_run(self.path)[1]

    def __repr__(self) -> str:
        return f"Run(label={self.label!r}, path={self.path!r})"


def load_run(path: Path) -> Run:
    """Read the run log at `path`, finished or not, or a run's folder from `graphjin eval`.

    A log's torn last line is left out, and so are a folder's confirmation attempts.
    """
    results, episodes = open_run(path)
    for _ in episodes:
        pass
    return Run(results, path)


def results_of(run: Run) -> Results:
    return run._results


def as_run(run: Run | Path) -> Run:
    return run if isinstance(run, Run) else load_run(run)


def open_run(path: Path) -> tuple[Results, Iterator[Episode]]:
    """Results that have only their plan so far, and the episodes that count. Reading one adds it to the results."""
    if os.path.isdir(path):
        return open_folder(path)
    lines = read_records(path)
    line, first = next(lines, (1, BadRecord(path, 1, "the run log is empty")))
    if isinstance(first, BadRecord):
        raise first
    try:
        results, secrets = Results(Plan.from_json(first)), set(secrets_in(first["provenance"]))
    except ValueError as error:
        raise BadRecord(path, line, error) from None

    def episodes() -> Iterator[Episode]:
        for line, record in lines:
            if isinstance(record, BadRecord):
                if not record.torn:
                    raise record
                log.warning("leaving out an unfinished last line: %s", record)
                continue
            try:
                if record.get("schema_version") == REPEATS_SCHEMA:
                    results.raise_repeats(strict_json.field(record, "repeats", int))
                elif record.get("schema_version") == TASKS_SCHEMA:
                    tasks = [Task.from_json(task) for task in strict_json.objects(record, "tasks")]
                    results.grow_to(tasks, strict_json.field(record, "sampled_from", int))
                elif record.get("schema_version") == STOPPED_SCHEMA:
                    results.stopped = without_echoes(strict_json.field(record, "reason", str), secrets)
                elif not str(record.get("schema_version")).startswith("graphjin-env.episode/"):
                    raise ValueError(f"expected a {EPISODE_SCHEMA} record; a log holds one run")
                elif results.add(episode := stored_episode(record, secrets)):
                    results.stopped = ""  # It was resumed.
                    yield episode
            except ValueError as error:
                raise BadRecord(path, line, error) from None

    return results, episodes()


def rows_of(results: Results) -> Iterator[dict[str, Any]]:
    for task in results.plan.tasks:
        for repeat, outcome in sorted(results.outcomes[task.task_id].items()):
            known = {
                "repeat": repeat,
                "graded": outcome.error is None,
                "passed": outcome.passed if outcome.counts else None,
                "reward": outcome.earned if outcome.counts else None,
                "failure_category": outcome.why_failed if outcome.counts and not outcome.passed else None,
                "error": outcome.error.kind.value if outcome.error else None,
            }
            known |= vars(task)
            yield {name: known[name] if name in known else getattr(outcome, name) for name in COLUMNS}


def lines_of(rows: Iterable[dict[str, Any]], format: str) -> Iterator[str]:
    """Each row as text, without a line end. CSV begins with its header."""
    if format == "jsonl":
        yield from map(json.dumps, rows)
        return
    yield ",".join(COLUMNS)
    for row in rows:
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_cell, row.values()))
        yield line.getvalue().removesuffix("\r\n")


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, even in quotes. An apostrophe keeps it text."""
    if not isinstance(value, str):
        return value
    text = _UNWRITABLE.sub(lambda match: ascii(match[0])[1:-1], value.replace("\r\n", "\n"))
    return f"'{text}" if _FORMULA.match(value) else text
