"""POST /episodes: the sandbox asks the policy itself."""

from __future__ import annotations

import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread
from types import SimpleNamespace
from typing import Any

from ._agent import Agent, Observation
from ._pool import Episode
from ._session import REWARD_VERSION
from ._web import Refusal, Request

Policy = str | Callable[[Any], str]

_PROVIDER_CODES = {401: "provider_auth", 403: "provider_auth", 404: "provider_model_unavailable"}


def play(episode: Episode, agent: Agent, policy: Policy, request: Request) -> list[dict[str, Any]]:
    """Run the agent to its end, and return the provider's errors."""
    episode.delay(request)
    turns = agent.play()
    try:
        observation = next(turns)
        while True:
            observation = turns.send(_complete(policy, observation, request))
    except StopIteration:
        return []
    except _ProviderError as error:
        status, message = error.args
        # As on the real server, an outage is flagged, while a wrong URL or key is scored like a refusal.
        agent.status, agent.failure = "error", "environment_failure" if status >= 500 or status == 429 else ""
        code = _PROVIDER_CODES.get(status, "provider_transport")
        return [{"message": message, "extensions": {"code": code, "retryable": status not in _PROVIDER_CODES}}]


def result(
    episode: Episode, agent: Agent, errors: list[dict[str, Any]], options: dict[str, Any], dataset: dict[str, str]
) -> dict[str, Any]:
    stage, task = options.get("stage") or "executor", episode.session.task
    if stage not in ("executor", "distiller", "responder", "all"):
        raise Refusal(400, "invalid_stage", f"unknown stage {stage}")
    body = {"task_id": task.task_id, "slug": task.slug, **agent.outcome()}
    body["latency_ms"] = round(1000 * (time.monotonic() - episode.started))
    if options.get("include_response"):
        body["response"] = {"status": agent.status, "answer": agent.answer} | ({"errors": errors} if errors else {})
    if options.get("include_trajectory"):
        steps = [step for step in agent.steps if stage in ("all", step["stage"])]
        body["trajectory"] = {
            "schema_version": "graphjin.eval.trajectory/v1",
            "run_id": "",
            "task_id": task.task_id,
            "task_slug": task.slug,
            "repeat": options.get("repeat") or 0,
            "instruction": task.prompt,
            "category": task.category,
            "difficulty": task.difficulty,
            "steps": [{"index": index, **step} for index, step in enumerate(steps)] or None,
            **{key: body[key] for key in ("status", "answer", "pass", "reward")},
            "reward_version": REWARD_VERSION,
            "reward_profile": episode.session.profile,
            "prompts_recorded": bool(agent.steps),
            "authorship_resolved": bool(agent.steps),
            "provenance": {},
            "dataset": dataset,
        }
    return body


class _ProviderError(Exception):
    """Holds the provider's status (0 for none) and a message."""


def _complete(policy: Policy, observation: Observation, request: Request) -> str:
    """Ask the policy on another thread, so that hanging up still cancels the episode."""
    answer: Future[str] = Future()

    def ask() -> None:
        try:
            answer.set_result(
                _chat(policy, observation) if isinstance(policy, str) else policy(SimpleNamespace(**observation))
            )
        except urllib.error.HTTPError as error:
            error.close()
            answer.set_exception(_ProviderError(error.code, str(error)))
        except (OSError, http.client.HTTPException) as error:
            answer.set_exception(_ProviderError(0, str(error)))
        except Exception as error:
            answer.set_exception(_ProviderError(500, repr(error)))

    Thread(target=ask, daemon=True).start()
    while not wait([answer], 0.05).done:
        request.check_connected()
    return answer.result()


def _chat(base_url: str, observation: Observation) -> str:
    """One chat completion, asked for as the real server does: unstreamed, greedy, and with one forced tool."""
    tool = {"name": "__axOutput", "parameters": observation["response_format"]["schema"]["schema"]}
    body = {
        "model": "policy",
        "messages": observation["messages"],
        "temperature": 0,
        "tools": [{"type": "function", "function": tool}],
        "tool_choice": {"type": "function", "function": {"name": tool["name"]}},
    }
    headers = {"Content-Type": "application/json", "Authorization": "Bearer unused"}
    request = urllib.request.Request(f"{base_url.rstrip('/')}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        message = json.load(response)["choices"][0]["message"]
    calls = message.get("tool_calls")
    return str(calls[0]["function"]["arguments"] if calls else message.get("content") or "")
