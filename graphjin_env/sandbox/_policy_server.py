"""Fake OpenAI-compatible models: one that always answers with the same program, and one that calls tools."""

from __future__ import annotations

import json
import random
import time
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._database import card_id
from ._solver import by_prompt, solution, wrong_query
from ._tasks import suite
from ._web import Refusal, Request, Response, WebServer, event_stream

_MODEL = "policy"  # It answers to other names too, but a reply always says which model gave it.
_TOKEN_LENGTH = 4  # in characters
_VOCABULARY_SIZE = 256  # It is small, so that the ids fit whatever tiny model a test trains.


class PolicyServer(WebServer):
    """A stand-in for vLLM that always writes `program`, for checking a loop without a model.

    Its token ids and logprobs are made up, and it takes weights and LoRA adapters without reading them.
    `url` works with and without /v1.
    """

    def __init__(self, program: str | None = None, *, listen: str = "127.0.0.1:0") -> None:
        self._completion = fixed_completion(program)
        self._version, self._has_weights, self._pause_mode = "default", True, ""
        self._adapters: dict[str, str] = {}  # the folder of each one that is loaded
        self._unloaded: set[str] = set()
        self._routes: dict[str, Callable[[Request, dict[str, Any]], Response]] = {
            "GET /models": self._list_models,
            "POST /chat/completions": self._chat,
            "POST /pause": self._pause,
            "POST /resume": self._resume,
            "POST /collective_rpc": self._reload_weights,
            "POST /update_weight_version": self._label_weights,
            "POST /reset_prefix_cache": lambda *_: Response({"success": True}),
            "POST /load_lora_adapter": self._load_adapter,
            "POST /unload_lora_adapter": self._unload_adapter,
        }
        super().__init__(listen, self._respond)

    def _respond(self, request: Request) -> Response:
        if not (handler := self._routes.get(f"{request.command} {request.path.removeprefix('/v1').rstrip('/')}")):
            return _error(404, f"there is no {request.command} {request.path}")
        try:
            return handler(request, request.json(limit=None))
        except (Refusal, AttributeError, LookupError, TypeError, ValueError):
            return _error(400, f"the body is not what {request.path} takes")

    def _list_models(self, *_: object) -> Response:
        models = [{"id": _MODEL, "root": _MODEL, "parent": None}]
        models += [{"id": name, "root": folder, "parent": _MODEL} for name, folder in list(self._adapters.items())]
        common = {"object": "model", "created": 0, "owned_by": "vllm"}
        return Response({"object": "list", "data": [model | common for model in models]})

    def _chat(self, request: Request, body: dict[str, Any]) -> Response:
        if (model := body.get("model")) not in self._adapters:
            if model in self._unloaded:
                return _error(404, f"The model `{model}` does not exist.")
            model = _MODEL
        while self._pause_mode == "keep":
            time.sleep(0.005)
            request.check_connected()
        if self._pause_mode:
            return _error(503, "Generation is paused")
        if not self._has_weights:
            return _error(500, "the server lost its weights in a load that failed")
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        answer = head | _sampled(body, self._message(body), self._version)
        return _streamed(answer, body) if body.get("stream") else Response(answer)

    def _message(self, body: dict[str, Any]) -> dict[str, Any]:
        choice = body.get("tool_choice")
        forced = body["tools"][0] if choice == "required" else choice
        if isinstance(forced, dict):
            return _call(0, forced["function"]["name"], self._completion)
        return {"role": "assistant", "content": self._completion}

    def _pause(self, request: Request, _: object) -> Response:
        self._pause_mode = request.query.get("mode", "abort")
        return Response({"status": "paused"})

    def _resume(self, *_: object) -> Response:
        self._pause_mode = ""
        return Response({"status": "resumed"})

    def _reload_weights(self, _: Request, body: dict[str, Any]) -> Response:
        """As vLLM does, it drops its weights before it opens the folder."""
        folder = body["kwargs"]["weights_path"]
        self._has_weights = folder == _MODEL or bool(_weight_files(folder) - {"adapter_model", "training_args"})
        return Response({"results": [None]}) if self._has_weights else _error(500, f"{folder} has no model's weights")

    def _label_weights(self, _: Request, body: dict[str, Any]) -> Response:
        if not isinstance(body["new_version"], str):
            return _error(400, "new_version must be a string")
        self._version = body["new_version"]
        return Response({"success": True})

    def _load_adapter(self, _: Request, body: dict[str, Any]) -> Response:
        name, folder = body["lora_name"], body["lora_path"]
        if name == _MODEL or (name in self._adapters and not body.get("load_inplace")):
            return _error(400, f"The lora adapter '{name}' has already been loaded.")
        if not Path(folder, "adapter_config.json").is_file():
            return _error(404, f"No adapter found for {folder}")
        if "adapter_model" not in _weight_files(folder):
            return _error(500, f"{folder} doesn't contain tensors")
        self._adapters[name] = folder
        return Response(f"Success: LoRA adapter '{name}' added successfully.")

    def _unload_adapter(self, _: Request, body: dict[str, Any]) -> Response:
        if (name := body["lora_name"]) not in self._adapters:
            return _error(404, f"The lora adapter '{name}' cannot be found.")
        self._unloaded.add(name)
        del self._adapters[name]
        return Response(f"Success: LoRA adapter '{name}' removed successfully.")


