"""Run one episode and show each prompt, completion and tool call, the score and where the time went."""

from __future__ import annotations

import contextlib
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..sandbox import Solver
from . import _arguments as arguments
from ._debugger import Debugger
from ._policy_arguments import add_external_arguments, add_policy_arguments, player_from
from ._terminal import Exit, say, say_if_sandbox


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser)
    parser.add_argument("--task", help="a slug or a task id (default: a plain question)")
    parser.add_argument(
        "--out", type=Path, default="debug", metavar="DIR", help="gets a new numbered folder each time (default: debug)"
    )
    parser.add_argument("--profile", action="store_true", help="also write a cProfile of this process")
    arguments.add_timeout_argument(parser)
    arguments.add_force_argument(parser)
    add_policy_arguments(parser, reward_profile=None)
    add_external_arguments(parser)


def run(args: Namespace) -> Exit:
    with contextlib.ExitStack() as stack:
        player = stack.enter_context(player_from(args)) or (Solver() if args.sandbox else None)
        [server] = stack.enter_context(arguments.servers_from(args, hosted=player is None))
        task = arguments.task_from(server, args.task)
        health, debugger = server.health(), Debugger(args.out, say)
        with debugger.profiling() if args.profile else contextlib.nullcontext():
            episode = debugger.run(server, task, player, args.reward_profile, args.episode_timeout)
    say_if_sandbox(health)
    say(f"wrote {debugger.folder}")
    return Exit.DONE if episode.graded else Exit.FAILED
