"""List the tasks that a server serves."""

from __future__ import annotations

import dataclasses
from argparse import ArgumentParser, Namespace
from collections import Counter

from .._core.types.words import counted, tally
from ..evaluation._selection import choose_tasks
from . import _arguments as arguments
from ._terminal import Exit, note, say, say_json


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser)
    arguments.add_task_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON array, with every field")
    parser.set_defaults(policy=None)


def run(args: Namespace) -> Exit:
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
