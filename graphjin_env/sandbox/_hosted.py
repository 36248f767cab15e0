"""POST /episodes: the sandbox asks the policy itself."""

from __future__ import annotations

import contextlib
import http.client
import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread
from types import SimpleNamespace
from typing import Any

from ._agent import Agent
from ._pool import OpenEpisode
from ._web import Refusal, Request

Policy = str | Callable[[Any], str]

# The server guesses the cause from an error's words. The first match wins, and anything else is an `agent_error`.
_PROVIDER_CODES = {
    "provider_quota": r"^HTTP 402|quota|billing",
    "provider_auth": r"^HTTP 40[13]",
    "provider_rate_limit": r"^HTTP 429",
    "provider_5xx": r"^HTTP 5",
    "provider_model_unavailable": r"model_not_found|model .*(not found|does not exist)",
    "provider_timeout": r"^HTTP 408|timed out",
    "provider_transport": r"^no reply",
}


def play(episode: OpenEpisode, agent: Agent, policy: Policy, key: str, request: Request) -> None:
    """Run the agent to its end, with `policy` as its model."""
    episode.delay(request)
    if not key:
        agent.fail("agent_error", "agent provider API key is not configured")
        return
    repeat = request.json().get("repeat") or 0
    observation = agent.advance()
    while observation and not episode.ended.is_set():
        # The policy is asked on another thread, so that hanging up still cancels the episode.
        answer: Future[str] = Future()
        state = SimpleNamespace(**observation, repeat=repeat)
        Thread(target=_ask, args=(policy, key, state, answer), daemon=True).start()
        while not wait([answer], 0.05).done:
            request.check_connected()
        if error := answer.exception():
            codes = (code for code, words in _PROVIDER_CODES.items() if re.search(words, str(error)))
            agent.fail(next(codes, "agent_error"), str(error))
            return
        observation = agent.advance(answer.result())


def result(
    episode: OpenEpisode, agent: Agent, options: dict[str, Any], dataset: dict[str, str], reward_version: str
) -> dict[str, Any]:
    stage, task = options.get("stage") or "executor", episode.session.task
    if stage not in ("executor", "distiller", "responder", "all"):
        raise Refusal(400, "invalid_stage", f"unknown stage {stage}")
    body = {"task_id": task.task_id, "slug": task.slug, **agent.outcome()}
    body["latency_ms"] = round(1000 * (time.monotonic() - episode.started))
    if options.get("include_response"):
        errors = {"errors": agent.errors} if agent.errors else {}
        body["response"] = {"status": agent.status, "answer": agent.answer, **errors}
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
            "reward_version": reward_version,
            "reward_profile": episode.session.profile,
            "prompts_recorded": bool(agent.steps),
            "authorship_resolved": bool(agent.steps),
            "provenance": {},
            "dataset": dataset,
        }
    return body


def _ask(policy: Policy, key: str, state: SimpleNamespace, answer: Future[str]) -> None:
    """Set the answer to the completion, or to an error in the words that the server would get."""
    try:
        answer.set_result(_chat(policy, key, state) if isinstance(policy, str) else policy(state))
    except urllib.error.HTTPError as error:
        words = error.reason
        with error, contextlib.suppress(OSError, http.client.HTTPException):
            words = error.read(2000).decode(errors="replace").strip() or words
        answer.set_exception(OSError(f"HTTP {error.code}: {words}"))
    except (OSError, http.client.HTTPException) as error:
        answer.set_exception(OSError(f"no reply from the provider: {error}"))
    except Exception as error:
        answer.set_exception(OSError(f"HTTP 500: {error!r}"))


def _chat(base_url: str, key: str, state: SimpleNamespace) -> str:
    """One chat completion, asked for as the real server does: unstreamed, greedy, and with one forced tool."""
    tool = {"name": "__axOutput", "parameters": state.response_format["schema"]["schema"]}
    body = {
        "model": "policy",
        "messages": state.messages,
        "temperature": 0,
        "tools": [{"type": "function", "function": tool}],
        "tool_choice": {"type": "function", "function": {"name": tool["name"]}},
    }
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(f"{base_url.rstrip('/')}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        message = json.load(response)["choices"][0]["message"]
    calls = message.get("tool_calls")
    return str(calls[0]["function"]["arguments"] if calls else message.get("content") or "")
