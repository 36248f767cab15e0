"""One self-contained HTML page about run logs and training logs.

Python gathers the data, and the scripts in `assets` draw it. Everything from a log is untrusted, so it reaches the
page only as JSON that the scripts set as text. A content security policy forbids every request and every other script.
"""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Iterable
from importlib import resources

from ..._core.storage.files import replacing
from ..._core.storage.jsonl import Path
from ...errors import InvalidRequest
from .._run import Run
from ._data import page_data
from ._tables import encode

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
