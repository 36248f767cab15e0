"""Reading a run as `graphjin eval` leaves it: one file an episode in episodes/RUN_ID, and reports/RUN_ID.json."""

from __future__ import annotations

import dataclasses
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from .._core.storage.files import is_json_file
from .._core.storage.jsonl import BadRecord, Path, read_records
from .._core.types import strict_json
from .._core.types.episode import Episode
from .._core.types.strict_json import kind_of, what_it_is
from .._core.types.values import Task
from ..errors import InvalidRequest
from ._record import FOLDER_REVISION, Plan, Results

_SAMPLING = ("temperature", "top_p", "reasoning")


def open_folder(path: Path) -> tuple[Results, Iterator[Episode]]:
    """As `open_run`. `path` is a run's folder, or a folder above it that holds only that run."""
    folder = _run_folder(pathlib.Path(path))
    results, shift = _survey(folder)
    episodes = (dataclasses.replace(episode, repeat=episode.repeat + shift) for episode, _ in _attempts(folder))
    return results, filter(results.add, episodes)


def _survey(folder: pathlib.Path) -> tuple[Results, int]:
    """No file holds the plan, so a first pass makes one. The number is what makes the repeats count from 1."""
    tasks: dict[str, Task] = {}
    repeats: set[int] = set()
    first: dict[str, Any] = {}
    for episode, task in _attempts(folder):
        first = first or episode.raw
        tasks.setdefault(task.task_id, task)
        repeats.add(episode.repeat)
        for key in "run_id", "reward_version":
            if episode.raw.get(key) != first.get(key):
                values = f"{first.get(key)!r:.60} and {episode.raw.get(key)!r:.60}"
                raise InvalidRequest(f"{folder} holds more than one run: its `{key}` is both {values}")
    if not first:
        raise InvalidRequest(f"{folder} holds only confirmation attempts, which would bias a rate")
    shift, report = int(0 in repeats), _report(folder)
    planned = max(max(repeats) + shift, strict_json.field(first, "provenance", dict).get("repeats") or 0)
    ordered = sorted(tasks.values(), key=lambda task: (task.slug, task.task_id))
    label = str(first.get("run_id") or folder.name)
    results = Results(Plan(label, "", planned, _provenance(first, report), ordered, FOLDER_REVISION))
    if (status := report.get("run_status", "complete")) != "complete":
        results.stopped = f"its report says {status!r:.40}, and tasks that it never reached are not counted"
    return results, shift


def _attempts(folder: pathlib.Path) -> Iterator[tuple[Episode, Task]]:
    for file in _json_files(folder):
        line = 0
        for line, record in read_records(file):
            if isinstance(record, BadRecord):
                raise record
            try:
                if attempt := _attempt(record):
                    yield attempt
            except ValueError as error:
                raise BadRecord(file, line, error) from None
        if not line:
            raise BadRecord(file, 1, "the file is empty")


def _report(folder: pathlib.Path) -> dict[str, Any]:
    folder = folder.resolve()
    file = folder.parent.parent / "reports" / f"{folder.name}.json"
    for _, record in read_records(file) if file.is_file() else ():
        if isinstance(record, BadRecord):
            raise record
        return record
    return {}


def _attempt(record: dict[str, Any]) -> tuple[Episode, Task] | None:
    """None for a confirmation: an extra attempt at a task that had just regressed, which would bias a rate."""
    if kind_of(record) != "graphjin.eval.episode":
        raise ValueError(what_it_is(record) or "this is not an episode of `graphjin eval`")
    episode = Episode.from_json(record)
    if not episode.task_id or episode.repeat < 0:
        raise ValueError("the episode has no `task_id`, or a negative `repeat`")
    provenance = strict_json.field(record, "provenance", dict)
    strict_json.field(provenance, "repeats", int)  # It is checked here, where an error can name the file.
    task = Task.from_json({"slug": episode.slug, **strict_json.field(record, "task", dict), "id": episode.task_id})
    return None if strict_json.field(record, "confirmation", bool) else (episode, task)


def _provenance(record: dict[str, Any], report: dict[str, Any]) -> dict[str, Any]:
    """What the files say about the run, in the shape of a Runner's provenance."""
    given = strict_json.field(record, "provenance", dict)
    split = {"split": "recorded", "side": side} if (side := given.get("split_side")) else {}
    reward = {"reward_version": record.get("reward_version"), "reward_profile": "benchmark"}
    capabilities = {"suite_fingerprint": report.get("suite_fingerprint"), **split}
    health = {**reward, "dataset": record.get("dataset_fingerprint"), "capabilities": capabilities}
    policy = {name: given.get(name) for name in ("model", "provider", "graphjin_commit")}
    policy["options"] = {name: given[name] for name in _SAMPLING if name in given}
    return {"mode": "hosted", "policy": policy, **reward, "servers": [{"url": "", "health": health}]}


def _json_files(folder: pathlib.Path) -> list[pathlib.Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if is_json_file(name) and not name.startswith(".")]


def _run_folder(path: pathlib.Path) -> pathlib.Path:
    above = next((path / name for name in (".graphjin-evals/episodes", "episodes") if (path / name).is_dir()), path)
    if above == path and _json_files(path):
        return path
    runs = [folder for folder in sorted(above.iterdir()) if folder.is_dir() and _json_files(folder)]
    if len(runs) > 1:
        raise InvalidRequest(f"{path} holds {len(runs)} folders; give one run's, such as {runs[-1]}")
    if not runs:
        raise InvalidRequest(f"{path} holds no episodes of `graphjin eval`; give its episodes/RUN_ID, or a run log")
    return runs[0]
