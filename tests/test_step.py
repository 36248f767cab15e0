import signal
import threading
import time

import pytest
from support import HANG_UP, TASK_ID, forward, program, python

from graphjin_env import (
    Completion,
    EpisodeGone,
    EpisodeTimeout,
    IncompleteGroup,
    NothingAwaiting,
    RunAborted,
    StepEnvironment,
    StepError,
    group_advantages,
    group_rollout,
    run_episode,
)
from graphjin_env.sandbox import Solver


def test_an_episode_by_hand(box, tasks):
    steps, solver = StepEnvironment(box.url), Solver()
    state, stages = steps.reset(tasks[0]), []
    while not state.done:
        assert state.reward is None
        stages.append(state.stage)
        state = steps.step(state.episode_id, solver(state))
    assert (stages, state.passed, state.reward) == (["executor", "responder"], True, 1)
    steps.abandon(state.episode_id)
    with pytest.raises(EpisodeGone):
        steps.step(state.episode_id, "")


def test_a_reward_of_zero_is_left_out_and_still_a_grade(box, tasks):
    episode = run_episode(box.url, tasks[0], lambda _: "prose")
    assert not {"reward", "pass"} & episode.raw.keys()
    assert (episode.graded, episode.reward, episode.passed) == (True, 0, False)


def test_a_reset_can_come_back_done(box, tasks):
    episode = run_episode(box.url, tasks[-1], lambda _: pytest.fail("there is no prompt"))
    assert (episode.done, episode.reward, episode.turns) == (True, 1, [])


def test_token_counts_are_sent_and_kept_and_health_is_not_needed(box, tasks, tampered):
    proxy = tampered(box, lambda *_: None)
    episode = run_episode(StepEnvironment(proxy.url), tasks[0].slug, complete=lambda s: (Solver()(s), 11, 7))
    assert {(r.json["prompt_tokens"], r.json["completion_tokens"]) for r in proxy.sent("POST", "/step")} == {(11, 7)}
    assert [turn.completion.prompt_tokens for turn in episode.turns] == [11] * 2
    assert proxy.sent("GET", "/health") == []


def test_a_turn_keeps_the_prompt_that_the_policy_changed(box, tasks):
    def policy(state):
        text = Solver()(state)
        state.messages[0]["content"] = "changed"
        state.messages.append({"role": "assistant", "content": text})
        return text

    for turn in run_episode(box.url, tasks[0], policy).turns:
        assert (len(turn.messages), "changed" in str(turn.messages)) == (2, False)


def test_null_messages_are_an_empty_prompt(peer):
    server = peer(lambda _: {"episode_id": "step-1", "observation": {"stage": "unknown", "messages": None}})
    assert StepEnvironment(server.url).reset(TASK_ID).messages == []


@pytest.mark.parametrize(("status", "error"), [(409, NothingAwaiting), (410, EpisodeGone), (504, EpisodeTimeout)])
def test_step_errors_have_their_own_classes(peer, status, error):
    server = peer(lambda _: (status, {"error": "the_code", "message": "why"}))
    with pytest.raises(error, match="the_code: why") as raised:
        StepEnvironment(server.url).step("step-1", "")
    assert isinstance(raised.value, StepError)
    assert (raised.value.status, raised.value.code) == (status, "the_code")


def test_a_route_that_is_off_names_its_flag(sandbox, tasks):
    url = sandbox().url
    for call in lambda: StepEnvironment(url).reset(tasks[0]), lambda: group_rollout(url, tasks[0], 2, Solver()):
        with pytest.raises(StepError, match=r"--step.*GJ_ENV_STEP=true"):
            call()


def test_an_oversized_completion_is_not_sent(box, tasks, tampered):
    proxy = tampered(box, lambda *_: None)
    with pytest.raises(StepError, match="1 MiB"):
        run_episode(proxy.url, tasks[0], lambda _: '"' * 600_000)  # it doubles when escaped
    assert proxy.sent("POST", "/step") == []


def test_any_text_can_be_a_completion(box, tasks):
    text = "é\ud800\x00" + "字" * 100_000
    assert text in str(run_episode(box.url, tasks[0], lambda _: text).turns[1].messages[2]["content"])


