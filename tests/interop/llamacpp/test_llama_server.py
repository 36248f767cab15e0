"""OpenAIPolicy and the commands against SmolLM2-135M in a real llama-server."""

import contextlib
import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from smollm_gguf import write_gguf
from support import fetch, unused_url

from graphjin_env import OpenAIPolicy, PolicyError, Runner, StepState, chat_agent
from graphjin_env.evaluation import load_run

TOOL_TEMPLATE = """\
{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}
{% endfor %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    assert shutil.which("llama-server"), "install micromamba and run .ci/interop, or put llama-server on PATH"
    model = tmp_path_factory.mktemp("model") / "smollm.gguf"
    write_gguf(model)

    def start(*flags):
        url = unused_url()
        command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", url.rpartition(":")[2], "--offline"]
        server = stack.enter_context(subprocess.Popen([*command, "--threads", "1", "--cache-ram", "0", *flags]))
        stack.callback(server.kill)
        while True:
            assert server.poll() is None, "the server ended"
            with contextlib.suppress(OSError):
                if fetch(url, "GET", "/health")[0] == 200:
                    return url
            time.sleep(0.1)

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(scope="module")
def roomy(serve):
    return serve("--ctx-size", "8192", "--parallel", "1")


@pytest.fixture(scope="module")
def cramped(serve):
    """Two slots that share a cache of 256 tokens."""
    return serve("--ctx-size", "256", "--parallel", "2", "--kv-unified")


def state(text="Hello", repeat=0):
    return StepState("step-1", observation={"messages": [{"role": "user", "content": text}]}, repeat=repeat)


def forced(url, text, **options):
    return OpenAIPolicy(url, "smollm", grammar=f"root ::= {json.dumps(text, ensure_ascii=False)}", **options)


def test_the_converted_model_is_the_real_one(roomy):
    policy = OpenAIPolicy(roomy, "smollm", temperature=0, max_tokens=8)
    assert "Paris" in policy(state("What is the capital of France?")).text


@pytest.mark.parametrize(("text", "answer"), [("Total: 5", "Total: 5"), ("<think>hm</think>{}", "{}")])
def test_ascii_output_has_the_ids_of_all_that_was_sampled(roomy, caplog, text, answer):
    completion = forced(roomy, text, logprobs=True)(state())
    assert (completion.text, caplog.messages) == (answer, [])
    assert len(completion.token_ids) == len(completion.logprobs) == completion.completion_tokens
    decoded = fetch(roomy, "POST", "/detokenize", {"tokens": completion.token_ids})[1]["content"]
    assert decoded in (text + "<|im_end|>", text + "<|endoftext|>")


def test_output_with_split_characters_has_no_ids_and_one_warning(roomy, caplog):
    policy = forced(roomy, "Total: 5 ✅ 顧客", logprobs=True)
    for completion in policy(state()), policy(state()):
        assert (completion.text, completion.token_ids, completion.logprobs) == ("Total: 5 ✅ 顧客", None, None)
    assert ["token_ids for" in message for message in caplog.messages] == [True]


def test_seeded_attempts_differ_and_a_rerun_repeats_them(roomy):
    def texts():
        policy = OpenAIPolicy(roomy, "smollm", seed=42, temperature=1.5, max_tokens=8, cache_prompt=False)
        return [policy(state("Tell a story.", repeat)).text for repeat in (1, 2, 3)]

    first = texts()
    assert (len(set(first)), texts()) == (3, first)


def test_a_prompt_that_does_not_fit_is_a_suspect_at_once(cramped, sandbox, tasks):
    box, policy = sandbox(step=True, engine="ax"), OpenAIPolicy(cramped, "smollm")
    [[episode]] = Runner(box.url, policy, suspect_reward=-1).run(tasks[:1])
    assert (episode.reward, episode.error.kind, episode.retried) == (-1, "context_overflow", [])


def test_a_completion_that_runs_out_of_context_is_an_overflow(cramped):
    with pytest.raises(PolicyError, match="ran out") as raised:
        OpenAIPolicy(cramped, "smollm", max_tokens=100, ignore_eos=True)(state("table " * 210))
    assert raised.value.kind == "context_overflow"
    assert raised.value.completion.prompt_tokens + raised.value.completion.completion_tokens == 256


def test_a_full_shared_cache_is_a_fault(cramped):
    policy = OpenAIPolicy(cramped, "smollm", max_tokens=100, ignore_eos=True, retries=0)
    states = [state(word * 100) for word in ("table ", "query ")]
    with ThreadPoolExecutor(2) as pool:
        errors = [call.exception() for call in [pool.submit(policy, one) for one in states]]
    assert {(error.kind, "Context size has been exceeded" in str(error)) for error in errors if error} == {
        ("policy_unavailable", True)
    }
    assert policy(states[0]).completion_tokens == 100  # Alone, the same request fits.


def test_a_chat_agent_is_graded_or_its_cause_is_named(serve, cramped, box, tasks, tmp_path):
    """SmolLM2's own template has no tools. With this one the server offers them, and parses the calls."""
    (template := tmp_path / "tools.jinja").write_text(TOOL_TEMPLATE)
    url = serve("--ctx-size", "2048", "--parallel", "1", "--jinja", "--chat-template-file", template)

    def play(url, system=None, **options):
        agent = chat_agent(OpenAIPolicy(url, "smollm", temperature=0, retries=0, **options), system, max_turns=2)
        return Runner(box.url, agent=agent, retries=0).run(tasks[:1])[0][0]

    assert play(url, max_tokens=4).error.kind == "max_turns"  # A reply that is cut off is never the answer.
    answered = play(url, max_tokens=16, stop=[" "])
    assert (answered.graded, answered.passed, answered.answer) == (True, False, answered.chat[-1]["content"])
    # So small a model calls a tool only by copying.
    call = '<tool_call>\n{"name": "query_catalog", "arguments": {"id": "x"}}\n</tool_call>'
    examples = f"<|im_end|>\n<|im_start|>user\n{tasks[0].prompt}<|im_end|>\n<|im_start|>assistant\n{call}" * 2
    looping, cut_off = (play(url, examples, max_tokens=limit) for limit in (32, 18))
    assert [(call.name, call.arguments) for call in looping.calls] == [("query_catalog", {"id": "x"})] * 2
    assert [call.is_error for call in cut_off.calls] == [True] * 2  # and the server took the chat that held the first
    assert [(one.reward, one.error.kind) for one in (looping, cut_off)] == [(0, "max_turns")] * 2
    assert play(cramped, "table " * 300).error.kind == "context_overflow"


