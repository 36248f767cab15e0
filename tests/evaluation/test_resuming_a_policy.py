"""A log is continued only by the policy that began it, whatever shape that has."""

import functools
import itertools
import json
import re
import textwrap
import threading
import types

import pytest
from support import jsonl, python

from graphjin_env import InvalidRequest, Runner
from graphjin_env.evaluation import compare, measure
from graphjin_env.sandbox import PolicyServer, Solver

PRELUDE = """
import argparse, dataclasses, functools, sys, types
from graphjin_env import OpenAIPolicy, batched, by_stage, chat_agent
def new(model): return OpenAIPolicy(URL, model, api_key=KEY)
def ask(inner, prompt, state):
    messages = [*state.messages, {"role": "user", "content": prompt}]
    return inner(dataclasses.replace(state, observation={"messages": messages}))
def closure(inner, prompt): return lambda state: ask(inner, prompt, state)
class Holder:
    def __init__(self, inner, prompt): self.inner, self.prompt, self.calls = inner, prompt, 0
    def __call__(self, state): return self.answer(state)
    def answer(self, state):
        self.calls += 1
        return ask(self.inner, self.text, state)
    @property
    def text(self): return self.prompt
def decorated(function):
    @functools.wraps(function)
    def wrapper(state): return function(state)
    return wrapper
"""
# Each is a program that makes a `policy` or an `agent`. MODEL and PROMPT stand for literals.
SHAPES = {
    "closure": "policy = closure(new(MODEL), PROMPT)",
    "module": "inner, prompt = new(MODEL), PROMPT\ndef policy(state): return ask(inner, prompt, state)",
    "literals": "policy = lambda state: ask(new(MODEL), PROMPT, state)",
    "defaults": "def policy(state, inner=new(MODEL), *, prompt=PROMPT): return ask(inner, prompt, state)",
    "async": "inner = closure(new(MODEL), PROMPT)\nasync def policy(state): return inner(state)",
    "object": "policy = Holder(new(MODEL), PROMPT)",
    "method": "policy = Holder(new(MODEL), PROMPT).answer",
    "decorator": "policy = decorated(closure(new(MODEL), PROMPT))",
    "library's decorator": "policy = functools.singledispatch(closure(new(MODEL), PROMPT))",
    "partial": "policy = functools.partial(ask, new(MODEL), PROMPT)",
    "partial of an object": "policy = functools.partial(Holder.answer, Holder(new(MODEL), PROMPT))",
    "batched": "one = closure(new(MODEL), PROMPT)\npolicy = batched(lambda states: [one(state) for state in states])",
    "by_stage": "policy = by_stage(new('helper'), executor=Holder(new(MODEL), PROMPT))",
    "by_stage inside": "policy = decorated(by_stage(new('helper'), executor=Holder(new(MODEL), PROMPT)))",
    "dict": """
        config = {"inner": new(MODEL), "shots": [{"content": PROMPT}], "calls": 0}
        def policy(state):
            config["calls"] += 1
            return ask(config["inner"], config["shots"][0]["content"], state)
    """,
    "arguments": """
        args = argparse.Namespace(model=MODEL, prompt=PROMPT, unread=KEY)
        def policy(state): return ask(new(args.model), args.prompt, state)
    """,
    "dataclass": """
        config = dataclasses.make_dataclass("Config", ["url", "model", "prompt"])(URL, MODEL, PROMPT)
        def inner(): return OpenAIPolicy(config.url, config.model)
        def prompt(): return dataclasses.astuple(config)[2]
        policy = decorated(lambda state: ask(inner(), prompt(), state))
    """,
    "another module": """
        prompts = types.ModuleType("prompts")
        prompts.SYSTEM, prompts.inner = PROMPT, new(MODEL)
        def policy(state): return ask(prompts.inner, prompts.SYSTEM, state)
    """,
    "a message and a model's name": """
        model_name, hint = MODEL, {"role": "user", "content": PROMPT}
        def policy(state):
            return new(model_name)(dataclasses.replace(state, observation={"messages": [*state.messages, hint]}))
    """,
    "replicas beside a growing list": """
        replicas, stages = [closure(new(MODEL), PROMPT)], []
        def policy(state):
            stages.append(state.stage)
            return replicas[0](state)
    """,
    "chat_agent": "agent = chat_agent(new(MODEL), PROMPT)",
    "agent": "inner = chat_agent(new(MODEL), PROMPT)\ndef agent(lease): return inner(lease)",
}


