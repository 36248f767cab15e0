"""What the tests of the report share."""

import itertools
import os

from playwright.sync_api import expect

from graphjin_env import Runner
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector

ROWS = ".row:not(.head)"


def train(url, log, error_rate_at, steps, state=None, **options):
    """The collector's state after each step."""

    def policy(state):
        return Solver(error_rate_at(collector.step), seed=collector.step)(state)

    with Runner(url, policy) as runner, Collector(runner, runner.tasks(), log=log, **options) as collector:
        if state:
            collector.load_state_dict(state)
        return [collector.state_dict() for _ in itertools.islice(collector, steps)]


def tab(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    expect(page.locator("nav [aria-current]")).to_have_text(name)


def open_first(page):
    page.locator(".what a").first.click()
    expect(page.locator(".pane").first).to_be_visible()


def address(page):
    return page.evaluate("location.hash")


def check_every_view_fits(page, width, name):
    """Set SCREENSHOTS to a folder to keep a picture of each."""
    for view in "Overview", "Tasks", "episode", "Training", "group":
        open_first(page) if view.islower() else tab(page, view)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, view
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{view.lower()}-{name}-{width}.png", full_page=True)