def main_job(url):
    model = "--policy", url, "--model", "smollm", "--max-tokens", 12, "--temperature", 0.8, "--seed", 1
    return "--sandbox", "--engine", "ax", "--concurrency", 1, *model


def test_measure_and_grpo_grade_every_episode_of_a_real_model_in_a_real_agent(roomy, cli, tmp_path):
    log = tmp_path / "run.jsonl"
    measured = cli("measure", *main_job(roomy), "--limit", 1, "--repeats", 2, "--out", log, "--json")
    summary = json.loads(measured.out)
    assert (measured.code, summary["graded"], summary["ungraded"], summary["retried"]) == (0, 2, {}, {})
    turns = [turn for episode in load_run(log).episodes() for turn in episode.turns]
    assert len(turns) > 2  # Ax asks again for what it cannot parse.
    assert all(turn.completion.prompt_tokens > 1000 and "javascriptCode" in turn.completion.text for turn in turns)

    group = cli("grpo", *main_job(roomy), "--group", 2)
    assert (group.code, group.out.count("reward 0.000")) == (0, 2)  # No right program fits in 12 tokens.


def test_measure_and_grpo_name_the_cause_when_the_agents_prompt_does_not_fit(cramped, cli):
    measured = cli("measure", *main_job(cramped), "--limit", 2, "--repeats", 2, "--json")
    summary = json.loads(measured.out)
    assert measured.code != 0
    assert summary["graded"] == 0
    assert summary["ungraded"] == {"context_overflow": 4}
    group = cli("grpo", *main_job(cramped), "--group", 2)
    assert group.code == 1
    assert group.out.count("reward 0.000  fail (context_overflow") == 2


def doctor(cli, url):
    flags = "--policy", url, "--model", "smollm", "--max-tokens", 48, "--temperature", 0, "--timeout", 600
    result = cli("doctor", "--sandbox", "--json", *flags)
    found = json.loads(result.out)["policy"]
    return result.code, found["checks"], [finding["code"] for finding in found["findings"]]


def test_doctor_passes_a_roomy_server_and_misses_only_the_prompts_ids(roomy, cli):
    code, checks, findings = doctor(cli, roomy)
    assert (code, checks["schema"], checks["ids"], findings) == (0, "followed", "token_ids, logprobs", ["no_token_ids"])


def test_doctor_finds_a_context_that_is_too_small(cramped, cli):
    code, _, findings = doctor(cli, cramped)
    assert (code, findings) == (1, ["context_too_small", "no_token_ids"])
