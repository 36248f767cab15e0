"""Sends one chat request until it has the model's output or a reason to stop, and slows down for rate limits."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import re
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...errors import FailureKind, GraphJinError, PolicyError
from ..concurrency.cancel import backoff, current_scope, note_blameless_wait, on_cancel, sleep
from ..concurrency.threads import notify_after_fork
from ..transport.address import Address
from ..transport.http import Reply, Transport
from ..types import strict_json
from ..types.values import FAULT, RATE_LIMIT, Completion
from .reply import ChatReply, decoded, read_chat, read_ending, reported_error, retry_after
from .training import LoadedWeights
from .verdicts import Ruling, Verdict, judge_ending, judge_error
from .worker import Worker

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 120.0  # Limits run by the minute, so this outlasts one.
_MIN_GAP_SECONDS, _MAX_GAP_SECONDS = 0.05, 5.0
_SIGNS_OF_SGLANG = re.compile(rb'"(matched_stop|malformed_tool_call|incomplete_tool_call)"')
# One warning comes when so many of the latest calls, and so large a share of them, were asked again after a fault.
_LATEST_CALLS, _MANY_CALLS, _LARGE_SHARE = 200, 5, 0.2


class RateLimiter:
    """Lets requests out in order of arrival, with a gap between them. Refusals widen the gap, and the rest close it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[threading.Event] = deque()
        self._gap = self._opens_at = self._widened_at = self._passed_at = 0.0
        self._refusal: PolicyError | None = None
        self._fault: PolicyError | None = None  # Of the latest request that the limit let through.

    def wait(self, since: float) -> None:
        """Return when a request may go out. Raise PolicyError if it has been held back too long, counting `since`."""
        turn = threading.Event()
        with self._lock:
            if self._refusal is None or not (self._gap or self._queue or time.monotonic() < self._opens_at):
                return
            refusal = self._refusal
            self._queue.append(turn)
            self._queue[0].set()
        try:
            note_blameless_wait(f"the policy was held back by a rate limit: {refusal}")
            deadline = since + PATIENCE_SECONDS
            with on_cancel(turn.set):
                turn.wait(deadline - time.monotonic())
            while (delay := min(self._opens_at, deadline) - time.monotonic()) > 0:
                sleep(delay)
            if time.monotonic() >= deadline:
                raise self._giving_up(refusal, since)
            with self._lock:
                self._opens_at = max(self._opens_at, time.monotonic() + self._gap)
        finally:
            with self._lock:
                self._queue.remove(turn)
                if self._queue:
                    self._queue[0].set()

    def refused(self, refusal: PolicyError, sent_at: float, retry_after: float) -> None:
        with self._lock:
            now = time.monotonic()
            if sent_at >= self._widened_at:  # Requests that were out together count as one refusal.
                self._gap, self._widened_at = min(max(2 * self._gap, _MIN_GAP_SECONDS), _MAX_GAP_SECONDS), now
            self._refusal, self._opens_at = refusal, max(self._opens_at, now + max(self._gap, retry_after))

    def passed(self, fault: PolicyError | None) -> None:
        """A request got past the limit. If it met a fault, the limit is not the trouble, and must not hide it."""
        with self._lock:
            self._passed_at, self._fault = time.monotonic(), fault
            self._gap = (0.25 if fault else 0.7) * self._gap if self._gap > _MIN_GAP_SECONDS / 10 else 0.0

    def _giving_up(self, refusal: PolicyError, since: float) -> PolicyError:
        """If no request at all got through, new episodes would only wait as long again, so the run stops."""
        some_passed = self._passed_at > since
        if some_passed and (fault := self._fault):
            return PolicyError(f"between rate limits, {fault}", url=fault.url, status=fault.status)
        kind = FailureKind.POLICY_UNAVAILABLE if some_passed else FailureKind.POLICY_REFUSED
        message = f"a rate limit did not lift in {PATIENCE_SECONDS:g} s: {refusal}"
        return PolicyError(message, url=refusal.url, status=refusal.status, kind=kind)


