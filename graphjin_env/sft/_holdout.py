"""Which tasks are held out: by the side that a file records, by a split, or by having the prompt of such a task."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from os.path import exists

from .._core.storage.jsonl import BadRecord, Path, read_records
from .._core.types import server_info
from ..client import Environment
from ..errors import InvalidRequest
from ..sandbox._tasks import sides as sandbox_sides
from ._sources import SUITE, SeenTask, suite_marks

_SPLIT_SCHEMA = "graphjin.eval.split/v1"
_AUTO = "auto:"
_SIDE = re.compile("train(ing)?|eval(uation)?|test|val(id|idation)?|dev|h[eo]ldout")
_TASK_ID = re.compile(r"gjv\d[0-9a-f]{24}")  # as `_key` leaves it


@dataclass
class Split:
    """What `holdout=` says. Each side has the `_key` of its tasks' ids or slugs."""

    eval: set[str] = field(default_factory=set)
    train: set[str] = field(default_factory=set)
    ratio: float | None = None  # places the tasks that are on neither side
    marks: dict[str, str] = field(default_factory=dict)  # of its suite
    prompts: list[str] = field(default_factory=list)  # of the held-out tasks, which only a server tells
    slugs: list[str] = field(default_factory=list)  # a file's held-out entries that are not ids

    def side_of(self, task: SeenTask) -> str | None:
        names = {_key(task.task_id), _key(task.slug)} - {""}
        if names & self.eval or names & self.train:
            return "eval" if names & self.eval else "train"
        return None if self.ratio is None else "eval" if _position(task.task_id) >= self.ratio else "train"


def judge(seen: set[SeenTask], split: Split, allow_eval_side: bool) -> tuple[dict[str, str], set[str]]:
    """The reason for each task id that must be dropped, and the ids to which the split is known to apply."""
    names = {_key(name) for task in seen for name in (task.task_id, task.slug)}
    if not split.train and (unknown := [slug for slug in split.slugs if _key(slug) not in names]):
        raise InvalidRequest(f"`holdout=` lists {unknown[0]!r:.100}, which is no task id, and no slug in the inputs")
    held_out = {task.task_id: "holdout" for task in seen if split.side_of(task) == "eval"}
    if not allow_eval_side:
        held_out |= {task.task_id: "eval_side" for task in seen if task.side not in (None, "", "train")}
    prompts = {*split.prompts, *(task.prompt or task.opening for task in seen if task.task_id in held_out)}
    twins = dict.fromkeys(_tasks_with({prompt.strip() for prompt in prompts} - {""}, seen), "held_out_prompt")

    # A split that lists only held-out tasks applies to a file that has one of them, or its suite's fingerprint.
    covered, foreign = {task.task_id for task in seen if split.side_of(task)}, {}
    files_in_split = {(task.path, task.marks) for task in seen if task.task_id in covered}
    for task in [task for task in seen if task.task_id not in covered]:
        shares_a_task = (task.path, task.marks) in files_in_split
        is_other_suite = any(split.marks.get(name, value) != value for name, value in task.marks)
        if split.train or (is_other_suite and not shares_a_task and not task.side):
            foreign[task.task_id] = "not_in_split"
        elif not is_other_suite and (shares_a_task or (SUITE, split.marks.get(SUITE)) in task.marks):
            covered.add(task.task_id)
    return foreign | twins | held_out, covered


def _tasks_with(prompts: set[str], seen: set[SeenTask]) -> Iterator[str]:
    """Where no file records a task's prompt, its opening is searched for one that no further word follows."""
    recorded = {task.task_id for task in seen if task.prompt}
    for task in seen:
        within = [] if task.task_id in recorded else [prompt for prompt in prompts if prompt in task.opening]
        is_asked = any(re.search(re.escape(prompt) + r"(?! ?\w)", task.opening) for prompt in within)
        if is_asked or (task.prompt or task.opening).strip() in prompts:
            yield task.task_id


def read_split(holdout: Path | Environment | None) -> Split:
    if holdout is None:
        return Split()
    if isinstance(holdout, Environment):
        if server_info.side(health := holdout.health()) != "eval":
            raise InvalidRequest(f"{holdout.base_url} does not serve the eval side, so its tasks are not held out")
        tasks, marks = holdout.tasks(), dict(suite_marks(health))
        return Split({_key(task.task_id) for task in tasks}, marks=marks, prompts=[task.prompt for task in tasks])
    if is_url(holdout):
        with Environment(str(holdout), timeout=30.0) as server:
            return read_split(server)
    if isinstance(holdout, str) and holdout.startswith(_AUTO):
        ratio = _train_ratio(holdout)
        ids = {side: {_key(task.task_id) for task in tasks} for side, tasks in sandbox_sides(ratio).items()}
        return Split(ids["eval"], ids["train"], ratio)  # The sandbox has its own rule for its own tasks.
    return _from_file(holdout)


def is_url(holdout: Path | None) -> bool:
    return isinstance(holdout, str) and ":" in holdout[2:] and not (holdout.startswith(_AUTO) or exists(holdout))


def _train_ratio(split: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (ratio := float(split.removeprefix(_AUTO))) < 1:
            return ratio
    raise InvalidRequest(f"`holdout=` needs a ratio between 0 and 1, as in auto:0.8, not {split!r}")


def _position(task_id: str) -> float:
    """Where the server puts a task between 0 and 1: the top 53 bits of a hash of its id."""
    digest = hashlib.sha256(f"graphjin.eval.split:{task_id}".encode("utf-8", "replace")).digest()
    return (int.from_bytes(digest[:8], "big") >> 11) / 2**53


def _from_file(path: Path) -> Split:
    split = Split()
    for line, record in read_records(path):
        if isinstance(record, BadRecord):
            raise record
        if record.get("schema_version") != _SPLIT_SCHEMA:
            raise BadRecord(path, line, f"`holdout=` needs a split file, whose schema_version is {_SPLIT_SCHEMA}")
        for side in [side for side in record if _SIDE.fullmatch(_key(side))]:
            names = record[side] or []
            if type(names) is not list or not all(type(name) is str for name in names):
                raise BadRecord(path, line, f"`{side}` is not a list of task ids or slugs")
            if _key(side).startswith("train"):
                split.train |= set(map(_key, names)) - {""}
            else:
                split.eval |= set(map(_key, names)) - {""}
                split.slugs += [name for name in names if _key(name) and not _TASK_ID.fullmatch(_key(name))]
        split.marks |= suite_marks({"capabilities": record})
    if not split.eval:
        raise BadRecord(path, 1, "the split file holds nothing out: it lists no task under `eval`")
    return split


def _key(name: str) -> str:
    """A name without what typing and pasting change: its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())
