import contextlib
import math
import os
import threading
import time
from types import SimpleNamespace

import pytest
from run_logs import run  # noqa: F401 (a fixture)
from support import Peer, eventually, forward

from graphjin_env import Environment
from graphjin_env._core.concurrency import loop
from graphjin_env._core.scheduling import servers
from graphjin_env.cli import main
from graphjin_env.sandbox import Sandbox


def fail_skipped_interop(report):
    """An interop suite proves nothing when it skips."""
    if report.skipped and report.nodeid.startswith("tests/interop/"):
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_skipped_interop((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_skipped_interop((yield))


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "GRAPHJIN_ENV_URL"):
            monkeypatch.delenv(name)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def sandbox(stack):
    return lambda *pool, **options: stack.enter_context(Sandbox(*pool, **options))


@pytest.fixture
def box(sandbox):
    """A step and external server with four worlds, none of which may be held when the test ends."""
    box = sandbox(4, step=True, external=True)
    yield box
    assert box.worlds_in_use == 0


@pytest.fixture(scope="session")
def tasks():
    with Sandbox() as box:
        return Environment(box.url).tasks()


@pytest.fixture
def peer(stack):
    return lambda respond, **options: stack.enter_context(contextlib.closing(Peer(respond, **options)))


@pytest.fixture
def tampered(peer):
    """A proxy to a server. `change(request, body)` edits each JSON reply in place, or returns another response."""

    def start(server, change):
        def respond(request):
            status, body, headers = forward(request, server.url)
            return (change(request, body) if isinstance(body, dict) else None) or (status, body, headers)

        return peer(respond)

    return start


@pytest.fixture
def hang():
    """A policy that blocks until the test ends. `hang.calls` has the states that it was given."""
    released = threading.Event()

    def policy(state):
        policy.calls.append(state)
        released.wait()
        return "too late"

    policy.calls = []
    yield policy
    released.set()


@pytest.fixture
def impatient(monkeypatch):
    """Give up on dead servers at once, and not after the seconds that a restart needs."""
    monkeypatch.setattr(servers, "PATIENCE_SECONDS", 0.05)


class Clock:
    """The scheduler's time. It stands still, unless the test moves it."""

    def __init__(self):
        self.now = float(math.ceil(loop.now()))  # A whole number, so that sums of steps are exact.

    def advance(self, seconds):
        self.now += seconds
        loop.ask(lambda: None)  # which wakes its timers

    def pass_time(self, seconds, step=0.5):
        """In small steps, because a jump looks as if the process had been stopped."""
        for _ in range(round(seconds / step)):
            self.advance(step)

    def run_until(self, condition, step=0.25):
        return eventually(lambda: condition() or self.advance(step))


@pytest.fixture
def clock():
    """Afterwards time goes on from where the test left it, because timers are still set by it."""
    clock = Clock()
    loop.clock = lambda: clock.now
    yield clock
    ahead = clock.now - time.monotonic()
    loop.clock = lambda: time.monotonic() + ahead


@pytest.fixture
def cli(capsys):
    def command(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return command


@pytest.fixture
def log(tmp_path):
    return tmp_path / "run.jsonl"
