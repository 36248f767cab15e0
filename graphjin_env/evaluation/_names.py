"""What runs are called, and what their labels say about their order."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from .._core.storage.jsonl import Path
from ._run import Run, results_of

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
