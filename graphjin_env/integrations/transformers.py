"""For a `transformers` model in this process: a policy that generates in batches, and the logprobs of a pack."""

from __future__ import annotations

import contextlib
import datetime
import enum
import hashlib
import json
import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .. import Completer, Completion, PolicyError, StepState, batched

try:
    import torch
    from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase
except ImportError as error:
    raise ImportError(f"{__name__} needs PyTorch and transformers: pip install torch transformers") from error

from ._pack_logprobs import pack_logprobs, rope_changes
from ._token_chat import TokenChat, template_encoder

__all__ = ["pack_logprobs", "transformers_policy"]

# Unless these are given, the defaults of transformers apply, such as top_k=50.
_UNFILTERED = {"top_k": 0, "top_p": 1.0, "min_p": None, "repetition_penalty": 1.0}
# Other values would put tokens in a completion that were not sampled, or change what `generate` returns.
_FIXED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "stop_strings": None,
    "stopping_criteria": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "return_dict_in_generate": False,
}
# The checkpoint's settings that do not change what is sampled. Every other one is switched off.
_HARMLESS_SETTING = re.compile(r"_.*|transformers_version|(bos|eos|pad|decoder_start)_token_id|.*(cache|compile).*")


def transformers_policy(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    max_new_tokens: int = 512,
    temperature: float = 1.0,
    batch_size: int | None = None,
    context_length: int | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Completer:
    """A policy that answers the waiting episodes, up to `batch_size` of them, with one `model.generate`.

    A temperature of 0 is greedy. Other keywords go to `generate`, and the checkpoint's own sampling settings are
    ignored. `chat_template_kwargs` go to the chat template; if it has no system role, the system message opens the
    first user message. Each completion has its token ids and logprobs. `context_length` defaults to the model's.
    A prompt is never cut: one that leaves no room for `max_new_tokens` ends its episode as `context_overflow`.
    """
    max_new_tokens = _count("max_new_tokens", max_new_tokens)
    temperature = _plain(temperature)
    options = {name: _plain(value) for name, value in options.items()}
    if not temperature >= 0:
        raise ValueError(f"temperature must not be negative, and it is {temperature!r}")
    if refused := sorted(options.keys() & _FIXED.keys()):
        raise ValueError(f"a policy gives one completion of sampled tokens for each prompt: drop {', '.join(refused)}")
    context_length = context_length or getattr(model.config.get_text_config(), "max_position_embeddings", None)
    context_length = None if context_length is None else _count("context_length", context_length)
    sampling = {"do_sample": temperature > 0, "temperature": float(temperature), **_UNFILTERED, **options}
    template = {name: _plain(value) for name, value in (chat_template_kwargs or {}).items()}
    return batched(_Sampler(model, tokenizer, max_new_tokens, context_length, template, sampling), batch_size)


def _count(name: str, value: Any) -> int:
    with contextlib.suppress(TypeError):
        if (count := operator.index(value)) >= 1:
            return count
    raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")


def _plain(value: Any) -> Any:
    """A number of numpy or torch as Python's, which `generate` insists on."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _fingerprint(settings: Mapping[str, Any]) -> str:
    """A digest that is the same in every process. An object that is not plain data counts by its name or type."""

    def stable(value: Any) -> Any:
        if isinstance(value, (set, frozenset)):
            return sorted(map(str, value))
        if isinstance(value, (datetime.date, enum.Enum)):
            return str(value)
        return value.tolist() if hasattr(value, "tolist") else getattr(value, "__qualname__", type(value).__qualname__)

    return hashlib.sha256(json.dumps(sorted(settings.items()), default=stable, skipkeys=True).encode()).hexdigest()[:16]


class _LocalChat(TokenChat):
    def completion(self, prompt: list[int], tokens: list[int], logprobs: list[float] | None) -> Completion:
        """No engine can fail here. Only a limit such as `max_time` ends a reply early, and it hits the long ones."""
        try:
            return super().completion(prompt, tokens, logprobs)
        except PolicyError as error:
            sampled = replace(self, max_new_tokens=len(tokens)).completion(prompt, tokens, logprobs)
            raise PolicyError(str(error), kind="unfinished_completion", completion=sampled) from None


@dataclass(frozen=True, repr=False)
class _Sampler:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int
    context_length: int | None
    chat_template_kwargs: dict[str, Any]
    sampling: dict[str, Any]

    def __call__(self, states: list[StepState]) -> list[Completion | PolicyError]:
        encode = template_encoder(self.tokenizer, self.chat_template_kwargs)
        stops, temperature = self._stop_ids(), self.sampling["temperature"] if self.sampling["do_sample"] else 0.0
        chat = _LocalChat(self.tokenizer, encode, self.max_new_tokens, self.context_length, stops, temperature)
        return chat.answer_all(states, self._generate)

    def describe(self) -> dict[str, Any]:
        """What a run log records. Numbers and switches are shown, and the other settings are a digest."""
        sampling = {name: value for name, value in self.sampling.items() if isinstance(value, (int, float))}
        options = {"max_new_tokens": self.max_new_tokens, **sampling}
        return {
            "name": "transformers_policy",
            "model": self.model.name_or_path,
            "options": options,
            "other_options": _fingerprint({name: self.sampling[name] for name in self.sampling.keys() - sampling}),
            "chat_template_kwargs": _fingerprint(self.chat_template_kwargs),
        }

    def _generate(self, prompts: list[list[int]]) -> list[tuple[list[int], list[float]]]:
        stops, width, device = self._stop_ids(), max(map(len, prompts)), self.model.device
        if len(prompts) > 1 and rope_changes(self.model, min(map(len, prompts)), width + self.max_new_tokens):
            return [self._generate([prompt])[0] for prompt in prompts]  # The longest would rescale the others.
        pad = stops[0] if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
        ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        options = {**self._checkpoint_settings_off(), "use_cache": True, **self.sampling, **_FIXED}
        options |= {"eos_token_id": stops, "pad_token_id": pad, "max_new_tokens": self.max_new_tokens}
        if not options["do_sample"]:
            options |= {"temperature": None, "top_k": None, "top_p": None}
        recorder = _LogprobRecorder(options["temperature"] or 1.0)
        with _eval_mode(self.model), torch.no_grad():
            if rope_changes(self.model, width, width + 1):
                self.model(input_ids=ids[:1, :1])  # Dynamic rope keeps an earlier call's scale until a short one.
            sequences = self.model.generate(
                input_ids=ids, attention_mask=mask, logits_processor=LogitsProcessorList([recorder]), **options
            )
        rows = zip(sequences[:, width:].tolist(), recorder.finish(sequences), strict=True)
        return [_without_padding(tokens, logprobs, stops) for tokens, logprobs in rows]

    def _checkpoint_settings_off(self) -> dict[str, Any]:
        unset = vars(GenerationConfig())
        changed = unset.keys() & self.model.generation_config.to_diff_dict().keys()
        return {name: unset[name] for name in changed if not _HARMLESS_SETTING.fullmatch(name)}

    def _stop_ids(self) -> list[int]:
        declared = self.sampling.get("eos_token_id", self.model.generation_config.eos_token_id)
        ids = [self.tokenizer.eos_token_id, *(declared if isinstance(declared, (list, tuple)) else [declared])]
        return [token for token in ids if token is not None]


def _without_padding(tokens: list[int], logprobs: list[float], stops: list[int]) -> tuple[list[int], list[float]]:
    """The stop token was sampled, so it stays. What follows it is padding."""
    length = next((position + 1 for position, token in enumerate(tokens) if token in stops), len(tokens))
    return tokens[:length], logprobs[:length]


class _LogprobRecorder:
    """A logits processor that keeps each chosen token's logprob. `output_scores` would keep the whole vocabulary's."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._latest: torch.Tensor | None = None
        self._chosen: list[torch.Tensor] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._note_choice(input_ids)
        self._latest = (scores / self._temperature).log_softmax(dim=-1)
        return scores

    def finish(self, sequences: torch.Tensor) -> list[list[float]]:
        self._note_choice(sequences)
        return list(torch.cat(self._chosen, dim=1).tolist())

    def _note_choice(self, sequences: torch.Tensor) -> None:
        if self._latest is not None:
            self._chosen.append(self._latest.gather(1, sequences[:, -1:]))


@contextlib.contextmanager
def _eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Each module gets its own mode back: a frozen part may be in eval mode while the rest trains."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
