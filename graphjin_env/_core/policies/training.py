"""What a policy needs to sample for training: plain sampling, a cache for each set of weights, and proof of both."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import TypeVar

from ...errors import FailureKind, InvalidRequest, PolicyError
from ..concurrency.threads import in_background
from ..types.values import Completion, labels_of
from .worker import UNLABELLED, Adapter, Weights, Worker, on_each

T = TypeVar("T")

# vLLM and SGLang take each option that is unset from the checkpoint's own config, which makes the samples off-policy.
TRAINING_OPTIONS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "logprobs": True,
    "return_token_ids": True,
    "return_weight_versions": True,
}
NO_IDS_REMEDY = (
    "sglang-router drops `return_token_ids`, so talk to an SGLang worker itself, or go through vllm-router. "
    "On vLLM, leave `include_reasoning` on. Other servers do not return the ids"
)
NOT_TRAINING = "To use this endpoint all the same, with no ids or logprobs, pass `train=False`"
_WHY_STALE = (
    "a replica missed its update, has restarted, or holds another run's. Load the whole model with this policy, and "
    "give `load_weights` every worker's URL as `servers=`"
)
_NO_COPIES = (
    "a policy cannot both take adapters and be pickled or copied, because the copy would sample from other weights. "
    "Use a new OpenAIPolicy that stays in this process, and give it to a RayRunner unwrapped, or in `by_stage`"
)


@dataclass
class Call:
    """What a policy can know about the call that it is answering."""

    weights: str = ""  # Names its run and its weights version. It is empty outside any run.
    is_for_training: bool = False
    name: str = ""  # In a named group, a name that is the same after a resume.
    requests: int = 0  # How many the policy has made in it.


current_call: ContextVar[Call | None] = ContextVar("graphjin_env.call", default=None)


def answering(call: Call, work: Callable[[], T]) -> T:
    """Do the work with this as the current call. It runs in a copy of the context, so Ctrl-C leaves nothing to undo."""
    context = copy_context()
    context.run(current_call.set, call)
    return context.run(work)


class LoadedWeights:
    """What `load_weights` has given to one policy's servers: whole models, and an adapter on top of the latest."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._labels = [UNLABELLED]  # Of each whole model whose load has begun.
        self._latest = 0  # Which of them was completed last.
        self._model: Weights | None = None
        self._in_flight: list[Adapter | None] = []  # Each call's adapter, which stays loaded until the call ends.
        self._adapter: Adapter | None = None
        self.label: str | None = None  # That of the latest load that was completed.
        self._is_copied = False

    def note_copy(self) -> None:
        if self._adapter:
            raise InvalidRequest(_NO_COPIES)
        self._is_copied = True

    def cache_salt(self, call: Call) -> str:
        """It changes whenever the model may have: with each load of one, each run, and each version of a collector."""
        return f"{call.weights or self._name}-{len(self._labels)}"

    def load_model(self, weights: Weights, workers: Sequence[Worker]) -> None:
        self._labels.append(weights.label)
        on_each(workers, lambda worker: worker.load_model(weights, self._model))
        self._switch_to(None, weights.label)
        self._model, self._latest = weights, len(self._labels) - 1

    def load_adapter(self, weights: Weights, workers: Sequence[Worker]) -> None:
        if self._is_copied:
            raise InvalidRequest(_NO_COPIES)
        adapter, was_busy = Adapter(weights, workers), any(self._in_flight)
        if self._adapter:
            self._adapter.may_be_evicted = True
        try:
            adapter.load()
        except BaseException:
            adapter.unload()
            raise
        adapter.may_be_evicted = was_busy or any(self._in_flight)
        self._switch_to(adapter, weights.label)

    def _switch_to(self, adapter: Adapter | None, label: str) -> None:
        replaced, self._adapter, self.label = self._adapter, adapter, label
        if replaced and replaced not in self._in_flight:
            replaced.unload()

    @contextlib.contextmanager
    def newest(self, model: str, url: str) -> Iterator[tuple[Adapter | None, Callable[[Completion], Completion]]]:
        """For one request: the adapter to ask, if any, and what checks and labels its answer."""

        def accepted(completion: Completion) -> Completion:
            due, *later = self._labels[latest:]
            for label in sorted(labels_of(completion) - {due}) if adapter or latest else ():
                if label not in later:
                    message = f"{url} answered with the weights {label!r:.40} where {due!r:.40} were due: {_WHY_STALE}"
                    raise PolicyError(message, url=url, kind=FailureKind.POLICY_REFUSED)
                if adapter:
                    raise PolicyError("a whole model was loaded during a call to an adapter", url=url)
            return adapter.labelled(completion, model) if adapter else completion

        latest = self._latest
        # If a load unloads the adapter before this call has claimed it, it is given back, as after a restart.
        self._in_flight.append(adapter := self._adapter)
        try:
            yield adapter, accepted
        finally:
            self._in_flight.remove(adapter)
            if adapter and adapter not in (self._adapter, *self._in_flight):
                in_background(adapter.unload)


def require_ids(completion: Completion, url: str) -> None:
    if completion.prompt_token_ids is None or completion.token_ids is None:
        message = f"{url} answered without whole token ids, which training needs. {NO_IDS_REMEDY}. {NOT_TRAINING}"
        raise PolicyError(message, url=url, kind=FailureKind.POLICY_REFUSED)
