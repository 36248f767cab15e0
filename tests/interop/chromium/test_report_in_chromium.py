"""The report in a real browser. Set SCREENSHOTS to a folder to keep pictures of it."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from graphjin_env import Runner
from graphjin_env.evaluation import measure, report
from graphjin_env.sandbox import Sandbox, Solver

ATTACK = "</script></pre><!--<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert path, "install Chromium, for example with apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Open a page offline. It may ask for nothing else, and log no error."""
    problems = []

    def open_page(path, **options):
        page = browser.new_page(offline=True, **options)
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.goto(path.as_uri())
        return page

    yield open_page
    assert problems == []


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    with Sandbox(4, step=True, split="auto:0.8", side="eval", fault_rate=0.1) as box:
        runs = [
            measure(Runner(box.url, Solver(error_rate)), label=label, out=folder / label)
            for label, error_rate in {"base": 0.9, "epoch-1": 0.5, "epoch-2": 0.2}.items()
        ]
    report(runs, folder / "report.html")
    return folder / "report.html", runs


def test_the_page_shows_the_figures_and_filters_the_failures(visit, checkpoints):
    path, runs = checkpoints
    page = visit(path)
    for run, bar in zip(runs, page.locator(".bar").all(), strict=False):
        expect(bar).to_contain_text(f"{run.summary.pass_rate:.1%}")
        share = bar.locator(".fill").bounding_box()["width"] / bar.locator(".track").bounding_box()["width"]
        assert share == pytest.approx(run.summary.pass_rate, abs=0.01)
    expect(page.locator(".episode:visible")).to_have_count(3 * 72)
    page.get_by_label("Failures only").check()
    expect(page.locator(".episode:visible")).to_have_count(sum(not e.passed for run in runs for e in run.episodes()))
    page.locator("table .passed").first.click()
    expect(page.locator(".episode[open]")).to_contain_text("executor: completion")
    expect(page.locator(".episode[open]")).to_be_in_viewport()


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("width", [360, 1100])
def test_it_fits_the_window_and_follows_the_colour_scheme(visit, checkpoints, scheme, width):
    page = visit(checkpoints[0], color_scheme=scheme, viewport={"width": width, "height": 900})
    page.locator(".episode summary").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    red = int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0])
    assert (red < 128) == (scheme == "dark")
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(
            path=f"{folder}/{scheme}-{width}.png", full_page=True, clip={"x": 0, "y": 0, "width": width, "height": 3000}
        )


def test_model_output_stays_text(visit, box, tasks, tmp_path):
    report(
        measure(Runner(box.url, lambda _: ATTACK), tasks=tasks[:1], label=ATTACK, out=tmp_path / "run"),
        tmp_path / "r.html",
    )
    page = visit(tmp_path / "r.html")
    page.locator(".episode summary").first.click()
    expect(page.locator(".episode[open] pre").nth(2)).to_have_text(ATTACK)
    assert (page.evaluate("window.hacked"), page.locator("img").count()) == (None, 0)


def test_a_real_sized_run_loads_without_building_its_transcripts(visit, sandbox, tasks, tmp_path):
    solve = Solver(0.3)

    def four_turns(state):
        return "prose" if len(state.messages) == 2 else solve(state)

    runner = Runner(sandbox(8, step=True, prompt_bytes=17_000).url, four_turns)
    run = measure(runner, tasks=tasks[:113], out=tmp_path / "run")
    report(run, tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    assert (run.summary.graded, run.summary.mean_turns, page.locator(".episode pre").count()) == (339, 4, 0)
    assert (tmp_path / "r.html").stat().st_size < (tmp_path / "run").stat().st_size / 4
    page.locator(".episode summary").last.click()
    assert len(page.locator(".episode[open] pre").first.text_content()) > 16_000
    print("load ms", page.evaluate("performance.getEntriesByType('navigation')[0].duration"))
