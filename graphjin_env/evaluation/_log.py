"""Writing a run log, and deciding whether a run may continue one."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import zlib
from collections.abc import Iterator
from typing import Any

from .._core.storage.append_log import AppendLog
from .._core.storage.jsonl import BadRecord, Path
from .._core.types import server_info
from ..errors import GraphJinError, InvalidRequest
from ._record import REPEATS_SCHEMA, RUN_SCHEMA, STOPPED_SCHEMA, Plan, Results, changed_settings
from ._run import load_run, open_run, results_of

log = logging.getLogger(__name__)


class LogWriter(AppendLog):
    """Opens and locks the log. `results` holds what it already had. A log without episodes is started afresh."""

    def __init__(self, path: Path, plan: Plan, *, resume: bool) -> None:
        super().__init__(path)
        try:
            if self.is_blank(RUN_SCHEMA) or _has_only_a_plan(path):
                self.clear()
                self.write(plan.to_json())
                self.results = Results(plan)
            elif resume:
                self.results = self._resume(plan)
            else:
                raise InvalidRequest(f"{path} already exists: continue it with `resume=True`, or choose another name")
        except BaseException:
            self.close()
            raise

    def note_stop(self, reason: str) -> None:
        """The stop may have cut a record off, or may be that the disk is full."""
        with contextlib.suppress(GraphJinError, OSError):
            self.mend()
            self.write({"schema_version": STOPPED_SCHEMA, "reason": reason})

    def _resume(self, plan: Plan) -> Results:
        results = results_of(load_run(self.path))
        if differences := results.plan.differences(plan) + list(_changes(results, plan)):
            said = ", ".join(differences)
            hint = ". If that is no setting, give the policy a `describe()` without it" * ("reads." in said)
            raise InvalidRequest(f"cannot resume {self.path}: it and this run differ in {said}{hint}")
        if plan.repeats < (repeats := results.plan.repeats):
            raise InvalidRequest(f"cannot resume {self.path} with fewer repeats: `repeats=` must be {repeats} or more")
        for caution in server_info.cautions(results.plan.health, plan.health):
            log.warning("resuming %s, although %s", self.path, caution)
        self.mend()
        if plan.repeats > repeats:
            log.warning("raising the repeats of %s from %d to %d", self.path, repeats, plan.repeats)
            self.write({"schema_version": REPEATS_SCHEMA, "repeats": plan.repeats})
            results.raise_repeats(plan.repeats)
        if plan.is_sample:  # An earlier release's log does not say so.
            results.plan = dataclasses.replace(results.plan, sampled_from=plan.sampled_from)
        results.stopped = ""
        return results


def _has_only_a_plan(path: Path) -> bool:
    try:
        return next(open_run(path)[1], None) is None
    except BadRecord:
        return False


def _changes(logged: Results, plan: Plan) -> Iterator[str]:
    """Each setting that differs, with its two values unless they are prompts or digests."""
    before, now = _settings(logged.plan), _settings(plan)
    if logged.plan.revision < 2:  # Such a log says less about the policy, but it has all the sampling options.
        now = {name: value for name, value in now.items() if name in before or ".options." in name}
    for name, (one, other) in changed_settings(before, now).items():
        is_hidden = name.startswith("policy.") and any(len(str(value).split()) > 1 for value in (one, other))
        yield name if is_hidden else f"{name} ({one!r} and {other!r})"


def _settings(plan: Plan) -> dict[str, Any]:
    """What must not change within one log."""
    ids = sorted(task.task_id for task in plan.tasks)
    return {
        **plan.settings,
        "label": plan.label,
        "side": server_info.side(plan.health),
        "tasks": f"{len(ids)} with checksum {zlib.crc32(' '.join(ids).encode()):08x}",
    }
