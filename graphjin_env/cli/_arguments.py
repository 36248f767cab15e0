"""The flags that several commands share, and the servers and the policy that they name."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._core.policies.openai import OpenAIPolicy
from .._core.policies.policy import Completer
from .._core.transport.endpoint import DEFAULT_URL, REWARD_PROFILES
from .._core.types import server_info, strict_json
from .._core.types.values import Task
from ..client import Environment
from ..errors import FailureKind, GraphJinError
from ..evaluation._measure import choose_tasks
from ..external import MAX_TURNS, ChatAgent
from ..runner import Runner
from ..sandbox import Sandbox
from ..sandbox._policy_server import ToolSolver
from ._terminal import note

_SANDBOX_POOL = 8
_REQUEST_FLAGS = ("temperature", "top_p", "seed", "max_tokens", "max_completion_tokens")  # sent under these names
_PLAIN_ENGINE = (
    "is a sandbox on the plain engine, which cannot follow most programs that a real model writes; use --engine ax"
)


class UsageError(Exception):
    """Flags that do not go together."""


def add_server_arguments(parser: ArgumentParser, *, many_servers: bool = False) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    more = "; repeat it for several servers" * many_servers
    add("--env", action="append", metavar="URL", help=f"default: $GRAPHJIN_ENV_URL or {DEFAULT_URL}{more}")
    add("--sandbox", action="store_true", help="use the embedded stand-in; its rewards are not GraphJin's")
    add = parser.add_argument
    add("--engine", choices=("plain", "ax"), help="of --sandbox (default plain); ax runs real JavaScript with axllm")
    add_connection_arguments(parser)
    parser.set_defaults(many_servers=many_servers, external=False)


def add_connection_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--header", action="append", type=_header, default=[], metavar="'NAME: VALUE'", help="for a proxy")
    add("--wait", type=number(float, 0), default=5.0, metavar="S", help="for a booting server (default 5)")


def add_task_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--limit", type=number(int, 0), default=0, metavar="N", help="a fixed sample of N tasks (0 for all)")
    add("--category", action="append", default=[], help="only this category; repeatable")
    add("--difficulty", action="append", default=[], help="only this difficulty, such as T1; repeatable")
    add("--family", action="append", default=[], help="only this family, such as mined-confirmed; repeatable")
    add("--task", action="append", default=[], help="only this slug or task id; repeatable")


def add_force_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="run hosted episodes even on a --step server")


def add_runner_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--concurrency", type=number(int, 1), metavar="N", help="worlds to use (default: the whole pool)")
    add("--retries", type=number(int, 0), default=2, metavar="N", help="after a fault (default 2)")
    add("--patience", type=duration, metavar="S", help="wait an outage out for so long (default 120)")
    add_timeout_argument(parser)


def add_timeout_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--episode-timeout", type=duration, metavar="S", help="end an episode that takes longer")


def add_policy_arguments(parser: ArgumentParser, *, reward_profile: str | None) -> None:
    shown = reward_profile or "as served"
    parser.add_argument("--reward-profile", choices=REWARD_PROFILES, default=reward_profile, help=f"default: {shown}")
    add_model_arguments(parser, "a policy, which drives step mode")


def add_external_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("external episodes, on a server started with --external").add_argument
    add("--external", action="store_true", help="the model of --policy calls the world's tools itself")
    add("--max-turns", type=number(int, 1), metavar="N", help=f"model calls in such an episode (default {MAX_TURNS})")


def add_model_arguments(parser: ArgumentParser, title: str) -> None:
    group = parser.add_argument_group(title)
    add, limit = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--policy", metavar="URL", help="an OpenAI-compatible endpoint")
    add("--model", metavar="NAME", help="the model to ask there")
    add("--temperature", type=number(float, 0), metavar="T", help="default: the endpoint's")
    add("--top-p", type=number(float, 0, 1), metavar="P", help="default: the endpoint's")
    add("--seed", type=number(int, 0), metavar="N", help="attempts differ, and a rerun repeats them")
    limit("--max-tokens", type=number(int, 1), metavar="N", help="for one completion")
    limit("--max-completion-tokens", type=number(int, 1), metavar="N", help="the same, for OpenAI's reasoning models")
    add("--extra-body", type=_json_object, metavar="JSON", help="more fields for each request")
    by_default = "OPENAI_API_KEY, for OpenAI and this machine"
    add("--api-key-env", metavar="NAME", help=f"the variable that holds the key (default: {by_default})")
    add("--no-response-format", action="store_true", default=None, help="leave out the stage's JSON schema")


def runner_from(
    args: Namespace, servers: list[Environment], player: Completer | ChatAgent | None, **options: Any
) -> Runner:
    for name in "concurrency", "retries", "patience", "episode_timeout", "reward_profile":
        options[name] = getattr(args, name)
    options["agent" if isinstance(player, ChatAgent) else "policy"] = player
    return Runner(servers, **options)


def task_filters(args: Namespace) -> dict[str, Any]:
    """The flags of `add_task_arguments`, as `choose_tasks` takes them."""
    kinds = {"categories": args.category, "difficulties": args.difficulty, "families": args.family}
    return {"names": args.task, **kinds, "limit": args.limit}


def task_from(server: Environment, name: str | None) -> Task:
    """The task with this slug or id, or else a plain question."""
    [task] = choose_tasks(server.base_url, server.tasks(), names=[name] if name else [], limit=1)
    return task


def program_from(path: str | None) -> str | None:
    if not path:
        return None
    data = Path(path).read_bytes()
    try:
        program = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise GraphJinError(f"{path} is not UTF-8 or UTF-16 text") from None
    if not program.strip():
        raise GraphJinError(f"{path} is empty")
    return program


@contextlib.contextmanager
def urls_from(args: Namespace, **sandbox: Any) -> Iterator[list[str]]:
    """The servers' URLs. With --sandbox, one is started with these options."""
    if args.sandbox:
        with Sandbox(_SANDBOX_POOL, engine=args.engine or "plain", **sandbox) as box:
            yield [box.url]
    elif args.engine:
        raise UsageError("--engine needs --sandbox; a sandbox that runs by itself takes it as `sandbox --engine`")
    elif args.env and len(args.env) > 1 and not args.many_servers:
        raise UsageError("this command takes one --env")
    else:
        yield args.env or [os.environ.get("GRAPHJIN_ENV_URL") or DEFAULT_URL]


