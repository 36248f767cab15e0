"""A measurement's results, and reading them back from a run log."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from .._model import _json
from .._model._episode import EPISODE_SCHEMA, Episode
from .._storage._jsonl import BadRecord, Path, read_records
from ..errors import InvalidRequest
from ._folder import FolderReader
from ._record import REPEATS_SCHEMA, STOPPED_SCHEMA, Plan, Results
from ._rows import rows_of
from ._summarise import summarise
from ._summary import Summary

log = logging.getLogger(__name__)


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
        return _reader(self.path).episodes()

    def __repr__(self) -> str:
        return f"Run(label={self.label!r}, path={self.path!r})"


def load_run(path: Path) -> Run:
    """Read the run log at `path`, finished or not, or a run's folder from `graphjin eval`.

    A log's torn last line is left out, and so are a folder's confirmation attempts.
    """
    return Run(_reader(path).read(), path)


def _reader(path: Path) -> LogReader | FolderReader:
    return FolderReader(path) if os.path.isdir(path) else LogReader(path)


def read_plan(path: Path) -> Plan:
    """A run log's first record."""
    return LogReader(path).read().plan


def results_of(run: Run) -> Results:
    return run._results


def as_run(run: Run | Path) -> Run:
    return run if isinstance(run, Run) else load_run(run)


class LogReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._results: Results | None = None

    def read(self) -> Results:
        for _ in self.episodes():
            pass
        assert self._results
        return self._results

    def episodes(self) -> Iterator[Episode]:
        """The episodes that count, each as it is added to the results."""
        for line, record in read_records(self._path):
            if isinstance(record, BadRecord):
                if not (record.torn and self._results):
                    raise record
                log.warning("leaving out an unfinished last line: %s", record)
                continue
            try:
                if self._results is None:
                    self._results = Results(Plan.from_json(record))
                elif record.get("schema_version") == REPEATS_SCHEMA:
                    self._results.raise_repeats(_json.field(record, "repeats", int))
                elif record.get("schema_version") == STOPPED_SCHEMA:
                    self._results.stopped = _json.field(record, "reason", str)
                elif not str(record.get("schema_version")).startswith("graphjin-env.episode/"):
                    raise ValueError(f"expected a {EPISODE_SCHEMA} record; a log holds one run")
                elif self._results.add(episode := Episode.from_json(record)):
                    self._results.stopped = ""  # It was resumed.
                    yield episode
            except ValueError as error:
                raise BadRecord(self._path, line, error) from None
        if self._results is None:
            raise BadRecord(self._path, 1, "the run log is empty")
