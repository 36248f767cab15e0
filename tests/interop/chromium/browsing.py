"""What the tests of the report share."""

import itertools
import json
import os
import re

from playwright.sync_api import expect

from graphjin_env import Runner
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector

ROWS = ".row:not(.head)"
PHONE = {"width": 390, "height": 664}
LAPTOP = {"width": 1200, "height": 664}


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
    page.locator(".what > a").first.click()
    expect(page.locator(".pane").first).to_be_visible()


def choose(page, before, after):
    page.get_by_label("To", exact=True).select_option(after)
    expect(page.get_by_label("To", exact=True)).to_have_value(after)
    page.get_by_label("From").select_option(before)
    expect(page.get_by_label("From")).to_have_value(before)


def open_step(page, step):
    page.get_by_role("spinbutton").fill(str(step))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name=f"The groups of step {step}")).to_be_visible()


def check(page, title):
    """One of the first card's checks, such as its gate."""
    return page.locator(".checks").first.locator(f"dt:text-is('{title}') + dd")


def heights(line):
    """Of each point of a curve, from 0 at the bottom of its chart to 1 at the top."""
    return [1 - float(y) / 100 for y in re.findall(r"[ML]\S+ ([-\d.e]+)", line.get_attribute("d"))]


def relabelled(log, label, path):
    plan, episodes = log.read_text().split("\n", 1)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(json.loads(plan) | {"label": label}) + "\n" + episodes)
    return path


def address(page):
    return page.evaluate("location.hash")


def check_every_view_fits(page, width, name):
    """Set SCREENSHOTS to a folder to keep a picture of each."""
    for view in "Overview", "Tasks", "episode", "Training", "group", "followed":
        if view == "followed":
            page.get_by_role("link", name="Follow this task").click()
            expect(page.locator(".step").first).to_be_visible()
        else:
            open_first(page) if view.islower() else tab(page, view)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, view
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{view.lower()}-{name}-{width}.png", full_page=True)
