"""The commands that check the plumbing: `tasks`, `rollout` and `grpo`."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import statistics
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from .._core.scheduling.faults import shows_the_model_works
from .._core.storage.files import replacing
from .._core.storage.jsonl import Path, encode_record
from .._core.types import server_info
from .._core.types.episode import Episode, episode_record, usage
from .._core.types.group import group_advantages, is_informative
from .._core.types.strict_json import kind_of
from .._core.types.values import counted, tally
from ..errors import GraphJinError, RunAborted
from ..evaluation._measure import choose_tasks
from ..evaluation._record import Outcome
from ..evaluation._summarise import diagnosis
from ..sandbox import PolicyServer, Solver
from ..sandbox._policy_server import fixed_completion
from . import _arguments as arguments
from ._arguments import add_external_arguments, add_policy_arguments, number, player_from, policy_from
from ._terminal import Exit, note, outcome, progress, say, say_if_sandbox, say_json

log = logging.getLogger(__name__)

_TRAJECTORY_KINDS = ("graphjin-env.episode", "graphjin.eval.trajectory")


def add_tasks_flags(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser)
    arguments.add_task_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON array, with every field")
    parser.set_defaults(policy=None)


def run_tasks(args: Namespace) -> Exit:
    """List the tasks that a server serves."""
    with arguments.servers_from(args, hosted=False) as [server]:
        tasks = choose_tasks(server.base_url, server.tasks(), **arguments.task_filters(args))
    if args.json:
        say_json([dataclasses.asdict(task) for task in tasks])
        return Exit.DONE
    width = max(len(task.category) for task in tasks)
    for task in tasks:
        kind = f"{task.category:{width}}  {task.difficulty:2}  {'writes' if task.writes else 'reads':6}"
        say(f"{task.task_id}  {kind}  {task.slug}  {' '.join(task.prompt.split())}")
    note(f"{counted(len(tasks), 'task')}: {tally(Counter(task.category or 'unnamed' for task in tasks))}")
    return Exit.DONE


def add_rollout_flags(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser, many_servers=True)
    add = parser.add_argument
    add("--limit", type=number(int, 0), default=5, metavar="N", help="a fixed sample of N tasks (default 5; 0 for all)")
    add("--trajectories", metavar="FILE", help="write the graded episodes here, for `sft`")
    arguments.add_runner_arguments(parser)
    arguments.add_force_argument(parser)
    add_policy_arguments(parser, reward_profile=None)
    add_external_arguments(parser)


def run_rollout(args: Namespace) -> Exit:
    """Run each task once and print its reward."""
    episodes: list[Episode] = []
    with contextlib.ExitStack() as stack:
        player = stack.enter_context(player_from(args))
        # Ax's responder cannot parse the fake policy's program, so there the sandbox's own solver plays.
        uses_the_fake = args.sandbox and not player and args.engine != "ax"
        fake = stack.enter_context(PolicyServer()).url if uses_the_fake else None
        servers = stack.enter_context(arguments.servers_from(args, hosted=player is None, policy=fake))
        options = {"include_trajectory": bool(args.trajectories), "on_episode": episodes.append}
        runner = stack.enter_context(arguments.runner_from(args, servers, player, **options))
        health = server_info.health_in(runner.provenance)
        tasks = choose_tasks(servers[0].base_url, runner.tasks(), limit=args.limit)
        if args.trajectories:
            stack.enter_context(_saving_trajectories(args.trajectories, episodes, health))
        try:
            with progress(runner):
                runner.run(tasks)
        finally:
            order = {task.task_id: position for position, task in enumerate(tasks)}
            episodes.sort(key=lambda episode: order.get(episode.task_id, 0))
            _print(episodes, len(tasks), health)

    errors = [episode.error for episode in episodes if episode.error]
    if errors and not (all(error.suspect for error in errors) and any(map(shows_the_model_works, episodes))):
        check = "the causes above, the server's log and the policy's endpoint"
        raise GraphJinError(f"some episodes were not graded. Check {check}.")
    # A request that the server refused before any model call does not count.
    if {episode.status for episode in episodes if episode.status == "error" or usage(episode)[0]} == {"error"}:
        check = "what the model writes with `graphjin-env debug`" if player else "the server's GJ_AGENT_* variables"
        raise GraphJinError(f"every episode ended in status error. Check {check}; `graphjin-env doctor` helps.")
    return Exit.DONE


def _print(episodes: list[Episode], expected: int, health: server_info.Health) -> None:
    width = max((len(episode.slug) for episode in episodes), default=0)
    for episode in episodes:
        say(f"{episode.slug:{width}}  {outcome(episode)}")
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    retried = Counter(str(fault.kind) for episode in episodes for fault in episode.retried)
    graded = sum(episode.graded for episode in episodes)
    line = f"{graded} of {expected} graded, {sum(episode.passed for episode in episodes)} passed"
    line += f", mean reward {statistics.fmean(rewards):.3f}" if rewards else ""
    say(line + (f"; retried: {tally(retried)}" if retried else ""))
    say_if_sandbox(health)


def add_grpo_flags(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser)
    parser.add_argument("--slug", "--task", metavar="TASK", help="a slug or a task id (default: a plain question)")
    parser.add_argument("--group", type=number(int, 1), default=4, metavar="N", help="attempts (default 4)")
    parser.add_argument("--program-file", metavar="FILE", help="JavaScript to send at every turn, in place of a policy")
    arguments.add_runner_arguments(parser)
    add_policy_arguments(parser, reward_profile="rl")


def run_grpo(args: Namespace) -> Exit:
    """Collect one group of step episodes and print its rewards and advantages."""
    if args.policy and args.program_file:
        raise arguments.UsageError("give --policy or --program-file, not both")
    completion = fixed_completion(arguments.program_from(args.program_file))
    sampler = policy_from(args) or (Solver(0.5) if args.sandbox and not args.program_file else None)
    with arguments.servers_from(args, hosted=False) as (server,):
        task = arguments.task_from(server, args.slug)
        health = server.health()
        with arguments.runner_from(args, [server], sampler or (lambda _: completion)) as runner:
            try:
                [group] = runner.run([task], args.group)
            except RunAborted as aborted:
                if not aborted.unfinished:
                    raise
                note(f"error: {aborted}")
                [group] = aborted.unfinished

    say(f"task {task.slug} ({task.task_id})")
    for episode, advantage in zip(group, group_advantages(group), strict=True):
        line = f"attempt {episode.repeat:<2}  advantage {advantage:+.3f}  {outcome(episode)}"
        if episode.training_reward != episode.reward:
            line += f", but trained on {episode.training_reward:.3f}: it looks gamed ({episode.gamed})"
        say(line)
    say(group.status.message)
    say_if_sandbox(health)
    causes = diagnosis([Outcome.of(episode) for episode in group])
    for cause in causes:
        say(f"{arguments.with_flags(cause, args)}.")
    if not (group.status.ok and any(episode.graded for episode in group)):
        problem = "no attempt was graded" if group.status.ok else "the group is incomplete"
        raise GraphJinError(f"{problem}. `graphjin-env doctor` checks the server, and `debug` shows an episode.")
    if not is_informative(group):
        if causes:
            why = "Mend the model's output first."
        elif sampler:
            why = "Raise the temperature, or pick a task that the model sometimes solves."
        else:
            why = "That is expected of one fixed program; a sampling model (--policy) varies."
        say(f"The group is flat: its rewards are the same, so every advantage is 0 and it teaches nothing. {why}")
    return Exit.DONE


@contextlib.contextmanager
def _saving_trajectories(path: Path, episodes: Sequence[Episode], health: server_info.Health) -> Iterator[None]:
    """Write the graded ones of `episodes` once the block has filled the list, even if its run stops early.

    A path that cannot be written fails before the block. With nothing graded, an earlier file is left alone.
    """
    stopped: BaseException | None = None
    with contextlib.suppress(_NothingGraded), replacing(path, is_own=_is_from_rollout) as file:
        try:
            yield
        except (RunAborted, KeyboardInterrupt) as error:
            stopped = error
        if not (graded := [episode for episode in episodes if episode.graded]):
            raise _NothingGraded
        file.writelines(encode_record(_record(episode, health)) for episode in graded)
    if stopped:
        raise stopped


def _is_from_rollout(record: dict[str, Any]) -> bool:
    """An export holds trajectories too, but each of them names its run."""
    return kind_of(record) in _TRAJECTORY_KINDS and not record.get("run_id")


class _NothingGraded(Exception):
    pass


def _record(episode: Episode, health: server_info.Health) -> dict[str, Any]:
    """Return the server's trajectory, or else our episode. It names its side, so that `sft` can drop held-out ones."""
    if episode.trajectory:
        mark = {"split_side": side} if (side := server_info.side(health)) else {}
        return episode.trajectory | {"provenance": (episode.trajectory.get("provenance") or {}) | mark}
    if episode.trajectory_error:
        log.warning("%s has no trajectory: %s", episode.slug, episode.trajectory_error)
    return episode_record(episode, health)
