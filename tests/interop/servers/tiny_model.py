"""A random two-layer Llama with SmolLM2's tokenizer, and a chat template that has tools."""

from functools import cache

import torch
from transformers import AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM

# Calls are written as vLLM's `hermes` parser and SGLang's `qwen` parser read them.
TEMPLATE = """\
{% for tool in tools or [] %}Tool: {{ tool.function.name }}
{% endfor %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=TEMPLATE)


def random_model(seed):
    """Its weights are large enough for a token's logprob to depend clearly on the tokens before it."""
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer()),
        eos_token_id=tokenizer().eos_token_id,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=8192,
        initializer_range=0.1,
    )
    model = LlamaForCausalLM(config)
    # Real checkpoints come with such settings, and both servers apply each one that a request leaves out.
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=0.6, top_k=20, top_p=0.9, repetition_penalty=1.1, eos_token_id=config.eos_token_id
    )
    return model


def with_adapter(model, seed, **options):
    """The model under a random adapter, which changes every logprob clearly."""
    from peft import LoraConfig, get_peft_model  # Suites that load no adapter do not install it.

    torch.manual_seed(seed)
    config = LoraConfig(r=8, lora_alpha=4, target_modules="all-linear", **{"init_lora_weights": False} | options)
    return get_peft_model(model, config).eval()


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def logprobs(model, prompt_ids, token_ids, temperature=1.0):
    """Those of the sampled tokens, from one forward pass with no padding and no cache."""
    logits = model(torch.tensor([prompt_ids + token_ids]), logits_to_keep=len(token_ids) + 1).logits[0, :-1]
    return (logits / temperature).log_softmax(-1)[range(len(token_ids)), token_ids]