@pytest.fixture
def resume(box, tasks, log):
    def run(policy=None, *, agent=None, repeats=1):
        with Runner(box.url, policy, agent=agent) as runner:
            return measure(runner, tasks=tasks[:1], repeats=repeats, out=log, resume=True)

    return run


@pytest.fixture
def player(stack):
    """Run a program afresh, with a new server and a new key."""
    keys = itertools.count()

    def make(shape, model="old", prompt="Be brief"):
        names = {"__name__": "program", "URL": stack.enter_context(PolicyServer()).url, "KEY": f"hunter{next(keys)}"}
        exec(PRELUDE + textwrap.dedent(shape).replace("MODEL", repr(model)).replace("PROMPT", repr(prompt)), names)
        return {name: names[name] for name in ("policy", "agent") if name in names}

    return make


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_new_model_or_prompt_is_refused_and_a_new_address_or_key_is_not(resume, player, shape):
    resume(**player(shape))
    assert resume(**player(shape), repeats=2).summary.graded == 2
    for change in {"model": "new"}, {"prompt": "Be thorough"}:
        with pytest.raises(InvalidRequest, match="cannot resume") as refusal:
            resume(**player(shape, **change), repeats=2)
        assert not re.search("Be brief|Be thorough|hunter", str(refusal.value))


def test_the_refusal_says_what_differs_and_the_log_keeps_no_prompt_or_key(resume, player, log):
    resume(**player(SHAPES["closure"]))
    with pytest.raises(InvalidRequest, match=r"in policy.reads.inner.model \('old' and 'new'\), \S+prompt\. If"):
        resume(**player(SHAPES["closure"], "new", "Be thorough"))
    assert not re.search("Be brief|hunter", log.read_text())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("OpenAIPolicy(URL, 'm'), None", "OpenAIPolicy(URL, 'm', max_tokens=64), None"),
        ("new('m'), None", "new('m'), 'Think'"),
    ],
    ids=["an option", "a prompt"],
)
def test_a_setting_that_was_not_set_at_first_is_refused(resume, player, first, second):
    shape = "inner, system = {}\ndef policy(state): return ask(inner, system or 'Go', state)"
    resume(**player(shape.format(first)))
    with pytest.raises(InvalidRequest, match="cannot resume"):
        resume(**player(shape.format(second)))


def test_a_sampling_setting_counts_and_any_other_number_does_not(resume):
    def holding(temperature, patience):
        return lambda state: (temperature, patience, Solver()(state))[2]

    resume(holding(0.2, 1))
    resume(holding(0.2, 2))
    with pytest.raises(InvalidRequest, match=r"reads\.temperature"):
        resume(holding(0.7, 1))


def busy(solver):
    count, calls, cache, seen, lock = 0, [], {}, set(), threading.Lock()
    totals, box, ids = {"calls": 0}, types.SimpleNamespace(calls=0), itertools.count()

    def bump(counts):
        counts["calls"] += 1

    def policy(state):
        nonlocal count
        with lock:
            count, box.calls = count + 1, next(ids) + 1
            bump(totals)
            calls.append((solver, state))
            seen.add(state.episode_id)
            return cache.setdefault(f"{state.repeat} {state.messages}", solver(state))

    return policy


@pytest.mark.parametrize("wrap", [lambda policy: policy, functools.partial], ids=["closure", "partial"])
def test_running_state_refuses_nothing_and_hides_no_setting(resume, wrap):
    policy = wrap(busy(Solver()))
    for repeats, one in enumerate([policy, policy, wrap(busy(Solver())), policy], 1):
        assert resume(one, repeats=repeats).summary.graded == repeats
    with pytest.raises(InvalidRequest, match=r"differ in \S+solver.error_rate"):
        resume(wrap(busy(Solver(0.5))), repeats=4)


def test_state_that_changed_only_as_the_run_stopped_refuses_nothing(resume):
    failures = [0]

    def policy(state):
        if state.repeat == 2 and not failures[0]:
            failures[0] += 1
            raise RuntimeError("once")
        return Solver()(state)

    resume(policy)
    with pytest.raises(RuntimeError):
        resume(policy, repeats=2)
    assert resume(policy, repeats=2).summary.graded == 2


def test_state_from_before_the_run_refuses_nothing(resume):
    def having_failed(count):
        errors = ["failed"] * count

        def policy(state):
            nonlocal count
            if not state.messages:
                count += 1
                errors.append("failed")
            return Solver()(state)

        return policy

    resume(having_failed(3))
    assert resume(having_failed(0), repeats=2).summary.graded == 2


