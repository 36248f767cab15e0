"""Collect one group of step episodes and print its rewards and advantages."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from .._core.types.group import group_advantages, is_informative
from ..errors import RunAborted
from ..evaluation._findings import diagnosis
from ..evaluation._outcome import Outcome
from ..sandbox import Solver
from ..sandbox._policy_server import fixed_completion
from . import _arguments as arguments
from ._policy_arguments import add_policy_arguments, policy_from
from ._terminal import Exit, note, outcome, say, say_if_sandbox


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser)
    parser.add_argument("--slug", "--task", metavar="TASK", help="a slug or a task id (default: a plain question)")
    parser.add_argument("--group", type=arguments.number(int, 1), default=4, metavar="N", help="attempts (default 4)")
    parser.add_argument("--program-file", metavar="FILE", help="JavaScript to send at every turn, in place of a policy")
    arguments.add_runner_arguments(parser)
    add_policy_arguments(parser, reward_profile="rl")


def run(args: Namespace) -> Exit:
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
        note(f"error: {problem}. `graphjin-env doctor` checks the server, and `debug` shows an episode.")
        return Exit.FAILED
    if not is_informative(group):
        if causes:
            why = "Mend the model's output first."
        elif sampler:
            why = "Raise the temperature, or pick a task that the model sometimes solves."
        else:
            why = "That is expected of one fixed program; a sampling model (--policy) varies."
        say(f"The group is flat: its rewards are the same, so every advantage is 0 and it teaches nothing. {why}")
    return Exit.DONE
