"""Check a server, with one episode in each mode, and a model's endpoint. Say what to change."""

from __future__ import annotations

import dataclasses
from argparse import ArgumentParser, Namespace

from .._core.types.server_info import lookup, pool_size, side
from . import _arguments as arguments
from ._policy_arguments import add_model_arguments, policy_from
from ._policy_doctor import PolicyDiagnosis, diagnose_policy
from ._server_doctor import Diagnosis, diagnose
from ._terminal import Exit, say, say_if_sandbox, say_json


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser)
    parser.add_argument(
        "--timeout", type=arguments.duration, default=120.0, metavar="S", help="for each check (default 120)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, for a bug report")
    add_model_arguments(parser, "a model's endpoint to check, even if the server is down")


def run(args: Namespace) -> Exit:
    policy = policy_from(args, timeout=args.timeout, retries=0)
    with arguments.urls_from(args, step=True, external=True) as (url,):
        found = diagnose(url, dict(args.header), wait=args.wait, timeout=args.timeout)
    if not args.json:
        _say_server(found)
    endpoint = diagnose_policy(policy) if policy else None
    ok = found.ok and (endpoint is None or endpoint.ok)
    if args.json:
        say_json(dataclasses.asdict(found) | ({"ok": ok, "policy": dataclasses.asdict(endpoint)} if endpoint else {}))
    elif endpoint:
        _say_policy(endpoint)
    return Exit.DONE if ok else Exit.FAILED


def _say_server(found: Diagnosis) -> None:
    health = found.health
    facts = {
        "version": lookup(health, "build.version") or "not given",
        "reward": f"{health.get('reward_version')}, profile {health.get('reward_profile')}",
        "pool": f"{pool_size(health)} worlds",
        "suite": f"{lookup(health, 'suite.version') or 'unnamed'}, {health.get('tasks')} tasks served",
        "split": f"{lookup(health, 'capabilities.split')}, {side(health)} side" if side(health) else "none",
    }
    _say_results({"server": found.url, **(facts if pool_size(health) else {}), **found.modes}, found.findings)
    say("\nThis server gives graded episodes." if found.ok else "\nNo mode gave a graded episode.")
    say_if_sandbox(health)


def _say_policy(found: PolicyDiagnosis) -> None:
    say("")
    _say_results({"policy": found.url, "model": found.model, **found.checks}, found.findings)
    say("\nThis endpoint can be a policy." if found.ok else "\nThis endpoint cannot be a policy as it is set up.")


def _say_results(facts: dict[str, str], findings: list[dict[str, str]]) -> None:
    for name, value in facts.items():
        say(f"{name:9} {value}")
    for finding in findings:
        say("\n{level}: {message}\n  remedy: {remedy}".format(**finding))
