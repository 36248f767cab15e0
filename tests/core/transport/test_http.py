import base64
import contextlib
import gc
import http.client
import itertools
import json
import logging
import os
import pickle
import random
import select
import socket
import ssl
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import HANG_UP, SAMPLES, TASK_ID, encoded, forward, python, unused_url

from graphjin_env import Environment, GraphJinError, Pool, StepEnvironment
from graphjin_env._core.transport import mcp
from graphjin_env._core.transport.address import Address

READY = {"status": "ready", "workers": 1}
CERTIFICATE = SAMPLES / "test-only-certificate.pem"  # with its key; for 127.0.0.1 and graphjin.test


def ready(_):
    return READY


@pytest.fixture
def tls():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(CERTIFICATE)
    return context


@pytest.mark.parametrize("head", [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n"])
def test_the_timeout_is_a_deadline_even_when_the_reply_trickles(peer, head):
    def trickle(request):
        request.connection.sendall(head)
        while True:
            request.connection.sendall(b" ")
            time.sleep(0.01)

    with pytest.raises(GraphJinError, match=r"timed out after 0\.1 s"):
        Environment(peer(trickle).url, timeout=0.1).health()


@pytest.mark.parametrize("reply", [HANG_UP, b"HTTP/1.1 200 OK\r\nContent-Length: many\r\n\r\n"])
def test_a_reply_that_cannot_be_read_is_closed(peer, reply):
    """Left to the garbage collector, it prints a traceback from Python 3.13 on."""
    gc.collect()
    with pytest.raises(GraphJinError) as raised:
        Environment(peer(lambda _: reply).url).health()
    replies = [thing for thing in gc.get_objects() if type(thing) is http.client.HTTPResponse]
    assert all(reply.closed for reply in replies), raised.value


def test_a_connection_is_reused_until_the_peer_closes_it(peer):
    server = peer(lambda _: {"episode_id": "step-1", "done": False})
    steps = StepEnvironment(server.url)
    steps.step("step-1", "a")
    steps.step("step-1", "b")
    server.drop_connections()
    steps.step("step-1", "c")
    first, second, third = (request.port for request in server.requests)
    assert first == second != third


def test_a_get_that_races_an_idle_close_is_sent_again_and_a_post_is_not(peer):
    server = peer(lambda _: HANG_UP if len(server.requests) in (2, 4) else READY)
    steps = StepEnvironment(server.url)
    assert steps.health() == steps.health() == READY
    with pytest.raises(GraphJinError, match="connection was lost"):
        steps.step("step-1", "once")
    assert len(server.sent("POST", "/step")) == 1


def test_threads_get_their_own_replies(peer):
    steps = StepEnvironment(peer(lambda request: {"episode_id": request.json["episode_id"]}).url)
    ids = [f"step-{n}" for n in range(200)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda id: steps.step(id, "").episode_id, ids)) == ids


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_opens_its_own_connection(peer):
    server = peer(ready)
    code = f"""
import os, graphjin_env
env = graphjin_env.Environment({server.url!r})
env.health()
if os.fork() == 0:
    env.health()
    os._exit(0)
os.wait()
env.health()
"""
    with python("-c", code) as process:
        assert process.wait(20) == 0
    before, child, after = (request.port for request in server.requests)
    assert before == after != child


def test_a_used_environment_pickles_with_its_settings(peer):
    server = peer(ready)
    env = Environment(server.url, timeout=7, headers={"X-Team": "rl"})
    env.health()
    copy = pickle.loads(pickle.dumps(env))
    assert (copy.health(), copy.timeout, server.requests[-1].headers["X-Team"]) == (READY, 7, "rl")


def test_an_environment_object_lends_its_address_headers_and_timeout(peer):
    server = peer(ready)
    env = Environment(server.url + "/prefix/", timeout=7, headers={"X-Team": "rl"})
    StepEnvironment(env).health()
    assert (server.requests[0].path, server.requests[0].headers["X-Team"]) == ("/prefix/health", "rl")
    assert (StepEnvironment(env).timeout, StepEnvironment(env, timeout=600.0).timeout) == (7, 600)


def test_https_verifies_the_certificate(peer, tls, monkeypatch):
    server = peer(ready, tls=tls)
    with pytest.raises(GraphJinError, match="certificate"):
        Environment(server.url).health()
    monkeypatch.setenv("SSL_CERT_FILE", str(CERTIFICATE))
    env = Environment(server.url)
    assert env.health() == env.health() == READY
    assert len({request.port for request in server.requests}) == 1


def test_a_lease_works_over_https(peer, tls, box, tasks, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(CERTIFICATE))
    proxy = peer(lambda request: forward(request, box.url), tls=tls)
    with Pool(proxy.url).lease(tasks[0]) as lease:
        assert lease.call("query_catalog").data["cards"]


def test_the_proxy_variable_is_honoured_except_for_loopback(peer, monkeypatch):
    server = peer(ready)
    proxy = peer(lambda request: forward(request, server.url, "/health"))
    monkeypatch.setenv("http_proxy", f"http://user:pass@127.0.0.1:{proxy.port}")
    assert Environment("graphjin.test:8090").health() == Environment(server.url).health() == READY
    [request] = proxy.requests
    assert request.path == "http://graphjin.test:8090/health"
    assert request.headers["Proxy-Authorization"] == "Basic " + base64.b64encode(b"user:pass").decode()
    monkeypatch.setenv("no_proxy", "graphjin.test")
    assert Environment("graphjin.test:8090")._endpoint.transport.address.proxy is None


def test_https_goes_through_a_tunnel_that_sees_no_headers(peer, tls, monkeypatch):
    server = peer(ready, tls=tls)

    def tunnel(request):
        with socket.create_connection(("127.0.0.1", server.port)) as upstream:
            request.connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {upstream: request.connection, request.connection: upstream}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)
        return HANG_UP

    proxy = peer(tunnel)
    monkeypatch.setenv("https_proxy", proxy.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(CERTIFICATE))
    with Environment("https://graphjin.test", headers={"Authorization": "Bearer key"}) as env:
        assert env.health() == READY
    assert (proxy.requests[0].path, proxy.requests[0].headers["Authorization"]) == ("graphjin.test:443", None)
    assert server.requests[0].headers["Authorization"] == "Bearer key"


