import os
from types import SimpleNamespace

import pytest
from interop.servers import launch

os.environ.update(launch.ENVIRONMENT, TRL_EXPERIMENTAL_SILENCE="1")


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """The folder of a model that answers one task well about half the time."""
    from interop.trl.trl_support import tokenizer, undecided_model

    folder = tmp_path_factory.mktemp("model")
    undecided_model(num_attention_heads=1, max_position_embeddings=launch.CONTEXT).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def server(start):
    with launch.vllm(start, "--dtype", "float32", "--logprobs-mode", "processed_logprobs") as url:
        yield url


@pytest.fixture
def scripted(server, peer):
    """A proxy to the real vLLM, which answers only /v1/completions itself. `script.sample` gives the tokens."""
    from interop.servers.scripted import reply_ids
    from support import forward

    from graphjin_env.sandbox import Solver

    def respond(request):
        if request.path != "/v1/completions":
            return script.change(request, forward(request, server)[:2])
        prompt = request.json["prompt"]
        prompt = prompt[0] if isinstance(prompt[0], list) else prompt
        if isinstance(tokens := script.sample(prompt), tuple):
            return tokens
        logprobs = {
            "tokens": [f"token_id:{token}" for token in tokens],
            "token_logprobs": [-0.5] * len(tokens),
            "top_logprobs": [{f"token_id:{token}": -0.5} for token in tokens],
        }
        return 200, {"choices": [{"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": logprobs}]}

    script = SimpleNamespace(policy=Solver(), change=lambda request, reply: reply, url=peer(respond).url)
    script.sample = lambda prompt: reply_ids(script.policy, prompt)
    return script
