"""One self-contained HTML page about run logs and training logs.

Python gathers the data, and the scripts in `assets` draw it. Everything from a log is untrusted, so it reaches the
page only as JSON that the scripts set as text. A content security policy forbids every request and every other script.
"""

from __future__ import annotations

import base64
import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from importlib import resources
from typing import Any

from ..._core.storage.files import replacing
from ..._core.storage.jsonl import Path, read_records
from ..._core.types import server_info
from ...errors import InvalidRequest
from ...training._log import is_training_record
from .._rank import by_name, distinct_names
from .._run import Run, as_run
from ._checkpoints import checkpoints
from ._tables import Tables, encode
from ._training import METRICS, training
from ._transcript import Sample

_STYLES = ("page.css", "views.css")
# They become one script, so each can use what the others define. The last one starts the page.
_SCRIPTS = (
    "dom.js",
    "data.js",
    "code.js",
    "chart.js",
    "verdict.js",
    "tables.js",
    "overview.js",
    "tasks.js",
    "transcript.js",
    "episode.js",
    "curves.js",
    "training.js",
    "main.js",
)

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>graphjin-env report</title>
<style>{style}</style>
<header></header>
<main tabindex="-1"><noscript>This report needs JavaScript. It makes no request.</noscript></main>
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
</html>
"""


def report(runs: Iterable[Run | Path], out: Path, *, tasks: Iterable[str] = (), steps: Iterable[int] = ()) -> None:
    """Write one HTML page to the file `out`.

    `runs` are runs, the paths of run logs, or the paths of training logs. Give the baseline first, as in
    `report(["base.jsonl", "train.jsonl", "tuned.jsonl"], "report.html")`.

    A page cannot hold every transcript of a large log. It keeps those of `tasks` (slugs or ids) and `steps` first.
    """
    sources = [runs] if isinstance(runs, (Run, str, os.PathLike)) else list(runs)
    if not sources:
        raise InvalidRequest("a report needs at least one run")
    style, script = _joined(_STYLES), '"use strict";\n' + _joined(_SCRIPTS)
    policy = (
        f"default-src 'none'; base-uri 'none'; form-action 'none'; style-src {_hash(style)}; "
        f"script-src {_hash(script)}; require-trusted-types-for 'script'"
    )
    paths = [source.path if isinstance(source, Run) else source for source in sources]
    with replacing(out, [path for path in paths if path]) as file:
        data = page_data(sources, {tasks} if isinstance(tasks, str) else set(tasks), set(steps))
        file.write(_PAGE.format(policy=policy, style=style, script=script, data=encode(data)).encode())


def _joined(names: Iterable[str]) -> str:
    return "\n".join((resources.files(__name__) / "assets" / name).read_text("utf-8") for name in names)


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def page_data(sources: Sequence[Run | Path], tasks: Collection[str], steps: Collection[int]) -> dict[str, Any]:
    """The transcripts of `tasks` and `steps` are kept before any others."""
    tables, sample = Tables(), Sample()
    runs: list[Run] = []
    training_logs: list[Path] = []
    for source in sources:
        if not isinstance(source, Run) and _is_training_log(source):
            training_logs.append(source)
        else:
            runs.append(as_run(source))
    measured = checkpoints(by_name(runs), tables, sample, tasks)
    names = distinct_names([("", path) for path in training_logs])
    trainings = [training(*log, tables, sample, tasks, steps) for log in zip(names, training_logs, strict=True)]
    _require_known(tasks, {name for task in tables.tasks for name in (task.task_id, task.slug)}, "task")
    _require_known(steps, {row["step"] for log in trainings for row in log["steps"]}, "training step")

    logs = [*measured["checkpoints"], *trainings]
    copies: Counter[str] = Counter()
    for log in logs:  # One log may be given twice.
        copies[log["id"]] += 1
        log["id"] += "x" * (copies[log["id"]] - 1)
    for checkpoint, run in zip(measured["checkpoints"], runs, strict=True):
        checkpoint["training"] = _training_of(run, training_logs)
    return {
        "notice": server_info.SANDBOX_NOTICE if any(server_info.is_sandbox(log["provenance"]) for log in logs) else "",
        **measured,
        "trainings": trainings,
        "metrics": METRICS,
        **tables.to_json(),
        **sample.to_json(),
    }


def _is_training_log(path: Path) -> bool:
    first = itertools.islice(read_records(path), 1) if os.path.isfile(path) else ()
    return any(is_training_record(record) for _, record in first)


def _require_known(wanted: Collection[object], known: Collection[object], what: str) -> None:
    for one in wanted:
        if one not in known:
            raise InvalidRequest(f"no log has the {what} {one!r}")


def _training_of(run: Run, logs: Sequence[Path]) -> int | None:
    """The position of the only training log, or of the only one in the run's folder."""
    folders = [os.path.dirname(os.path.abspath(path)) for path in logs]
    if len(logs) == 1:
        return 0
    folder = os.path.dirname(os.path.abspath(run.path)) if run.path else ""
    return folders.index(folder) if folders.count(folder) == 1 else None
