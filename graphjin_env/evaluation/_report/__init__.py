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
from collections.abc import Iterable, Sequence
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
from ._training import CURVES, training
from ._transcript import Sample

# The scripts become one, so each can use what the others define. These must run first, or last.
_ORDER = {"dom.js": -2, "data.js": -1, "main.js": 1}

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
    style, script = _joined(".css"), '"use strict";\n' + _joined(".js")
    policy = (
        f"default-src 'none'; base-uri 'none'; form-action 'none'; style-src {_hash(style)}; "
        f"script-src {_hash(script)}; require-trusted-types-for 'script'"
    )
    paths = [source.path if isinstance(source, Run) else source for source in sources]
    with replacing(out, [path for path in paths if path]) as file:
        data = page_data(sources, {tasks} if isinstance(tasks, str) else set(tasks), set(steps))
        file.write(_PAGE.format(policy=policy, style=style, script=script, data=encode(data)).encode())


def _joined(suffix: str) -> str:
    files = [file for file in (resources.files(__name__) / "assets").iterdir() if file.name.endswith(suffix)]
    files.sort(key=lambda file: (_ORDER.get(file.name, 0), file.name))
    return "\n".join(file.read_text("utf-8") for file in files)


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def page_data(sources: Sequence[Run | Path], tasks: set[str], steps: set[int]) -> dict[str, Any]:
    """The transcripts of `tasks` and `steps` are kept before any others."""
    tables, sample = Tables(), Sample(tasks, steps)
    runs: list[Run] = []
    training_logs: list[Path] = []
    for source in sources:
        if not isinstance(source, Run) and _is_training_log(source):
            training_logs.append(source)
        else:
            runs.append(as_run(source))
    measured = checkpoints(by_name(runs), tables, sample)
    # The page's list of logs has both kinds, so a training log must not get a checkpoint's name.
    every_log = [(run.label, run.path) for run in runs] + [("", path) for path in training_logs]
    names = distinct_names(every_log)[len(runs) :]
    trainings = [training(*log, tables, sample) for log in zip(names, training_logs, strict=True)]
    if unknown_tasks := tasks - {name for task in tables.tasks for name in (task.task_id, task.slug)}:
        raise InvalidRequest(f"no log has the task {unknown_tasks.pop()!r}")
    if unknown_steps := steps - {row["step"] for log in trainings for row in log["steps"]}:
        raise InvalidRequest(f"no log has the training step {unknown_steps.pop()!r}")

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
        "curves": CURVES,
        **tables.to_json(),
        **sample.to_json(),
    }


def _is_training_log(path: Path) -> bool:
    first = itertools.islice(read_records(path), 1) if os.path.isfile(path) else ()
    return any(is_training_record(record) for _, record in first)


def _training_of(run: Run, logs: Sequence[Path]) -> int | None:
    """The position of the only training log, or of the only one in the run's folder."""
    folders = [os.path.dirname(os.path.abspath(path)) for path in logs]
    if len(logs) == 1:
        return 0
    folder = os.path.dirname(os.path.abspath(run.path)) if run.path else ""
    return folders.index(folder) if folders.count(folder) == 1 else None
