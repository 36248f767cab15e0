"""A real browser, and reports to open in it."""

import itertools
import shutil
from types import SimpleNamespace

import pytest
from browsing import train
from playwright.sync_api import sync_playwright

from graphjin_env import Completion, Runner
from graphjin_env.errors import FailureKind, PolicyError
from graphjin_env.evaluation import measure, report
from graphjin_env.sandbox import Sandbox, Solver
from graphjin_env.training import Collector

OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="session")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert path, "install Chromium, for example with apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--no-first-run", *OFFLINE])


@pytest.fixture
def visit(browser):
    """Open a page offline. It may ask for nothing else, and log no error."""
    problems, pages = [], []

    def open_page(path, address="", **options):
        pages.append(page := browser.new_page(offline=True, **options))
        page.set_default_timeout(10_000)
        page.on("request", lambda request: request.url.startswith(path.as_uri()) or problems.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(path.as_uri() + address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


def overflowing(solve):
    """A policy that is right when it answers, and outgrows its context on two attempts in three."""

    def policy(state):
        if state.repeat > 1:
            raise PolicyError("the prompt has 9,000 tokens, and the context 8,192", kind=FailureKind.CONTEXT_OVERFLOW)
        return solve(state)

    return policy


def untrained(solve):
    """A policy that thinks aloud, and whose first attempts are cut off."""

    def policy(state):
        if state.repeat == 1:
            return Completion(solve(state)[:70], finish_reason="length")
        return Completion(solve(state), finish_reason="stop", reasoning="The card comes first.")

    return policy


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """Three checkpoints on the held-out tasks, a training log of 24 steps, and the report of them all."""
    folder = tmp_path_factory.mktemp("study")
    policies = {"base": untrained(Solver(0.7)), "tuned": Solver(0.25), "overflows": overflowing(Solver())}
    with Sandbox(4, step=True, split="auto:0.8", side="eval") as box:
        runs = {name: measure(Runner(box.url, one), label=name, out=folder / name) for name, one in policies.items()}
    log, solvers = folder / "train.jsonl", [Solver(0.8)]
    with (
        Sandbox(8, step=True, fault_rate=0.02) as box,
        Runner(box.url, lambda state: solvers[-1](state)) as runner,
        Collector(runner, runner.tasks(), staleness=1, log=log) as collector,
    ):
        batches = []
        for batch in itertools.islice(collector, 24):
            batches.append(batch)
            with collector.updating():
                solvers.append(Solver(0.8 * 0.92**batch.step, seed=batch.step))
    report([*runs.values(), log], folder / "report.html")
    return SimpleNamespace(page=folder / "report.html", runs=runs, log=log, batches=batches)


ERROR_RATES = [0.7, 0.68, 0.62, 0.55, 0.5, 0.42, 0.25, 0.36, 0.45, 0.55, 0.62, 0.7]


@pytest.fixture(scope="session")
def week(tmp_path_factory):
    """Twelve checkpoints that rise and fall, a run that was rolled back from step 30 to 15, and a slower one."""
    folder = tmp_path_factory.mktemp("week")
    with Sandbox(8, step=True, split="auto:0.8", side="eval") as box:
        runs = []
        for number, rate in enumerate(ERROR_RATES):
            with Runner(box.url, Solver(rate, seed=number)) as runner:
                label = f"step-{3 * number}"
                runs.append(measure(runner, label=label, out=folder / "fast" / f"{label}.jsonl"))
    fast, slow = folder / "fast" / "train.jsonl", folder / "slow" / "train.jsonl"

    def improving(step):
        return 0.7 * 0.95**step

    def length_penalty(episode):
        return episode.reward - 0.01 * episode.repeat

    with Sandbox(8, step=True, split="auto:0.8") as box:
        states = train(box.url, fast, lambda step: improving(step) if step < 22 else 1, 30, groups=2)
        train(box.url, fast, improving, 6, states[14], groups=3)
        train(box.url, slow, lambda step: 0.8 * 0.985**step, 60, n=4, groups=2, reward=length_penalty)
    report([*runs, fast, slow], folder / "report.html")
    return SimpleNamespace(page=folder / "report.html", runs=runs, fast=fast, slow=slow)
