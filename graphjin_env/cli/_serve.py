"""The commands that serve a stand-in: `sandbox` and `policy-server`."""

from __future__ import annotations

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import NoReturn

from ..sandbox import PolicyServer, Sandbox, Solver
from ..sandbox._pool import CATALOG_FAULT, FAULTS
from ._arguments import UsageError, duration, number, program_from
from ._terminal import say


def add_sandbox_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("as on the real server").add_argument
    add("--listen", default="127.0.0.1:8090", metavar="HOST:PORT", help="default: %(default)s")
    add("--pool", type=number(int, 1), default=2, metavar="N", help="worlds (default 2)")
    add("--step", action="store_true", help="serve step episodes; hosted ones then fail")
    add("--external", action="store_true", help="serve external episodes")
    add("--split", default="none", help="none (default) or auto:RATIO")
    add("--side", choices=("train", "eval"), default="train", help="default: train")
    add("--step-timeout", type=duration, default=300.0, metavar="S", help="reclaim an idle step episode (default 5m)")
    add("--external-timeout", type=duration, default=600.0, metavar="S", help="the length of a lease (default 10m)")
    add("--support-model", action="store_true", help="leave only the executor stage to the policy")
    add = parser.add_argument_group("the sandbox's own").add_argument
    add("--engine", choices=("plain", "ax"), default="plain", help="ax runs real JavaScript, and needs axllm")
    add("--policy", metavar="URL", help="the endpoint that plays hosted episodes (default: the scripted solver)")
    add("--policy-key", default="unused", metavar="KEY", help="its bearer key; '' is a server that has none")
    add("--error-rate", type=number(float, 0, 1), default=0.0, metavar="X", help="of the scripted solver")
    add("--prompt-bytes", type=number(int, 0), default=0, metavar="N", help="pad prompts; real ones have about 17000")
    add("--latency", type=number(float, 0), default=0.0, metavar="S", help="an episode's median")
    add("--fault-rate", type=number(float, 0, 1), default=0.0, metavar="X", help="the share of episodes with a fault")
    add("--faults", nargs="+", choices=(*FAULTS, CATALOG_FAULT), default=FAULTS, help="default: all but the last")
    add("--seed", type=int, default=0, metavar="N", help="for latency, faults and the solver")


def run_sandbox(args: Namespace) -> NoReturn:
    """Serve the stand-in for a GraphJin environment. Its rewards are not GraphJin scores."""
    options = {name: value for name, value in vars(args).items() if name not in ("command", "policy", "error_rate")}
    _serve("sandbox", lambda: Sandbox(policy=args.policy or Solver(args.error_rate, args.seed), **options))


def add_policy_server_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--listen", default="127.0.0.1:8099", metavar="HOST:PORT", help="default: %(default)s")
    parser.add_argument("--program", metavar="FILE", help="JavaScript (default: a program that counts the accounts)")


def run_policy_server(args: Namespace) -> NoReturn:
    """Serve a fake OpenAI-compatible policy that always answers with one program."""
    _serve("fake policy", lambda: PolicyServer(program_from(args.program), listen=args.listen))


def _serve(name: str, start: Callable[[], Sandbox | PolicyServer]) -> NoReturn:
    try:
        server = start()
    except (ValueError, ImportError) as error:
        raise UsageError(error) from None
    with server:
        say(f"{name} listening on {server.url}")
        while True:
            time.sleep(0.5)
