"""Sends one chat request until it has the model's output, or a reason to stop asking."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._model import _json
from .._model._completion import MALFORMED_CALL, Completion
from .._net._cancel import backoff, current_scope, note_blameless_wait, sleep
from .._net._fork import notify_after_fork
from .._net._http import Reply, Transport
from ..errors import GraphJinError, PolicyError
from ._policy import as_completion
from ._rate_limit import Gate
from ._reply import ChatReply, decoded, read_chat, read_ending, reported_error, retry_after, token_limit
from ._verdicts import ErrorReply, Ruling, Verdict, judge_ending, judge_error

log = logging.getLogger(__name__)


class _NoOutput(NamedTuple):
    verdict: Verdict
    error: PolicyError
    retry_after: float = 0.0


class ChatEndpoint:
    """Safe to share between threads and to inherit through fork."""

    def __init__(self, transport: Transport, path: str, *, timeout: float, retries: int) -> None:
        self._transport, self._path, self._timeout, self._retries = transport, path, timeout, retries
        self._url = transport.address.url + path
        self._has_answered = False
        self._learned_options: dict[str, Any] = {}
        self._gate = Gate()
        self._warnings: dict[str, object] = {}
        notify_after_fork(self)

    def after_fork(self) -> None:
        self._gate = Gate()

    def send(self, request: Mapping[str, Any]) -> ChatReply:
        """The model's output for this request. Anything else is a PolicyError, whose kind says whose doing it was."""
        body, gate = _json.dumps({**self._learned_options, **request}), self._gate
        began, faults, held_back = time.monotonic(), 0, False
        earlier_wait = scope.blameless_wait if (scope := current_scope.get()) else None
        while True:
            queued_at = time.monotonic()
            gate.wait(since=began)
            sent_at = time.monotonic()
            held_back = held_back or sent_at - queued_at > 1
            outcome = self._ask(request, body)
            if isinstance(outcome, ChatReply):
                self._has_answered = True
                if "weight_versions" in outcome.choice:  # vLLM leaves it null unless asked. OpenAI refuses the option.
                    self._learned_options = {"return_weight_versions": True}
                gate.answered()
                if not held_back:  # Time that was lost to a rate limit also excuses a timeout later in the episode.
                    note_blameless_wait(earlier_wait)
                return outcome._replace(completion=as_completion(outcome.completion))
            if outcome.verdict is Verdict.RATE_LIMIT and self._retries:
                gate.refused(outcome.error, sent_at, outcome.retry_after)
            elif outcome.verdict is Verdict.FAULT and faults < self._retries:
                faults += 1
                note_blameless_wait(f"the policy was being asked again: {outcome.error}")
                sleep(max(backoff(faults), outcome.retry_after))
                began += time.monotonic() - sent_at  # A fault's time is not the rate limit's.
            else:
                raise outcome.error
            log.info("asking the policy again: %s", outcome.error)

    def _ask(self, request: Mapping[str, Any], body: bytes) -> ChatReply | _NoOutput:
        try:
            reply = self._transport.request("POST", self._path, body, timeout=self._timeout)
        except GraphJinError as fault:
            error = PolicyError(f"the policy's endpoint failed: {fault}", url=fault.url, status=fault.status)
            return _NoOutput(Verdict.FAULT, error)
        try:
            return self._judge(request, reply)
        except ValueError as error:
            note = f"that is not a chat completion: {self._transport.excerpt(str(error))}"
            return self._no_output(Ruling(Verdict.FAULT, note), reply, reply.body)

    def _judge(self, request: Mapping[str, Any], reply: Reply) -> ChatReply | _NoOutput:
        body = decoded(reply)
        if error := reported_error(reply, body):
            has_retry_after = retry_after(reply) is not None
            ruling = judge_error(
                ErrorReply(
                    error.status, error.words, has_retry_after, self._has_answered, error.param, token_limit(request)
                )
            )
            if ruling.verdict in (Verdict.OUTPUT, Verdict.BROKEN_CALL):
                reason = MALFORMED_CALL if ruling.verdict is Verdict.BROKEN_CALL else None
                return ChatReply({}, Completion(error.failed_generation, finish_reason=reason), {})
            detail = f"and the error {error.status} {error.words}" if reply.status == 200 else reply.body
            return self._no_output(ruling, reply, detail)
        ending = read_ending(body, request)
        if (ruling := judge_ending(ending)).verdict is not Verdict.OUTPUT:
            return self._no_output(ruling, reply, f"and the finish reason {ending.reason!r}")
        return read_chat(body, request, self._warn_once)

    def _no_output(self, ruling: Ruling, reply: Reply, detail: bytes | str) -> _NoOutput:
        said = f"the policy's endpoint answered POST {self._url} with {reply.status} {self._transport.excerpt(detail)}"
        error = ruling.error(said, url=self._url, status=reply.status)
        return _NoOutput(ruling.verdict, error, retry_after(reply) or 0.0)

    def _warn_once(self, topic: str, message: str) -> None:
        mine = object()
        if self._warnings.setdefault(topic, mine) is mine:
            log.warning("%s %s (this is said once)", self._transport.address.url, self._transport.excerpt(message))