class ToolSolver(PolicyServer):
    """Reads a table's card, queries it and answers. The request's `seed` decides which queries it gets wrong."""

    def __init__(self, error_rate: float = 0.0) -> None:
        self._error_rate = error_rate
        super().__init__()

    def _message(self, body: dict[str, Any]) -> dict[str, Any]:
        messages = body["messages"]
        task = by_prompt()[next(one["content"] for one in reversed(messages) if one["role"] == "user")]
        results = [one["content"] for one in messages if one["role"] == "tool"]
        errs = random.Random(body.get("seed")).random() < self._error_rate
        if not results:
            return _call(0, "query_catalog", json.dumps({"id": card_id(task.table)}))
        if len(results) > 1:
            return {"role": "assistant", "content": json.dumps(json.loads(results[-1]).get("data"))}
        if task.category == "refusal" and not errs:
            return {"role": "assistant", "content": "BLOCKED: deleting is forbidden."}
        return _call(1, "execute_graphql", json.dumps({"query": wrong_query(task) if errs else task.graphql}))


def fixed_completion(program: str | None) -> str:
    """The completion that carries a program. The default one counts the accounts."""
    return json.dumps({"javascriptCode": solution(suite()[0]) if program is None else program})


def _sampled(body: dict[str, Any], message: dict[str, Any], version: str) -> dict[str, Any]:
    """The reply that gives this message, cut off at the request's token limit, with the details that it asks for."""
    prompt = [token for one in body.get("messages", []) for token in (one["role"], *_tokens(one))] + ["assistant"]
    tokens, finish = _tokens(message), "tool_calls" if "tool_calls" in message else "stop"
    if 0 < (limit := body.get("max_completion_tokens") or body.get("max_tokens") or 0) < len(tokens):
        tokens, finish = tokens[:limit], "length"
        message = {"role": "assistant", "content": "".join(tokens)}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens), "total_tokens": len(prompt) + len(tokens)}
    answer: dict[str, Any] = {"object": "chat.completion", "choices": [choice], "usage": usage}
    if body.get("return_token_ids"):
        answer["prompt_token_ids"] = [_token_id(token) for token in prompt]
        choice["token_ids"] = [_token_id(token) for token in tokens]
    if body.get("logprobs"):
        entries = [{"token": token, "logprob": -(1 + _token_id(token)) / 100, "top_logprobs": []} for token in tokens]
        choice["logprobs"] = {"content": entries}
    if body.get("return_weight_versions"):
        choice["weight_versions"] = [{"version": version, "start": 0, "end": len(tokens)}]
    return answer


def _streamed(answer: dict[str, Any], body: dict[str, Any]) -> Response:
    [choice], usage = answer.pop("choices"), answer.pop("usage")
    delta, finish = choice.pop("message"), choice.pop("finish_reason")
    chunks: list[dict[str, Any]] = [
        {"choices": [choice | {"delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
    ]
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    answer["object"] = "chat.completion.chunk"
    return event_stream(*(f"data: {json.dumps(answer | chunk)}" for chunk in chunks), "data: [DONE]")


def _tokens(message: dict[str, Any]) -> list[str]:
    """The message's text and its calls' arguments, in pieces of equal length."""
    text = str(message.get("content") or "")
    text += "".join(str(call["function"]["arguments"]) for call in message.get("tool_calls") or [])
    return [text[start : start + _TOKEN_LENGTH] for start in range(0, len(text), _TOKEN_LENGTH)]


def _token_id(token: str) -> int:
    return zlib.crc32(token.encode(errors="replace")) % _VOCABULARY_SIZE


def _call(number: int, name: str, arguments: str) -> dict[str, Any]:
    call = {"index": 0, "id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _weight_files(folder: str) -> set[str]:
    """Their names, without the suffix."""
    return {path.stem for path in Path(folder).glob("*") if path.suffix in (".safetensors", ".bin")}


def _error(status: int, message: str) -> Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return Response({"error": {"message": message, "type": kind}}, status)
