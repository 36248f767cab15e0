"""Run each task once and print its reward."""

from __future__ import annotations

import contextlib
import statistics
from argparse import ArgumentParser, Namespace
from collections import Counter

from .._core.scheduling.faults import shows_the_model_works
from .._core.types import server_info
from .._core.types.episode import Episode, usage
from .._core.types.words import tally
from ..evaluation._selection import choose_tasks
from ..sandbox import PolicyServer
from . import _arguments as arguments
from ._policy_arguments import add_external_arguments, add_policy_arguments, player_from
from ._terminal import Exit, note, outcome, progress, say, say_if_sandbox
from ._trajectories import saving_trajectories


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser, many_servers=True)
    parser.add_argument(
        "--limit",
        type=arguments.number(int, 0),
        default=5,
        metavar="N",
        help="a fixed sample of N tasks (default 5; 0 for all)",
    )
    parser.add_argument("--trajectories", metavar="FILE", help="write the graded episodes here, for `sft`")
    arguments.add_runner_arguments(parser)
    arguments.add_force_argument(parser)
    add_policy_arguments(parser, reward_profile=None)
    add_external_arguments(parser)


def run(args: Namespace) -> Exit:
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
        with (
            saving_trajectories(args.trajectories, episodes, health) if args.trajectories else contextlib.nullcontext()
        ):
            try:
                with progress(runner):
                    runner.run(tasks)
            finally:
                order = {task.task_id: position for position, task in enumerate(tasks)}
                episodes.sort(key=lambda episode: order.get(episode.task_id, 0))
                _print(episodes, len(tasks), health)

    errors = [episode.error for episode in episodes if episode.error]
    if errors and not (all(error.suspect for error in errors) and any(map(shows_the_model_works, episodes))):
        note(
            "error: some episodes were not graded. Check the causes above, the server's log and the policy's endpoint."
        )
    elif {episode.status for episode in episodes if episode.status == "error" or usage(episode)[0]} == {"error"}:
        # A request that the server refused before any model call does not count.
        check = "what the model writes with `graphjin-env debug`" if player else "the server's GJ_AGENT_* variables"
        note(f"error: every episode ended in status error. Check {check}; `graphjin-env doctor` helps.")
    else:
        return Exit.DONE
    return Exit.FAILED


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