def test_a_client_that_sets_itself_up_on_first_use_refuses_nothing(resume):
    def using(client):
        return lambda state: vars(client).get("chat", Solver())(state)

    used, new = threading.local(), threading.local()
    used.chat = Solver()
    resume(using(used))
    assert resume(using(new), repeats=2).summary.graded == 2


def test_compare_shows_a_changed_setting_and_no_running_state(box, tasks):
    policy = busy(Solver())
    runs = [measure(Runner(box.url, one), tasks=tasks[:1]) for one in (policy, policy, busy(Solver(seed=1)))]
    assert compare(*runs[:2]).settings == {}
    assert compare(*runs[1:]).settings == {"reads.solver.seed": ("0", "1")}


def test_an_unchanged_program_resumes_in_a_new_process(box, log):
    program = """
import datetime, logging, os, random, sys, time, uuid
from graphjin_env import OpenAIPolicy, Runner
from graphjin_env.evaluation import measure
from graphjin_env.sandbox import PolicyServer
began, clock, now, session, pid = time.time(), time.time_ns(), datetime.datetime.now(), uuid.uuid4().hex, os.getpid()
logger, rng, stages, marks = logging.getLogger(), random.Random(), set("abcdefgh"), {object(): 1}
with PolicyServer() as server:
    where = server.url
    def policy(state):
        logger.debug("", began, clock, now, session, pid, rng.random(), stages, marks, state.stage in {"a", "b", "c"})
        return OpenAIPolicy(where, "m")(state)
    with Runner(sys.argv[1], policy) as runner:
        run = measure(runner, tasks=runner.tasks()[:1], repeats=int(sys.argv[3]), out=sys.argv[2], resume=True)
print(run.summary.graded)
"""
    for repeats in 1, 2:
        with python("-c", program, box.url, log, repeats) as process:
            out, err = process.communicate(timeout=60)
        assert out == f"{repeats}\n", err


def as_an_earlier_release_wrote(log):
    plan, *episodes = jsonl(log.read_text())
    del plan["provenance"]["policy"]["reads"]
    log.write_text("\n".join(map(json.dumps, [plan, *episodes])))


def test_a_log_with_only_the_name_resumes(resume, player, log):
    resume(**player(SHAPES["closure"]))
    as_an_earlier_release_wrote(log)
    assert resume(**player(SHAPES["closure"]), repeats=2).summary.graded == 2


def test_an_earlier_log_of_a_partial_is_still_checked(resume, player, log):
    resume(**player(SHAPES["partial"]))
    as_an_earlier_release_wrote(log)
    assert resume(**player(SHAPES["partial"]), repeats=2).summary.graded == 2
    with pytest.raises(InvalidRequest, match="fingerprint"):
        resume(**player(SHAPES["partial"], "new"), repeats=2)


def test_a_policy_can_say_what_counts_even_after_its_log_was_begun(resume, player):
    resume(**player(SHAPES["closure"]))
    policy = player(SHAPES["closure"], prompt="Be thorough")["policy"]
    policy.describe = lambda: {"name": policy.__qualname__}
    assert resume(policy, repeats=2).summary.graded == 2


def test_values_that_are_endless_or_refuse_to_be_read_stop_nothing(resume):
    class Hostile:
        def __getattr__(self, name):
            raise RuntimeError(name)

    hostile, cycle, wide = Hostile(), [], [[[0] * 5000] * 5000] * 100
    cycle += [cycle] * 9

    def policy(state):
        return Solver()(state) if state else (hostile, cycle, wide, unbound)

    resume(policy)
    assert resume(policy, repeats=2).summary.graded == 2
    unbound = None


def test_a_resume_that_plays_nothing_says_when_it_was_measured(resume, log, caplog):
    resume(Solver())
    log.write_text(re.sub(r'("created_at": ?")[^"]+', r"\g<1>2020-01-02T03:04:05+00:00", log.read_text()))
    resume(Solver(), repeats=2)
    assert "nothing was played" not in caplog.text
    resume(Solver(), repeats=2)
    assert f"nothing was played: {log} is complete, with results measured at 2020-01-02T03:04:05" in caplog.text


def test_so_does_the_command(cli, log):
    first, second = (cli("measure", "--sandbox", "--limit", 1, "--out", log, "--resume") for _ in range(2))
    assert "measured at" not in first.err
    assert f"measured at {jsonl(log.read_text())[0]['created_at']}" in second.err
