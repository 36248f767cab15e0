"""Check a server: run one episode in each mode, and say what to change."""

from __future__ import annotations

import dataclasses
from argparse import ArgumentParser, Namespace

from .._diagnostics._doctor import diagnose
from .._model._health import lookup, pool_size, side
from . import _arguments as arguments
from ._terminal import Exit, say, say_if_sandbox, say_json


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser)
    parser.add_argument(
        "--timeout", type=arguments.duration, default=120.0, metavar="S", help="for each check (default 120)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, for a bug report")


def run(args: Namespace) -> Exit:
    with arguments.urls_from(args, step=True, external=True) as (url,):
        found = diagnose(url, dict(args.header), wait=args.wait, timeout=args.timeout)
    if args.json:
        say_json(dataclasses.asdict(found))
        return Exit.DONE if found.ok else Exit.FAILED

    health = found.health
    facts = {
        "version": lookup(health, "build.version") or "not given",
        "reward": f"{health.get('reward_version')}, profile {health.get('reward_profile')}",
        "pool": f"{pool_size(health)} worlds",
        "suite": f"{lookup(health, 'suite.version') or 'unnamed'}, {health.get('tasks')} tasks served",
        "split": f"{lookup(health, 'capabilities.split')}, {side(health)} side" if side(health) else "none",
    }
    for name, value in {"server": found.url, **(facts if pool_size(health) else {}), **found.modes}.items():
        say(f"{name:9} {value}")
    for finding in found.findings:
        say("\n{level}: {message}\n  remedy: {remedy}".format(**finding))
    say("\nThis server gives graded episodes." if found.ok else "\nNo mode gave a graded episode.")
    say_if_sandbox(health)
    return Exit.DONE if found.ok else Exit.FAILED