def test_a_step_whose_reply_was_lost_is_not_sent_again(box, tasks, tampered):
    proxy = tampered(box, lambda request, _: HANG_UP if request.path == "/step" else None)
    with pytest.raises(StepError, match="connection was lost"):
        run_episode(proxy.url, tasks[0], Solver())
    assert len(proxy.sent("POST", "/step")) == 1


@pytest.mark.parametrize(
    "error",
    [KeyError("mine"), KeyboardInterrupt(), EpisodeGone("mine"), RunAborted(EpisodeGone("mine")), StopIteration()],
)
@pytest.mark.parametrize("concurrency", [None, 4])
def test_a_policy_exception_frees_every_world_and_is_raised_unchanged(box, tasks, error, concurrency):
    calls = []

    def policy(state):
        calls.append(state)
        raise error

    with pytest.raises(type(error)) as raised:
        group_rollout(box.url, tasks[0], 50, policy, concurrency=concurrency)
    assert raised.value is error
    assert (box.worlds_in_use, len(calls) <= 4) == (0, True)
    with pytest.raises(type(error)):
        run_episode(box.url, tasks[0], policy)


@pytest.mark.parametrize("output", [None, b"bytes", {"javascriptCode": ""}, ("text", 1), (None, 1, 2)])
def test_a_policy_that_returns_no_completion_is_a_bug(box, tasks, output):
    with pytest.raises(TypeError, match="must"):
        group_rollout(box.url, tasks[0], 2, lambda _: output)


def test_max_turns_raises_and_frees_the_world(box, tasks):
    with pytest.raises(StepError, match="max_turns=1"):
        run_episode(box.url, tasks[0], Solver(), max_turns=1)


def test_a_delete_that_fails_is_tried_again(box, tasks, peer):
    def respond(request):
        first_delete = request.method == "DELETE" and len(proxy.sent("DELETE", request.path)) == 1
        return (503, b"") if first_delete else forward(request, box.url)

    proxy = peer(respond)
    with pytest.raises(ZeroDivisionError):
        run_episode(proxy.url, tasks[0], lambda _: 1 / 0)
    assert box.worlds_in_use == 0


def test_a_malformed_reset_gives_its_world_back(box, tasks, tampered):
    with pytest.raises(StepError, match="`observation`"):
        run_episode(tampered(box, lambda _, body: body.update(observation=1)).url, tasks[0], Solver())


def test_ctrl_c_during_a_reset_gives_its_world_back(box, tasks, tampered):
    def interrupt(request, _):
        if request.path == "/step/reset":
            process.send_signal(signal.SIGINT)
            time.sleep(0.1)

    code = f"""
import signal, graphjin_env
signal.signal(signal.SIGINT, signal.default_int_handler)
graphjin_env.run_episode({tampered(box, interrupt).url!r}, {tasks[0].task_id!r}, str)
"""
    with python("-c", code) as process:
        assert process.communicate(timeout=20)[1].endswith("KeyboardInterrupt\n")
    assert (box.peak_worlds_in_use, box.worlds_in_use) == (1, 0)


def test_a_group_survives_one_failed_health_check(box, tasks, tampered):
    proxy = tampered(box, lambda *_: (502, b"") if len(proxy.requests) == 1 else None)
    assert group_rollout(proxy.url, tasks[0], 2, Solver()).status.ok


def test_an_id_that_a_restarted_server_gave_out_again_is_left_alone(sandbox, tasks):
    old = sandbox(step=True)
    steps, asked, resume, results = StepEnvironment(old.url), threading.Event(), threading.Event(), []

    def waits(state):
        asked.set()
        resume.wait()
        return Solver()(state)

    def restarts(_):
        old.close()
        sandbox(step=True, listen=old.url.removeprefix("http://"))
        newer.start()
        asked.wait()
        return "meant for the old episode"

    newer = threading.Thread(target=lambda: results.append(run_episode(old.url, tasks[0], waits)))
    with pytest.raises(EpisodeGone, match="restarted"):
        run_episode(steps, tasks[0], restarts)
    resume.set()
    newer.join()
    assert (results[0].episode_id, results[0].passed, len(results[0].turns)) == ("step-1", True, 2)


def test_a_reply_about_another_task_is_not_a_grade(box, tasks, tampered):
    proxy = tampered(box, lambda _, body: body.update(task_id=TASK_ID) if body.get("done") else None)
    with pytest.raises(EpisodeGone):
        run_episode(proxy.url, tasks[0], Solver())


