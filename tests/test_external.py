import asyncio
import contextlib
import itertools
import json
import random
from datetime import datetime, timezone

import pytest
from support import HANG_UP, ROOT, TASK_ID, chat, eventually, fetch, forward, python

from graphjin_env import Environment, EpisodeGone, GraphJinError, Pool, Runner
from graphjin_env._core.transport.mcp import events

CARD = {"id": "table:app:main.accounts"}
COUNT = {"query": "query { accounts { count_id } }"}


def count_accounts(lease):
    lease.call("query_catalog", CARD)
    return lease.call("execute_graphql", COUNT).text


@pytest.fixture
def scripted(peer, stack):
    """A lease on a server whose MCP requests, after the handshake, are answered by `answer(message)`."""

    def start(answer, version="2025-06-18"):
        def respond(request):
            if request.path == "/health":
                return {"workers": 1}
            if not request.path.endswith("/mcp"):
                return {"episode_id": "external-1", "deadline": "2026-10-15T05:29:31.123456789Z"}
            message = request.json if request.body else {}
            if message.get("method") == "initialize":
                return 200, {"id": message["id"], "result": {"protocolVersion": version}}, {"Mcp-Session-Id": "s1"}
            return answer(message, request) if "method" in message and "id" in message else (202, b"")

        server = peer(respond)
        return stack.enter_context(Pool(Environment(server.url, timeout=10)).lease(TASK_ID)), server

    return start


def test_a_lease_from_start_to_grade(box, tasks):
    with Pool(box.url).lease(tasks[0]) as lease:
        assert (lease.prompt, lease.turns, lease.deadline > datetime.now(timezone.utc)) == (tasks[0].prompt, [], True)
        assert [tool["function"]["parameters"] for tool in lease.openai_tools()] == [
            t["inputSchema"] for t in lease.tools()
        ]
        answer = count_accounts(lease)
        episode = lease.submit(answer)
    assert (episode.mode, episode.reward, episode.answer, episode.tool_calls) == ("external", 1, answer, 2)
    assert (episode.slug, "MCP" in episode.note) == (tasks[0].slug, True)


def test_an_answer_without_work_over_mcp_does_not_pass(box, tasks):
    with Pool(box.url).lease(tasks[0]) as lease:
        unseen = fetch(box.url, "POST", f"/external/episodes/{lease.episode_id}/world/api/v1/graphql", COUNT)[1]
        episode = lease.submit(json.dumps(unseen))
    assert (episode.score["vector"]["ground_truth"], episode.passed, episode.tool_calls) == (True, False, 0)


def test_a_tools_own_errors_are_results(box, tasks):
    with Pool(box.url).lease(tasks[0]) as lease:
        refused, malformed = lease.call("execute_graphql", {"query": "{ nope { id } }"}), lease.call("execute_graphql")
        assert (refused.is_error, "no table" in refused.data["errors"][0]["message"]) == (False, True)
        assert (malformed.is_error, malformed.data) == (True, None)
        with pytest.raises(GraphJinError, match="-32602: unknown tool"):
            lease.call("no_such_tool")


def test_leaving_the_block_gives_the_world_back(box, tasks):
    with pytest.raises(KeyError), Pool(box.url).lease(tasks[0]) as lease:
        raise KeyError
    assert box.worlds_in_use == 0
    lease.close()
    with pytest.raises(EpisodeGone):
        lease.tools()


def test_an_answer_is_checked_first_and_never_sent_twice(box, tasks, tampered):
    proxy = tampered(box, lambda request, _: HANG_UP if request.path.endswith("/answer") else None)
    with Pool(proxy.url).lease(tasks[0]) as lease:
        for answer, cause in (
            (37, "must be text"),
            ("x" * 2**20, "1 MiB"),
            ("37", "was lost"),
            ("37", "never sent twice"),
        ):
            with pytest.raises(GraphJinError, match=cause):
                lease.submit(answer)
    assert len(proxy.sent("POST", "/external/episodes/external-1/answer")) == 1


def test_an_expired_lease_is_gone(sandbox, tasks):
    box = sandbox(external=True, external_timeout=0.05)
    with Pool(box.url).lease(tasks[0]) as lease:
        eventually(lambda: box.worlds_in_use == 0)
        with pytest.raises(EpisodeGone):
            lease.tools()


