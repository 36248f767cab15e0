"""What a tracker should plot for some groups."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from .._core.types.episode import Episode, seconds_waited, usage
from .._core.types.group import Group, is_informative
from .._core.types.output_problems import why_unparsable
from .._core.types.values import is_cut_off, labels_of
from ..errors import InvalidRequest


def metrics(groups: Iterable[Group]) -> dict[str, float]:
    """One flat dict of numbers for any tracker. docs/reference/collector.md lists the keys.

    In rewards and pass rates a suspect is a failure that earned 0, and a fault is left out.
    A figure that is not known is left out too, and is never 0 or NaN.
    """
    groups = list(groups)
    if any(isinstance(group, Episode) for group in groups):
        raise InvalidRequest("metrics takes a list of groups: pass [group]")
    episodes = [episode for group in groups for episode in group]
    turns = [turn for episode in episodes for turn in episode.turns]
    samples: defaultdict[str, list[float]] = defaultdict(list)
    for group in groups:
        samples["groups_that_differ"].append(is_informative(group))
        for episode in settled(group):
            if episode.shaped_reward is not None:
                samples["shaped_reward"].append(episode.shaped_reward)
            samples["reward"].append((episode.reward or 0.0) if episode.graded else 0.0)
            samples["pass_rate"].append(episode.passed)
            samples[f"pass_rate/{group.task.category or 'unnamed'}"].append(episode.passed)
    samples["completions/cut_off"] = [is_cut_off(turn.completion) for turn in turns if turn.completion.finish_reason]
    samples["completions/unparsable"] = [bool(why_unparsable(one, turn)) for one in episodes for turn in one.turns]
    labels = [labels_of(turn.completion) for turn in turns if turn.completion.weight_versions]
    samples["rows_that_span_an_update"] = [len(its) > 1 for its in labels]
    totals = zip(("turns", "tokens/prompt", "tokens/completion"), zip(*map(usage, episodes), strict=True), strict=False)
    waited: Counter[str] = Counter()
    for episode in episodes:
        waited.update(seconds_waited(episode))
    return {
        "episodes": len(episodes),
        **{name: fmean(values) for name, values in sorted(samples.items()) if values},
        **_counts("ungraded", [episode.error.kind for episode in episodes if episode.error]),
        **_counts("retried", [fault.kind for episode in episodes for fault in episode.retried]),
        "rate_limits": sum(episode.rate_limits for episode in episodes),
        **{f"time/{name}": seconds / waited.total() for name, seconds in waited.items() if waited.total()},
        **_counts("gamed", [reason for episode in episodes if episode.graded and (reason := episode.gamed)]),
        **{name: sum(counts) for name, counts in totals if any(counts)},
    }


def settled(group: Group) -> list[Episode]:
    """Its grades and its suspects."""
    return [episode for episode in group if episode.graded or (episode.error and episode.error.suspect)]


def _counts(name: str, kinds: Sequence[object]) -> dict[str, int]:
    return {name: len(kinds), **Counter(sorted(f"{name}/{kind}" for kind in kinds))}