@contextlib.contextmanager
def servers_from(args: Namespace, *, hosted: bool, **sandbox: Any) -> Iterator[list[Environment]]:
    """The servers, once they are ready. Some may be down, as long as one is not."""
    with urls_from(args, step=not (hosted or args.external), external=args.external, **sandbox) as urls:
        servers = [Environment(url, headers=dict(args.header)) for url in urls]
        errors = []
        for server in servers:
            try:
                health = server.wait_until_ready(args.wait)
            except GraphJinError as error:
                errors.append(error)
                continue
            if args.policy and not args.external and server_info.is_plain_sandbox(health):
                note(f"warning: {server.base_url} {_PLAIN_ENGINE}")
            if hosted and server_info.serves(health, "step") and not args.force:
                remedy = "Give --policy URL --model NAME to drive step mode, or --force to try anyway"
                raise GraphJinError(f"{server.base_url} {server_info.HOSTED_ON_STEP}. {remedy}.")
        if len(errors) == len(servers):
            hint = "\nStart a server, give its address with --env, or try --sandbox."
            raise GraphJinError(f"{errors[0]}{hint * (errors[0].kind is FailureKind.UNREACHABLE)}")
        yield servers


def policy_from(args: Namespace, **settings: Any) -> OpenAIPolicy | None:
    """The policy that the flags describe, if they do. `settings` are more arguments for OpenAIPolicy."""
    if args.policy is None:
        for flag in "model", *_REQUEST_FLAGS, "extra_body", "api_key_env", "no_response_format":
            if getattr(args, flag) is not None:
                raise UsageError(f"--{flag.replace('_', '-')} needs --policy; a hosted server has its own GJ_AGENT_*")
        return None
    if not args.model:
        raise UsageError("--policy needs --model")
    if args.api_key_env and args.api_key_env not in os.environ:
        raise UsageError("--api-key-env must name a variable that is set")
    options = {name: getattr(args, name) for name in _REQUEST_FLAGS}
    for name in args.extra_body or ():
        if name == "model" or options.get(name) is not None:
            raise UsageError(f"--extra-body and --{name.replace('_', '-')} both set {name}")
    return OpenAIPolicy(
        args.policy,
        args.model,
        api_key_env=args.api_key_env,
        response_format=not args.no_response_format,
        extra_body=args.extra_body,
        **options,
        **settings,
    )


@contextlib.contextmanager
def player_from(args: Namespace, *, error_rate: float = 0.0) -> Iterator[OpenAIPolicy | ChatAgent | None]:
    """The policy, or under --external its agent. The sandbox has a scripted model for that, with this `error_rate`."""
    policy, max_turns = policy_from(args), args.max_turns or MAX_TURNS
    if not args.external:
        if args.max_turns:
            raise UsageError("--max-turns needs --external")
        yield policy
    elif policy:
        yield ChatAgent(policy, None, max_turns)
    elif args.sandbox:
        with ToolSolver(error_rate) as model:
            yield ChatAgent(OpenAIPolicy(model.url, "scripted-solver", api_key="", seed=0), None, max_turns)
    else:
        raise UsageError("--external needs --policy URL --model NAME, or --sandbox for a scripted model")


def with_flags(message: object, args: Namespace) -> str:
    """A library's message, with each argument that it names as `name=` or `name=True` turned into our flag."""

    def flag(match: re.Match[str]) -> str:
        return "--" + match[1].replace("_", "-") if match[1] in args else match[0]

    return re.sub(r"`(\w+)=(?:True)?`", flag, str(message))


def number(kind: type[int] | type[float], low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError, OverflowError):
            if low <= kind(text) <= high and math.isfinite(kind(text)):
                return kind(text)
        bounds = f"from {low:g} to {high:g}" if high < math.inf else f"of at least {low:g}"
        raise ArgumentTypeError(f"expected a {'whole ' * (kind is int)}number {bounds}, not {text!r}")

    return parse


def duration(text: str) -> float:
    """Seconds, or a duration as the real server takes it, such as 90s or 1m30s."""
    units = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "": 1}
    part = r"(\d+(?:\.\d+)?)(ms|s|m|h|$)"
    if re.fullmatch(f"(?:{part})+", text) and (seconds := sum(float(n) * units[u] for n, u in re.findall(part, text))):
        return seconds
    raise ArgumentTypeError(f"expected a positive duration such as 30, 90s or 5m, not {text!r}")


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise ArgumentTypeError("expected 'NAME: VALUE'")
    return name.strip(), value.strip()


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := strict_json.loads(text.encode()), dict):
            return value
    raise ArgumentTypeError("""expected a JSON object, such as '{"top_k": 20}'""")
