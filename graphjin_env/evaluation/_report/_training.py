"""A training log's steps, with each resume and the steps that it abandoned."""

from __future__ import annotations

import itertools
import statistics
from typing import Any

from ..._core.storage.jsonl import Path, read_records
from ..._core.types import strict_json
from ..._core.types.group import group_advantages
from ...training._log import LoggedBatch, Segment, read_batches, read_segments
from .._record import Outcome, changed_settings, is_read, settings_in, with_short_names
from ._tables import Tables, log_id
from ._transcript import Need, Sample

CURVES = {  # Each metric's title, and whether it is a share, a reward or a count.
    "pass_rate": ("Pass rate", "share"),
    "reward": ("Reward", "reward"),
    "shaped_reward": ("Shaped reward", "reward"),
    "groups_that_differ": ("Groups that differ", "share"),
    "gamed": ("Gamed episodes", "share"),
    "unsafe": ("Unsafe episodes", "share"),
    "ungraded": ("Ungraded episodes", "count"),
    "retried": ("Faults retried", "count"),
    "lag/mean": ("Mean lag", "count"),
    "lag/max": ("Greatest lag", "count"),
    "completions/cut_off": ("Cut off", "share"),
    "completions/unparsable": ("Unparsable", "share"),
}
_SETTINGS = {"n": None, "groups": None, "staleness": None, "refill": 0, "is_shaped": False}  # With what old logs mean.

Place = tuple[int, int]  # The number of a segment, and a step.


def training(name: str, path: Path, tables: Tables, sample: Sample) -> dict[str, Any]:
    segments = read_segments(read_records(path))
    landmarks, log = _landmarks(segments), sample.add_log()
    steps = []
    for batch in read_batches(path):
        place = batch.segment.number, batch.step
        if batch.segment.number >= len(segments):  # The log is still being written.
            break
        steps.append(_step(batch, tables))
        for number, group in enumerate(batch.groups):
            if place in landmarks.values():
                need = Need.OPENED_FIRST
            elif not batch.is_abandoned and (number == 0 or any(episode.gamed for episode in group)):
                need = Need.SHOWS_THE_REST
            else:
                need = Need.NONE
            rank = sample.need_of(group.task, batch.step, need), number, _evenly_spread(batch.step), log, place[0]
            for attempt, episode in enumerate(group, 1):
                sample.offer((*rank, attempt), "/".join(map(str, (log, *place, number, attempt))), episode)
    start = segments[-1].start
    return {
        "name": name,
        "id": log_id("", path, segments[0].start),
        "settings": f"{start.get('groups')} groups of {start.get('n')} a step, staleness {start.get('staleness')}",
        "provenance": strict_json.field(start, "provenance", dict),
        "resumes": _resumes([segment for segment in segments if segment.steps]),
        "warnings": list(dict.fromkeys(warning for segment in segments for warning in segment.warnings)),
        "landmarks": landmarks,
        "steps": steps,
        "episodes": sum(len(group["outcomes"]) for step in steps for group in step["groups"]),
        "sample": log,
    }


def _landmarks(segments: list[Segment]) -> dict[str, Place]:
    """The steps of the history that the page has a button for."""
    history = {
        (one.number, step): its for one in segments for step, its in one.steps.items() if one.is_in_history(step)
    }
    rewards = {place: reward for place, reward in history.items() if reward is not None}
    falls = {place: before - reward for (_, before), (place, reward) in itertools.pairwise(rewards.items())}
    found = {"Latest": max(history)} if history else {}
    if rewards:
        found["Worst"] = min(reversed(rewards), key=rewards.__getitem__)
    if any(fall > 0 for fall in falls.values()):
        found["Steepest fall"] = max(falls, key=falls.__getitem__)
    return found


def _resumes(segments: list[Segment]) -> list[dict[str, Any]]:
    """Each segment but the first, with the settings in which it differs from the one that it follows."""
    resumes = []
    for position, segment in enumerate(segments[1:], 1):
        step, earlier = min(segment.steps), segments[:position]
        in_history = [one for one in earlier if one.is_in_history(step - 1) and segment.is_in_history(step)]
        before, after = _settings((in_history or earlier)[-1].start), _settings(segment.start)
        resumes.append({"segment": segment.number, "step": step, "changes": changed_settings(before, after)})
    return resumes


def _settings(start: dict[str, Any]) -> dict[str, Any]:
    played = settings_in(strict_json.field(start, "provenance", dict))
    return {
        **{name: start.get(name, default) for name, default in _SETTINGS.items()},
        "tasks": len(strict_json.field(start, "tasks", list)),
        # Training changes what a policy reads.
        **with_short_names({name: value for name, value in played.items() if not is_read(name)}),
    }


def _step(batch: LoggedBatch, tables: Tables) -> dict[str, Any]:
    outcomes = [list(map(Outcome.of, group)) for group in batch.groups]
    groups = [
        {
            "task": tables.task(group.task),
            "outcomes": list(map(tables.outcome, outcomes[number])),
            "rewards": [_short(episode.training_reward) for episode in group],
            "advantages": [_short(advantage) for advantage in group_advantages(group)],
            **({"replaced": True} if number in batch.replaced else {}),
        }
        for number, group in enumerate(batch.groups)
    ]
    # Earlier releases logged the first two without the suspects. The last two are shares here, so that logs compare.
    metrics = batch.metrics | {"gamed": None}
    if attempts := [outcome for outcome in itertools.chain(*outcomes) if outcome.counts]:
        metrics["pass_rate"] = statistics.fmean(outcome.passed for outcome in attempts)
        metrics["reward"] = statistics.fmean(outcome.earned for outcome in attempts)
        metrics["gamed"] = statistics.fmean(bool(outcome.gamed) for outcome in attempts)
        metrics["unsafe"] = statistics.fmean(outcome.is_unsafe for outcome in attempts)
    place = {"segment": batch.segment.number, "step": batch.step, "abandoned": batch.is_abandoned}
    return {**place, "metrics": [_short(metrics.get(name)) for name in CURVES], "groups": groups}


def _short(value: object) -> float | None:
    """Four significant digits, so that a small advantage does not become 0."""
    return float(f"{value:.4g}") if isinstance(value, (int, float)) else None


def _evenly_spread(step: int) -> float:
    """Orders the steps as 0, 4, 2, 6, 1, …, so that the first ones cover the log, however long it turns out to be."""
    return int(f"{step % 2**32:032b}"[::-1], 2) / 2**32
