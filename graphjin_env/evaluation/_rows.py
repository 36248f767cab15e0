"""A run as a flat table, and that table as text."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ._record import Results

FORMATS = ("csv", "jsonl")
COLUMNS = (
    *("task_id", "slug", "prompt", "category", "difficulty", "repeat", "graded", "passed", "reward"),
    *("failure_category", "error", "turns", "tokens", "seconds", "cut_off", "unparsable", "family"),
)

_FORMULA = re.compile(r"\t|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")  # the last four are their full-width forms
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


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
