"""The flags that set up a model as the policy."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace

from .._policies._openai import OpenAIPolicy
from .._policies._policy import Completer
from .._protocol._endpoint import REWARD_PROFILES
from ._arguments import UsageError, number


def add_policy_arguments(parser: ArgumentParser, *, reward_profile: str | None) -> None:
    parser.add_argument(
        "--reward-profile",
        choices=REWARD_PROFILES,
        default=reward_profile,
        help=f"default: {reward_profile or 'as served'}",
    )
    group = parser.add_argument_group("a policy, which drives step mode")
    group.add_argument("--policy", metavar="URL", help="an OpenAI-compatible endpoint")
    group.add_argument("--model", metavar="NAME", help="the model to ask there")
    group.add_argument("--temperature", type=number(float, 0), metavar="T", help="default: the endpoint's")
    group.add_argument("--max-tokens", type=number(int, 1), metavar="N", help="for one completion")
    group.add_argument("--api-key-env", metavar="NAME", help="the variable that holds the key (default OPENAI_API_KEY)")
    group.add_argument(
        "--no-response-format", action="store_true", default=None, help="leave out the stage's JSON schema"
    )


def policy_from(args: Namespace) -> Completer | None:
    if args.policy is None:
        for flag in "model", "temperature", "max_tokens", "api_key_env", "no_response_format":
            if getattr(args, flag) is not None:
                raise UsageError(f"--{flag.replace('_', '-')} needs --policy; a hosted server has its own GJ_AGENT_*")
        return None
    if not args.model:
        raise UsageError("--policy needs --model")
    if args.api_key_env and args.api_key_env not in os.environ:
        raise UsageError("--api-key-env must name a variable that is set")
    return OpenAIPolicy(
        args.policy,
        args.model,
        api_key_env=args.api_key_env or "OPENAI_API_KEY",
        response_format=not args.no_response_format,
        temperature=args.temperature,
        max_tokens=args.max_tokens,
    )