def test_a_group_has_rewards_and_advantages(box, tasks):
    group = group_rollout(box.url, tasks[0], n=8, complete_fn=Solver(0.5), concurrency=8)
    assert (group.task, [episode.repeat for episode in group], group.status.ok) == (tasks[0], [*range(1, 9)], True)
    assert len(set(group.rewards)) > 1
    assert group_advantages(group) == pytest.approx([reward - sum(group.rewards) / 8 for reward in group.rewards])


@pytest.mark.parametrize("old_server", [False, True])
def test_a_group_asks_for_the_whole_pool_and_no_more(sandbox, tasks, tampered, old_server):
    box = sandbox(8, step=True)  # it has more worlds than it admits to, so that asking for more would show

    def pool_of_three(request, body):
        if request.path == "/health":
            body.update(workers=3, capabilities={"drive_modes": ["step"], "pool": 3})
            if old_server:
                del body["capabilities"], body["build"]

    together = threading.Barrier(3, timeout=20)
    policy = lambda state: (together.wait(), Solver()(state))[1]  # noqa: E731
    assert group_rollout(tampered(box, pool_of_three).url, tasks[0], 9, policy, concurrency=64).status.ok
    assert box.peak_worlds_in_use == 3


def test_a_plain_function_runs_one_attempt_at_a_time_on_the_calling_thread(box, tasks):
    threads = set()

    def policy(state):
        threads.add(threading.current_thread())
        return Completion(Solver()(state))

    assert group_rollout(box.url, tasks[0], 4, policy).rewards == [1] * 4
    assert (threads, box.peak_worlds_in_use) == ({threading.current_thread()}, 1)


@pytest.mark.parametrize("fault", ["500", "410", "504", "lost_reply", "outage"])
def test_a_fault_is_retried_as_a_new_episode(sandbox, tasks, fault):
    box = sandbox(4, step=True, support_model=True, fault_rate=0.3, faults=[fault])
    group = group_rollout(box.url, tasks[0], 16, Solver(), concurrency=1, retries=9)
    shown = group.rewards.index(1) if fault == "outage" else 0  # until then nothing shows that there is a provider
    assert all(episode.error.suspect and not episode.retried for episode in group[:shown])
    assert group.rewards[shown:] == [1] * (16 - shown)
    assert sum(run["retries"] for run in group.status.metrics) > 0
    assert "retried" in group.status.message


def test_a_fault_that_remains_raises_with_the_group_unless_partial(sandbox, tasks):
    box = sandbox(step=True, support_model=True, fault_rate=1, faults=["500"])
    with pytest.raises(IncompleteGroup, match="0 of 2 graded") as raised:
        group_rollout(box.url, tasks[0], 2, Solver(), retries=1)
    assert [(e.reward, e.error.kind, len(e.retried)) for e in raised.value.group] == [(None, "server_error", 1)] * 2
    assert group_rollout(box.url, tasks[0], 2, Solver(), retries=0, partial=True).rewards == [None, None]


@pytest.mark.usefixtures("impatient")
def test_a_server_that_dies_leaves_the_finished_attempts(sandbox, tasks):
    box = sandbox(step=True)

    def policy(state):
        if state.episode_id == "step-2":
            box.close()
        return Solver()(state)

    with pytest.raises(IncompleteGroup) as raised:
        group_rollout(box.url, tasks[0], 3, policy)
    assert raised.value.group.rewards == [1, None, None]


def test_a_suspect_stays_in_the_group_and_is_not_retried(box, tasks, tampered):
    proxy = tampered(box, lambda *_: None)
    group = group_rollout(proxy.url, tasks[0], 2, lambda _: program("x" * 2**20))
    assert [episode.error.kind for episode in group] == ["completion_too_large"] * 2
    assert group.rewards == [0, 0]
    assert len(proxy.sent("POST", "/step/reset")) == 2


@pytest.mark.parametrize("options", [{"n": 0}, {"concurrency": 1.5}, {"retries": -1}, {"reward_profile": "best"}])
def test_bad_group_arguments_are_named(box, tasks, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        group_rollout(box.url, tasks[0], **{"n": 2, "complete_fn": Solver(), **options})
    assert box.peak_worlds_in_use == 0
