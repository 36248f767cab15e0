"""The flags that set up a model as the policy."""

from __future__ import annotations

import contextlib
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from typing import Any

from .._core.policies.openai import OpenAIPolicy
from .._core.transport.endpoint import REWARD_PROFILES
from .._core.types import strict_json
from ..external import MAX_TURNS, ChatAgent
from ..sandbox._tool_solver import ToolSolver
from ._arguments import UsageError, number

# These flags go into each request under their own names.
_REQUEST_FLAGS = ("temperature", "top_p", "seed", "max_tokens", "max_completion_tokens")


def add_policy_arguments(parser: ArgumentParser, *, reward_profile: str | None) -> None:
    parser.add_argument(
        "--reward-profile",
        choices=REWARD_PROFILES,
        default=reward_profile,
        help=f"default: {reward_profile or 'as served'}",
    )
    add_model_arguments(parser, "a policy, which drives step mode")


def add_external_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("external episodes, on a server started with --external")
    group.add_argument("--external", action="store_true", help="the model of --policy calls the world's tools itself")
    group.add_argument(
        "--max-turns", type=number(int, 1), metavar="N", help=f"model calls in such an episode (default {MAX_TURNS})"
    )


def add_model_arguments(parser: ArgumentParser, title: str) -> None:
    group = parser.add_argument_group(title)
    group.add_argument("--policy", metavar="URL", help="an OpenAI-compatible endpoint")
    group.add_argument("--model", metavar="NAME", help="the model to ask there")
    group.add_argument("--temperature", type=number(float, 0), metavar="T", help="default: the endpoint's")
    group.add_argument("--top-p", type=number(float, 0, 1), metavar="P", help="default: the endpoint's")
    group.add_argument("--seed", type=number(int, 0), metavar="N", help="attempts differ, and a rerun repeats them")
    limit = group.add_mutually_exclusive_group()
    limit.add_argument("--max-tokens", type=number(int, 1), metavar="N", help="for one completion")
    limit.add_argument(
        "--max-completion-tokens", type=number(int, 1), metavar="N", help="the same, for OpenAI's reasoning models"
    )
    group.add_argument("--extra-body", type=_json_object, metavar="JSON", help="more fields for each request")
    group.add_argument(
        "--api-key-env",
        metavar="NAME",
        help="the variable that holds the key (default: OPENAI_API_KEY, for OpenAI and this machine)",
    )
    group.add_argument(
        "--no-response-format", action="store_true", default=None, help="leave out the stage's JSON schema"
    )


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


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := strict_json.loads(text.encode()), dict):
            return value
    raise ArgumentTypeError("""expected a JSON object, such as '{"top_k": 20}'""")
