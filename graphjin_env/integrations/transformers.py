"""A policy that generates in batches with a `transformers` model in this process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .. import Completer, Completion, PolicyError, StepState, batched

try:
    import torch
    from transformers import LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase
except ImportError as error:
    raise ImportError(f"{__name__} needs PyTorch and transformers: pip install torch transformers") from error

__all__ = ["transformers_policy"]

# Unless these are given, a checkpoint's own settings apply, or else the top_k=50 of transformers.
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

    A temperature of 0 is greedy. Other keywords go to `generate`. Each completion has its token ids and logprobs.
    A prompt is never cut: one that leaves no room for `max_new_tokens` ends its episode as `context_overflow`.
    """
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise ValueError(f"max_new_tokens must be a whole number of at least 1, not {max_new_tokens!r}")
    if not temperature >= 0:
        raise ValueError(f"temperature must not be negative, and it is {temperature!r}")
    if refused := sorted(options.keys() & _FIXED.keys()):
        raise ValueError(f"a policy gives one completion of sampled tokens for each prompt: drop {', '.join(refused)}")
    context_length = context_length or getattr(model.config.get_text_config(), "max_position_embeddings", None)
    sampling = {"do_sample": temperature > 0, "temperature": float(temperature), **_UNFILTERED, **options}
    sampler = _Sampler(model, tokenizer, max_new_tokens, context_length, dict(chat_template_kwargs or {}), sampling)
    return batched(sampler, batch_size)


@dataclass(frozen=True, repr=False)
class _Sampler:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int
    context_length: int | None
    chat_template_kwargs: dict[str, Any]
    sampling: dict[str, Any]

    def __call__(self, states: list[StepState]) -> list[Completion | PolicyError]:
        prompts = [self._prompt(state) for state in states]
        usable = [prompt for prompt in prompts if isinstance(prompt, list)]
        completions = iter(self._generate(usable) if usable else ())
        return [prompt if isinstance(prompt, PolicyError) else next(completions) for prompt in prompts]

    def describe(self) -> dict[str, Any]:
        """What a run log records. Of the options, only numbers and switches are kept."""
        sampling = {name: value for name, value in self.sampling.items() if isinstance(value, (int, float))}
        options = {"max_new_tokens": self.max_new_tokens, **sampling}
        return {"name": "transformers_policy", "model": self.model.name_or_path, "options": options}

    def _prompt(self, state: StepState) -> list[int] | PolicyError:
        if not state.messages:
            return PolicyError(f"the server sent no messages for the {state.stage} stage")
        text = self.tokenizer.apply_chat_template(
            state.messages, add_generation_prompt=True, tokenize=False, **self.chat_template_kwargs
        )
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, truncation=False, verbose=False)
        if self.context_length is not None and len(ids) + self.max_new_tokens > self.context_length:
            sizes = f"a prompt of {len(ids)} tokens and up to {self.max_new_tokens} new ones"
            return PolicyError(f"{sizes} do not fit a context of {self.context_length}", kind="context_overflow")
        return ids

    def _generate(self, prompts: list[list[int]]) -> list[Completion]:
        stops, width, device = self._stop_ids(), max(map(len, prompts)), self.model.device
        pad = stops[0] if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
        ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        options = {"use_cache": True, **self.sampling, **_FIXED, "eos_token_id": stops, "pad_token_id": pad}
        if not options["do_sample"]:
            options |= {"temperature": None, "top_k": None, "top_p": None}
        recorder = _LogprobRecorder(options["temperature"] or 1.0)
        with _eval_mode(self.model), torch.no_grad():
            sequences = self.model.generate(
                input_ids=ids,
                attention_mask=mask,
                max_new_tokens=self.max_new_tokens,
                logits_processor=LogitsProcessorList([recorder]),
                **options,
            )
        rows = zip(prompts, sequences[:, width:].tolist(), recorder.finish(sequences), strict=True)
        return [self._completion(prompt, tokens, logprobs, stops) for prompt, tokens, logprobs in rows]

    def _completion(self, prompt: list[int], tokens: list[int], logprobs: list[float], stops: list[int]) -> Completion:
        """The stop token was sampled, so it stays in the ids. What follows it is padding."""
        end = next((position for position, token in enumerate(tokens) if token in stops), len(tokens))
        sampled = tokens[: end + 1]
        return Completion(
            self.tokenizer.decode(tokens[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False),
            prompt_token_ids=prompt,
            token_ids=sampled,
            logprobs=logprobs[: len(sampled)],
            finish_reason="stop" if end < len(tokens) else "length",
        )

    def _stop_ids(self) -> list[int]:
        declared = self.sampling.get("eos_token_id", self.model.generation_config.eos_token_id)
        ids = [self.tokenizer.eos_token_id, *(declared if isinstance(declared, (list, tuple)) else [declared])]
        return [token for token in ids if token is not None]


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