def test_a_redirect_is_not_followed(peer):
    elsewhere = peer(ready)
    with pytest.raises(GraphJinError, match="redirect") as raised:
        Environment(peer(lambda _: (307, b"", {"Location": elsewhere.url + "/health"})).url).health()
    assert (raised.value.status, elsewhere.requests) == (307, [])


def test_no_credential_shows_even_when_the_peer_echoes_it(peer, caplog):
    caplog.set_level(logging.DEBUG)
    server = peer(lambda request: (401, f"{request.path} {request.headers} hunter22".encode()))
    url, headers = f"http://ann:hunter22@127.0.0.1:{server.port}?token=tok-456", {"X-Key": "sk-123"}
    env = Environment(url, headers=headers)
    with pytest.raises(GraphJinError, match="401") as raised:
        env.health()
    basic = base64.b64encode(b"ann:hunter22").decode()
    assert server.requests[0].headers["Authorization"] == f"Basic {basic}"
    shown = "".join([repr(env), env.base_url, raised.value.url, caplog.text, *traceback.format_exception(raised.value)])
    assert [secret for secret in ("hunter22", basic, "sk-123", "tok-456") if secret in shown] == []


@pytest.mark.parametrize(
    "url", ["", "ftp://host", "http://", "host:port", "http://ann:hunter22@host:99999", "ann:hunter22/x@host", None]
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(ValueError, match="not of the form") as raised:
        Environment(url)
    assert "hunter22" not in str(raised.value)


def test_a_header_cannot_inject_another():
    with pytest.raises(ValueError, match="X-Key must be one line"):
        Environment("host", headers={"X-Key": "secret\r\nHost: other"})


def test_a_url_without_its_scheme_works(peer):
    assert Environment(f" localhost:{peer(ready).port}/ ").health() == READY


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ((200, b"<html>Sign in</html>"), "Sign in"),
        ((502, b"<html>\x1b[2JBad gateway</html>"), "502 <html> .2JBad gateway"),
        ((200, b'{"reward": 0.'), "not the expected JSON"),
        ((200, b'{"reward": NaN}'), "NaN"),
        ((200, b'{"reward": 1e999}'), "not a finite number"),
        ((200, b'{"reward": 1' + b"0" * 400 + b"}"), "not a finite number"),
        ({"reward": "1"}, "not a finite number"),
        ({"reward": True}, "not a finite number"),
        ({"reward": 1, "pass": "false"}, "`pass` is 'false'"),
        ({"reward": 1, "score": []}, "`score`"),
        ([], "not a JSON object"),
        ((200, b"[" * 100_000), "nested|not the expected JSON"),
        ((200, b'{"a":' * 300 + b"1" + b"}" * 300), "nested"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{}", "connection was lost"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 67108865\r\n\r\n", "64 MiB"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n", "connection was lost"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nx\r\n{}\r\n", "cannot be read"),
        (b"SSH-2.0-OpenSSH\r\n", "cannot be read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_reply_that_is_not_the_protocol_gives_one_error_with_the_url(peer, response, cause):
    server = peer(lambda request: response if request.method == "POST" else READY)
    with pytest.raises(GraphJinError, match=cause) as raised:
        Environment(server.url).run(TASK_ID)
    assert raised.value.url == server.url + "/episodes"
    assert raised.value.url in str(raised.value)


def test_every_framing_gives_the_same_body_however_it_is_cut(peer):
    rng, body = random.Random(1), json.dumps(READY).encode()

    def chunked():
        cuts = [0, *sorted(rng.sample(range(1, len(body)), 3)), len(body)]
        chunks = b"".join(b"%X;x=y\r\n%s\r\n" % (b - a, body[a:b]) for a, b in itertools.pairwise(cuts))
        return b"HTTP/1.1 200 OK\r\ntransfer-encoding: Chunked\r\n\r\n" + chunks + b"0\r\nTrailer: 1\r\n\r\n"

    interim = b"HTTP/1.1 100 Go on\r\n\r\n"
    framings = [chunked, lambda: b"HTTP/1.0 200\n\n" + body, lambda: interim + encoded(READY)]

    def in_pieces(request):
        data = rng.choice(framings)()
        for _ in range(3):
            request.connection.sendall(data[: (cut := rng.randrange(len(data)))])
            data = data[cut:]
            time.sleep(0.001)
        return data

    env = Environment(peer(in_pieces).url)
    assert [env.health() for _ in range(60)] == [READY] * 60


def kept_open(reply):
    """Answer with these bytes, and hang up only when the client does, or sends another request."""

    def respond(request):
        request.connection.sendall(reply)
        request.connection.recv(1)
        return HANG_UP

    return respond


def test_what_follows_a_reply_is_not_taken_for_the_next_one(peer):
    with Environment(peer(kept_open(encoded(READY) + encoded({"stale": True}))).url) as env:
        assert env.health() == env.health() == READY


@pytest.mark.parametrize(("ours", "theirs"), [("close", "keep-alive"), ("keep-alive", "close")])
def test_a_request_or_a_reply_that_says_close_ends_the_reuse(peer, ours, theirs):
    server = peer(kept_open(encoded((200, {"episode_id": "step-1"}, {"Connection": theirs}))))
    with StepEnvironment(server.url, headers={"Connection": ours}) as steps:
        steps.step("step-1", "a")
        steps.step("step-1", "b")
    assert len({request.port for request in server.sent("POST", "/step")}) == 2


@pytest.mark.parametrize(
    "rest", [b"Content-Length: 4\r\n\r\n{}  ", b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n1\r\n \r\n0\r\n\r\n"]
)
def test_a_reply_that_is_cut_off_anywhere_is_a_lost_connection(peer, rest):
    whole = b"HTTP/1.1 200 OK\r\n" + rest
    server = peer(lambda request: whole[: int(request.json["completion"])] if request.body else READY)
    for cut in range(len(whole)):
        with pytest.raises(GraphJinError, match="connection was lost"):
            StepEnvironment(server.url).step("step-1", str(cut))


def test_an_endless_body_is_cut_off(peer):
    def endless(request):
        request.connection.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        while True:
            request.connection.sendall(b"100000\r\n" + b" " * 0x100000 + b"\r\n")

    with pytest.raises(GraphJinError, match="64 MiB"):
        Environment(peer(endless).url).health()


def test_waiting_for_a_server_that_is_booting(sandbox):
    url = unused_url()
    with pytest.raises(GraphJinError, match=f"cannot reach {url}"):
        Environment(url).wait_until_ready(0.05)
    boot = threading.Timer(0.1, lambda: sandbox(listen=url.removeprefix("http://")))
    with contextlib.ExitStack() as stack:
        boot.start()
        stack.callback(boot.join)
        assert Environment(url).wait_until_ready(20)["status"] == "ready"


@pytest.mark.parametrize(
    ("host", "direct"),
    [("10.1.2.3", True), ("[fd00::1]", True), ("11.0.0.1", False), ("[fe80::1]", False), ("graphjin.test", False)],
)
def test_no_proxy_takes_cidr_ranges(monkeypatch, host, direct):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "other.test, 10.0.0.1/8,fd00::/8,1.2.3.4/99")
    assert (Address(f"{host}:8090").proxy is None) == direct


@pytest.mark.parametrize("chunked", [False, True])
def test_mcp_reuses_its_connection_after_an_event_stream(box, peer, tasks, monkeypatch, chunked):
    def respond(request):
        status, body, headers = forward(request, box.url)
        if chunked and headers.get("Content-Type") == "text/event-stream":
            return status, b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body), headers | {"Transfer-Encoding": "chunked"}
        return status, body, headers

    monkeypatch.setattr(mcp, "_STREAM_END_SECONDS", 20)
    proxy = peer(respond)
    with Pool(proxy.url).lease(tasks[0]) as lease:
        assert lease.tools() == lease.tools() == lease.tools()
    assert len({request.port for request in proxy.requests if request.path.endswith("/mcp")}) == 1


def test_a_connection_is_kept_alive(box):
    with Environment(box.url) as env:
        env.health()
        idle = env._endpoint.transport.idle.take()
        with idle.sock:
            assert idle.sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert idle.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) <= 60
