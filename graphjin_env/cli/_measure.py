"""Measure a checkpoint: its pass rate, with an interval and the noise floor."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from ..evaluation import measure
from ..evaluation._selection import choose_tasks
from ..evaluation._summary import figures
from ..sandbox import Solver
from . import _arguments as arguments
from ._arguments import number
from ._policy_arguments import add_external_arguments, add_policy_arguments, player_from
from ._terminal import Exit, note, progress, say, say_json


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser, many_servers=True)
    parser.add_argument("--repeats", type=number(int, 1), default=3, metavar="K", help="attempts a task (default 3)")
    arguments.add_task_arguments(parser)
    parser.add_argument("--label", default="", help="the checkpoint's name, for the log and the report")
    parser.add_argument("--out", metavar="RUN.jsonl", help="write a run log")
    parser.add_argument("--resume", action="store_true", help="continue the log that --out names; --repeats may rise")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--min-pass-rate", type=number(float, 0, 1), metavar="X", help="exit 4 below this fraction")
    arguments.add_runner_arguments(parser)
    arguments.add_force_argument(parser)
    add_policy_arguments(parser, reward_profile="rl")
    add_external_arguments(parser)


def run(args: Namespace) -> Exit:
    if args.resume and not args.out:
        raise arguments.UsageError("--resume needs --out")
    with (
        player_from(args, error_rate=0.3) as player,
        arguments.servers_from(args, hosted=player is None, policy=Solver(0.3)) as servers,
        arguments.runner_from(args, servers, player, include_trajectory=True) as runner,
    ):
        resuming = args.out if args.resume else None
        tasks = choose_tasks(servers[0].base_url, runner.tasks(), **arguments.task_filters(args), resuming=resuming)
        options = {name: getattr(args, name) for name in ("repeats", "label", "out", "resume")}
        try:
            with progress(runner):
                summary = measure(runner, tasks=tasks, **options).summary
        except KeyboardInterrupt:
            if args.out:
                note(f"{args.out} has every finished episode; add --resume to go on")
            raise

    if args.json:
        say_json(summary.to_json())
    else:
        say(arguments.with_flags(figures(summary), args))
    for warning in summary.warnings:
        note(f"warning: {warning}")
    if summary.pass_rate is None or not summary.graded:
        note("error: no episode was graded")
        return Exit.FAILED
    below = args.min_pass_rate is not None and summary.pass_rate < args.min_pass_rate - 1e-12
    if below:
        note(f"the pass rate {summary.pass_rate:.4f} is below --min-pass-rate {args.min_pass_rate:g}")
    return Exit.UNGRADED if summary.missing else Exit.BELOW_GATE if below else Exit.DONE