class _NoOutput(NamedTuple):
    verdict: Verdict
    error: PolicyError
    retry_after: float = 0.0


class ChatEndpoint:
    """Safe to share between threads and to inherit through fork."""

    def __init__(self, transport: Transport, path: str, root: Address, timeout: float, retries: int) -> None:
        self.loaded = LoadedWeights()
        self._worker = Worker(root, "use", timeout)
        self._names_on_sglang: dict[str, str] = {}
        self._transport, self._path, self._timeout, self._retries = transport, path, timeout, retries
        self._url = transport.address.url + path
        self._has_answered = False
        self._has_spans = False
        self._limiter = RateLimiter()
        self._were_asked_again: deque[bool] = deque(maxlen=_LATEST_CALLS)
        self._warnings: dict[str, object] = {}
        notify_after_fork(self)

    def after_fork(self) -> None:
        self._limiter = RateLimiter()

    def send(self, request: Mapping[str, Any]) -> ChatReply:
        """The model's output for this request. Anything else is a PolicyError, whose kind says whose doing it was."""
        asked_again: list[tuple[str, str]] = []
        try:
            reply = self._keep_asking(request, asked_again)
        except PolicyError as error:
            error.asked_again = tuple(asked_again)
            raise
        self._warn_if_often_asked_again([message for cause, message in asked_again if cause == FAULT])
        if not asked_again:
            return reply
        return reply._replace(completion=dataclasses.replace(reply.completion, asked_again=tuple(asked_again)))

    def _keep_asking(self, request: Mapping[str, Any], asked_again: list[tuple[str, str]]) -> ChatReply:
        limiter, began, faults, held_back = self._limiter, time.monotonic(), 0, False
        earlier_wait = scope.blameless_wait if (scope := current_scope.get()) else None
        while True:
            queued_at = time.monotonic()
            limiter.wait(since=began)
            sent_at = time.monotonic()
            held_back = held_back or sent_at - queued_at > 1
            outcome = self._ask(request)
            if isinstance(outcome, ChatReply):
                limiter.passed(None)
                if not held_back:  # Time that was lost to a rate limit also excuses a timeout later in the episode.
                    note_blameless_wait(earlier_wait)
                return outcome
            if outcome.verdict is not Verdict.RATE_LIMIT:
                limiter.passed(outcome.error if outcome.verdict is Verdict.FAULT else None)
            if outcome.verdict is Verdict.RATE_LIMIT and self._retries:
                asked_again.append((RATE_LIMIT, str(outcome.error)))
                limiter.refused(outcome.error, sent_at, outcome.retry_after)
            elif outcome.verdict is Verdict.FAULT and faults < self._retries:
                asked_again.append((FAULT, str(outcome.error)))
                faults += 1
                note_blameless_wait(f"the policy was being asked again: {outcome.error}")
                sleep(max(backoff(faults), outcome.retry_after))
                began += time.monotonic() - sent_at  # A fault's time is not the rate limit's.
            else:
                raise outcome.error
            log.info("asking the policy again: %s", outcome.error)

    def _ask(self, request: Mapping[str, Any]) -> ChatReply | _NoOutput:
        """Ask the weights that are the newest by now, and take no answer from any others."""
        try:
            with self.loaded.newest(request["model"], self._transport.address.url) as (adapter, accepted):
                outcome = self._post({**request, "model": adapter.model} if adapter else request)
                if isinstance(outcome, ChatReply):
                    return outcome._replace(completion=accepted(outcome.completion))
                if outcome.error.completion:
                    outcome.error.completion = accepted(outcome.error.completion)
                elif adapter and adapter.name in str(outcome.error) and outcome.error.status in (400, 404):
                    adapter.give_back()
                return outcome
        except PolicyError as error:
            return _NoOutput(Verdict.SETUP if error.kind is FailureKind.POLICY_REFUSED else Verdict.FAULT, error)

    def _post(self, request: Mapping[str, Any]) -> ChatReply | _NoOutput:
        model = self._names_on_sglang.get(request["model"], request["model"])
        asks_for_spans = {"return_weight_versions": True} if self._has_spans or self.loaded.label else {}
        body = strict_json.dumps({**asks_for_spans, **request, "model": model})
        try:
            reply = self._transport.request("POST", self._path, body, timeout=self._timeout)
        except GraphJinError as fault:
            error = PolicyError(f"the policy's endpoint failed: {fault}", url=fault.url, status=fault.status)
            return _NoOutput(Verdict.FAULT, error)
        if _SIGNS_OF_SGLANG.search(reply.body) and ":" not in model and "lora_path" not in request:
            if model not in self._names_on_sglang:
                self._names_on_sglang[model] = self._worker.name_on_sglang(model)
            if self._names_on_sglang[model] != model:  # The base model has answered in an adapter's place.
                return self._post(request)
        try:
            return self._judge(request, reply)
        except ValueError as error:
            note = f"that is not a chat completion: {self._transport.excerpt(str(error))}"
            return self._no_output(Ruling(Verdict.FAULT, note), reply, reply.body)

    def _judge(self, request: Mapping[str, Any], reply: Reply) -> ChatReply | _NoOutput:
        body = decoded(reply)
        if error := reported_error(reply, body, request):
            ruling = judge_error(error._replace(has_answered=self._has_answered))
            if ruling.is_output:
                spent = error.token_limit if ruling.verdict is Verdict.CUT_OFF else 0
                self._has_answered = True
                return ChatReply({}, ruling.applied_to(Completion(error.failed_generation, 0, spent)), {})
            detail = f"and the error {error.status} {error.words}" if reply.status == 200 else reply.body
        else:
            ending = read_ending(body, request)
            ruling, detail = judge_ending(ending), f"and the finish reason {ending.reason!r}"
            if ruling.is_output:
                chat = self._read(body, request)
                return chat._replace(completion=ruling.applied_to(chat.completion))
        if ruling.keeps_the_sample:
            with contextlib.suppress(ValueError):  # The ending stands, even if what came before it cannot be read.
                return self._no_output(ruling, reply, detail, self._read(body, request).completion)
        return self._no_output(ruling, reply, detail)

    def _read(self, body: Any, request: Mapping[str, Any]) -> ChatReply:
        chat = read_chat(body, request, self._warn_once)
        self._has_answered = True
        if "weight_versions" in chat.choice:  # vLLM leaves it null unless asked. OpenAI refuses the option.
            self._has_spans = True
        return chat

    def _no_output(
        self, ruling: Ruling, reply: Reply, detail: bytes | str, sampled: Completion | None = None
    ) -> _NoOutput:
        said = f"the policy's endpoint answered POST {self._url} with {reply.status} {self._transport.excerpt(detail)}"
        error = ruling.error(said, sampled, url=self._url, status=reply.status)
        return _NoOutput(ruling.verdict, error, retry_after(reply) or 0.0)

    def _warn_if_often_asked_again(self, faults: list[str]) -> None:
        self._were_asked_again.append(bool(faults))
        latest = self._were_asked_again.copy()  # Other threads add to it.
        if faults and sum(latest) >= max(_MANY_CALLS, _LARGE_SHARE * len(latest)):
            self._warn_once(
                "asked again",
                f"had to be asked again for {sum(latest)} of its latest {len(latest)} answers, which favours short "
                f"samples. Raise its timeouts, or lower `concurrency`. The last time, {faults[-1]}",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        mine = object()
        if self._warnings.setdefault(topic, mine) is mine:
            log.warning("%s %s (this is said once)", self._transport.address.url, self._transport.excerpt(message))