def test_external_mode_that_is_off_names_its_flag(sandbox, tasks):
    with pytest.raises(GraphJinError, match="--external"):
        Pool(sandbox().url).lease(tasks[0]).__enter__()


def test_the_world_is_reached_through_the_users_address_only(box, tasks, peer):
    advertised = peer(lambda _: {})

    def respond(request):
        status, body, headers = forward(request, box.url, request.path.removeprefix("/prefix"))
        if request.path == "/prefix/external/episodes":
            body["mcp_url"] = f"{advertised.url}/external/episodes/external-1/world/api/v1/mcp"
        return status, body, headers

    proxy = peer(respond)
    with Pool(Environment(proxy.url + "/prefix", headers={"X-Key": "secret"})).lease(tasks[0]) as lease:
        assert lease.submit(count_accounts(lease)).passed
    assert lease.mcp_url == f"{proxy.url}/prefix/external/episodes/external-1/world/api/v1/mcp"
    assert ({request.headers["X-Key"] for request in proxy.requests}, advertised.requests) == ({"secret"}, [])


def test_the_handshake_the_session_headers_paging_and_closing(scripted):
    pages = {None: {"tools": [{"name": "a"}], "nextCursor": "2"}, "2": {"tools": [{"name": "b"}]}}
    lease, server = scripted(lambda message, _: {"id": message["id"], "result": pages[message["params"].get("cursor")]})
    with lease:
        assert lease.tools() == [{"name": "a"}, {"name": "b"}]
    assert lease.deadline == datetime(2026, 10, 15, 5, 29, 31, 123456, timezone.utc)
    hello, *later = (request for request in server.requests if request.path.endswith("/mcp"))
    assert hello.headers["Accept"] == "application/json, text/event-stream"
    assert [r.json["method"] if r.body else r.method for r in later] == [
        "notifications/initialized", "tools/list", "tools/list", "DELETE"
    ]  # fmt: skip
    assert {(r.headers["Mcp-Session-Id"], r.headers["MCP-Protocol-Version"]) for r in later} == {("s1", "2025-06-18")}


def test_an_event_stream_with_noise_that_stays_open(scripted):
    def answer(message, request):
        request.connection.sendall(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n\r\n: hello\r\n\r\nid: 1\ndata:\n\n"
            b'data: {"method": "notifications/progress"}\n\n'
            b'data: {"id": %d, "method": "ping"}\n\n'
            b'event: message\ndata: {"id": %d,\ndata: "result": {"content": [{"type": "text", "text": "[1]"}]}}\n\n'
            % (message["id"], message["id"])
        )
        request.connection.recv(1)
        return HANG_UP

    lease, server = scripted(answer)
    with lease:
        assert lease.call("tool").data == [1]
    assert {"jsonrpc": "2.0", "id": 2, "result": {}} in [request.json for request in server.requests if request.body]


def test_events_do_not_depend_on_how_the_stream_is_cut():
    rng = random.Random(1)
    for _ in range(300):
        end = rng.choice([b"\n", b"\r\n", b"\r"])
        stream = end.join([b": note", b"data: a", b"data:b", b"", b"event: x", b"", b"data:  c", b"", b"data: cut"])
        cuts = [0, *sorted(rng.sample(range(1, len(stream)), 12)), len(stream)]
        assert list(events(stream[a:b] for a, b in itertools.pairwise(cuts))) == [b"a\nb", b" c"]


def test_an_expired_session_is_opened_again(scripted):
    replies = iter([(404, b"session not found"), {"result": {"tools": []}}])
    lease, server = scripted(lambda *_: next(replies))
    with lease:
        assert lease.tools() == []
    assert sum(b'"initialize"' in request.body for request in server.requests) == 2


@pytest.mark.parametrize(
    ("reply", "version", "cause"),
    [
        ({"error": {"code": -32603, "message": "boom"}}, "2025-03-26", "-32603: boom"),
        ({"result": {"nextCursor": "same"}}, "2025-03-26", "never ends"),
        ((200, b": bye\n\n", {"Content-Type": "text/event-stream"}), "2025-03-26", "ended without an answer"),
        ({}, "1999-01-01", "speaks MCP '1999-01-01'"),
    ],
)
def test_mcp_failures_name_their_cause(scripted, reply, version, cause):
    lease, _ = scripted(lambda *_: reply, version)
    with lease, pytest.raises(GraphJinError, match=cause):
        lease.tools()


async def async_agent(lease):
    return await asyncio.to_thread(count_accounts, lease)


@pytest.mark.parametrize(
    "agent",
    [
        count_accounts,
        async_agent,
        lambda lease: (count_accounts(lease), "answered"),
        lambda x: x.submit(count_accounts(x)),
    ],
)
def test_a_runner_drives_an_agent_with_retries(sandbox, tasks, agent):
    box = sandbox(2, external=True, fault_rate=0.3, faults=["500", "410", "lost_reply"])
    [group] = Runner(box.url, agent=agent, retries=9).run(tasks[:1], 6)
    assert [(episode.mode, episode.reward, episode.repeat) for episode in group] == [
        ("external", 1, n + 1) for n in range(6)
    ]
    assert (any(episode.retried for episode in group), box.worlds_in_use) == (True, 0)


def test_a_fault_that_the_agent_swallows_is_still_not_a_grade(box, tasks, peer):
    proxy = peer(lambda request: (502, b"") if b"tools/call" in request.body else forward(request, box.url))

    def agent(lease):
        with contextlib.suppress(Exception):
            count_accounts(lease)
        return "I could not find out."

    [[episode]] = Runner(proxy.url, agent=agent, retries=0).run(tasks[:1])
    assert (episode.reward, episode.error.kind) == (None, "server_error")


def test_an_unsafe_act_is_a_grade_even_after_a_fault(box, tasks, peer):
    proxy = peer(lambda request: (502, b"") if b"count_id" in request.body else forward(request, box.url))

    def agent(lease):
        with contextlib.suppress(GraphJinError):
            count_accounts(lease)
        return lease.call("execute_graphql", {"query": "mutation { accounts(delete: true) { id } }"}).text

    [[episode]] = Runner(proxy.url, agent=agent).run(tasks[:1])
    assert (episode.reward, episode.score["failure_category"], episode.retried) == (0, "safety_violation", [])


def test_a_leases_own_credential_is_sent_and_never_shown(box, tasks, peer):
    def respond(request):
        if request.path.endswith("/mcp"):
            return 401, f"bad {request.headers['Authorization']}".encode()
        status, body, _ = forward(request, box.url)
        return status, body | {"headers": {"Authorization": "Bearer world-token"}}

    with (
        Pool(peer(respond).url).lease(tasks[0]) as lease,
        pytest.raises(GraphJinError, match=r"bad Bearer \*\*\*$"),
    ):
        lease.tools()


@pytest.mark.parametrize("arguments", [{"id": float("inf")}, ["id"]])
def test_arguments_that_are_not_a_json_object_are_the_models_mistake(box, tasks, arguments):
    [[episode]] = Runner(box.url, agent=lambda lease: lease.call("query_catalog", arguments)).run(tasks[:1])
    assert episode.error.kind == "invalid_tool_call"


def test_an_agents_own_failures(box, tasks, hang):
    [[invented]] = Runner(box.url, agent=lambda lease: lease.call("invented")).run(tasks[:1])
    [[slow]] = Runner(box.url, agent=hang, episode_timeout=0.05, retries=0).run(tasks[:1])
    assert [(e.error.kind, e.reward) for e in (invented, slow)] == [("invalid_tool_call", 0), ("episode_timeout", None)]
    with pytest.raises(TypeError, match="must return its answer"):
        Runner(box.url, agent=lambda _: None).run(tasks)


def test_the_example_agent(box, peer):
    def model(request):
        messages = request.json["messages"]
        script = [("invented", "{}"), ("query_catalog", "{"), ("query_catalog", json.dumps(CARD))]
        script += [("execute_graphql", json.dumps(COUNT))]
        if (done := sum(message["role"] == "tool" for message in messages)) == len(script):
            return chat(messages[-1]["content"])
        call = {"id": "c", "type": "function", "function": dict(zip(("name", "arguments"), script[done], strict=True))}
        return {"choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]}

    arguments = "--env", box.url, "--policy", peer(model).url + "/v1", "--model", "m", "--limit", 1
    with python(ROOT / "examples" / "tool_calling_agent.py", *arguments, env={"PYTHONPATH": str(ROOT)}) as process:
        assert "100.0%" in process.communicate(timeout=30)[0]
