"""The report of twelve checkpoints, two training runs and a rollback."""

import re
import statistics

import pytest
from browsing import (
    LAPTOP,
    PHONE,
    ROWS,
    address,
    check_every_view_fits,
    choose,
    heights,
    open_first,
    open_step,
    relabelled,
    tab,
    train,
)
from playwright.sync_api import expect

from graphjin_env import Runner
from graphjin_env.evaluation import compare, measure, rank, report
from graphjin_env.evaluation._report import _transcript
from graphjin_env.sandbox import Solver


def test_the_answer_and_the_curve_are_on_a_phones_first_screen(visit, week):
    page = visit(week.page, viewport=PHONE)
    expect(page.locator("main h2").first).to_have_text(f"{rank(week.runs).best} is the best of 12")
    expect(page.locator(".opening a.point")).to_have_count(12)
    expect(page.locator(".opening .chart")).to_be_in_viewport(ratio=1)


def test_each_verdict_against_the_first_is_the_rankings(visit, week):
    words = [one.verdict.replace("indistinguishable", "no clear change") for one in rank(week.runs).comparisons]
    assert len(set(words)) > 1
    expect(visit(week.page).locator(".ranked td a span")).to_have_text(words)


def test_a_click_on_a_dot_compares_that_checkpoint(visit, week):
    page = visit(week.page)
    page.get_by_role("link", name="step-33:").click()
    expect(page.locator(".verdict h2")).to_have_text("step-33 cannot be told from step-0")


def test_the_list_and_the_episode_follow_the_chosen_pair(visit, week):
    page = visit(week.page)
    choose(page, "step-18", "step-33")
    expect(page.locator(".verdict h2")).to_have_text("step-33 is worse than step-18, and fails the gate")
    tab(page, "Tasks")
    expect(page.locator(".row.head .cell")).to_have_text(["step-18", "step-33"])
    page.get_by_label("Change").select_option("regressed")
    expect(page.locator(ROWS)).to_have_count(len(compare(week.runs[6], week.runs[11]).regressed))
    open_first(page)
    expect(page.get_by_label("Checkpoint")).to_have_value("step-33")
    expect(page.get_by_label("Beside")).to_have_value("step-18")
    tab(page, "Overview")
    expect(page.get_by_label("From")).to_have_value("step-18")


def test_the_pair_stays_chosen_under_a_filter(visit, week):
    page = visit(week.page)
    choose(page, "step-18", "step-33")
    page.get_by_role("row", name=re.compile("^Failed")).get_by_role("link").nth(2).click()
    expect(page.get_by_label("Log")).to_have_value("step-6")
    page.get_by_label("Log").select_option("step-0")
    page.get_by_label("Change").select_option("regressed")
    expect(page.get_by_role("status")).to_contain_text("regressed from step-18 to step-33")
    page.get_by_label("Search").fill("no such task")
    page.get_by_role("link", name="Clear the filters").click()
    expect(page.locator(".row.head .cell")).to_have_text(["step-18", "step-33"])
    tab(page, "Training")
    open_step(page, 3)
    page.reload()
    tab(page, "Overview")
    expect(page.locator(".verdict h2")).to_contain_text("step-33 is worse than step-18")


@pytest.mark.parametrize("viewport", [PHONE, LAPTOP])
def test_a_verdicts_link_brings_its_card_into_view(visit, week, viewport):
    page = visit(week.page, viewport=viewport)
    link = page.locator(".ranked td a").last
    for _ in "chosen", "chosen again":
        link.evaluate("link => link.scrollIntoView()")
        expect(page.locator(".verdict")).not_to_be_in_viewport()
        link.click()
        expect(page.locator(".verdict h2")).to_contain_text("step-33")
        expect(page.locator(".verdict")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("viewport", [PHONE, LAPTOP])
def test_a_click_on_a_curve_brings_the_steps_groups_into_view(visit, week, viewport):
    page = visit(week.page, "#view=training", viewport=viewport)
    expect(page.locator(ROWS).first).not_to_be_in_viewport()
    page.get_by_role("img", name="Pass rate by step").click()
    expect(page.locator(ROWS).first).to_be_in_viewport(ratio=1)
    expect(visit(week.page, address(page), viewport=viewport).locator(ROWS).first).to_be_in_viewport(ratio=1)


def test_the_step_stays_when_the_log_changes(visit, week):
    page = visit(week.page, "#view=training")
    open_step(page, 7)
    page.get_by_label("Log").select_option("slow/train.jsonl")
    expect(page.locator(ROWS).first.locator(".mark")).to_have_count(4)
    expect(page.get_by_role("spinbutton")).to_have_value("7")


def test_a_saved_link_tells_an_abandoned_step_from_its_replacement(visit, week):
    abandoned, replacement = (visit(week.page, f"#view=training&stretch={n}&step=18").locator("main") for n in (0, 1))
    expect(abandoned).to_contain_text("This step was abandoned")
    expect(replacement).to_contain_text("Follow this task")
    expect(replacement).not_to_contain_text("This step was abandoned")


def test_a_typed_step_stays_on_the_abandoned_branch(visit, week):
    page = visit(week.page, "#view=training")
    page.get_by_role("link", name="steps 15 to 29").click()
    expect(page.get_by_role("spinbutton")).to_have_value("15")
    for step in 18, 27:
        open_step(page, step)
        expect(page.locator("main")).to_contain_text("This step was abandoned")
    open_step(page, 4)
    expect(page.locator("main")).not_to_contain_text("This step was abandoned")


@pytest.mark.parametrize("typed", ["999", ""])
def test_a_typed_step_that_the_log_lacks_gives_way_to_the_one_shown(visit, week, typed):
    page = visit(week.page, "#view=training&step=20")
    page.get_by_role("spinbutton").fill(typed)
    page.keyboard.press("Enter")
    expect(page.get_by_role("spinbutton")).to_have_value("20")


@pytest.mark.parametrize(
    "link", ["training&log=gone", "training&log=gone&step=3", "tasks&log=gone", "overview&after=gone"]
)
def test_a_link_to_an_unknown_log_says_so_and_the_tabs_lead_on(visit, week, link):
    page = visit(week.page, f"#view={link}")
    expect(page.locator("main")).to_have_text("This report does not have the log gone.")
    tab(page, "Overview")
    expect(page.locator(".answer")).to_be_visible()


def test_equal_labels_keep_a_word_and_their_folders_when_shortened(visit, week, tmp_path):
    label = "Qwen2.5-Coder-7B-Instruct-step-100"
    report([relabelled(week.runs[0].path, label, tmp_path / name / "run") for name in "ab"], tmp_path / "r.html")
    names = visit(tmp_path / "r.html", viewport=PHONE).locator(".verdict h2 b")
    expect(names).to_have_text(["…step-100 (b/run)", "…step-100 (a/run)"])


def test_a_shells_order_is_noticed(visit, week, tmp_path):
    report(sorted(run.path for run in week.runs), tmp_path / "r.html")
    expect(visit(tmp_path / "r.html").locator(".opening")).to_contain_text("step-27 comes before step-3")


def test_an_episode_leads_to_the_next_and_back_to_its_row(visit, week):
    page = visit(week.page, "#view=tasks")
    page.get_by_label("Search").fill("how many")
    questions = page.locator(".what > a").all_text_contents()
    open_first(page)
    page.get_by_role("link", name="Next").focus()
    for question in questions[1:3]:
        page.keyboard.press("Enter")
        expect(page.locator(".question")).to_have_text(question)
    page.get_by_role("link", name="Previous").click()
    expect(page.locator(".question")).to_have_text(questions[1])
    page.get_by_role("link", name="Back to the list").click()
    expect(page.get_by_label("Search")).to_have_value("how many")
    expect(page.locator(".what > a").nth(1)).to_be_focused()


def test_the_browsers_back_button_returns_to_the_row(visit, week):
    page = visit(week.page, "#view=tasks")
    page.locator(".what > a").nth(20).press("Enter")
    expect(page.locator(".question")).to_be_visible()
    page.go_back()
    expect(page.locator(".what > a").nth(20)).to_be_focused()


def test_a_number_in_a_search_does_not_match_ids(visit, box, tasks, tmp_path):
    report(measure(Runner(box.url, Solver()), repeats=1), tmp_path / "r.html")
    page = visit(tmp_path / "r.html", "#view=tasks")
    page.get_by_label("Search").fill("account 1")
    wanted = [task.prompt for task in tasks if "account" in task.prompt and re.search(r"\b1\b", task.prompt)]
    assert wanted
    expect(page.locator(".what > a")).to_have_text(wanted)
    page.get_by_label("Search").fill(tasks[5].task_id[:12])
    expect(page.locator(".what > a")).to_have_text([tasks[5].prompt])


def test_every_regressed_row_of_a_large_report_can_be_read(visit, week, tmp_path, monkeypatch):
    monkeypatch.setattr(_transcript, "TRANSCRIPT_BYTES", 40_000)
    report(week.runs[6:], tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    page.locator(".verdict").get_by_role("link", name="regressed").click()
    expect(page.locator(f"{ROWS} .left-out").first).to_be_visible()
    questions = page.locator(".what > a").all_text_contents()
    open_first(page)
    for question in questions:
        expect(page.locator(".question")).to_have_text(question)
        expect(page.locator(".panes")).not_to_contain_text("left this transcript out")
        page.get_by_role("link", name="Next").click(force=True)


def test_the_page_opens_on_the_history_and_sets_abandoned_steps_apart(visit, week):
    page = visit(week.page, "#view=training")
    expect(page.get_by_role("spinbutton")).to_have_value("20")
    chart = page.locator(".chart").first
    history, abandoned = chart.locator(".line.series0:not(.abandoned)"), chart.locator(".line.abandoned")
    assert len(re.findall("[ML]", history.get_attribute("d"))) == 21
    assert len(re.findall("[ML]", abandoned.get_attribute("d"))) == 15
    expect(chart.locator(".resume.changed")).to_have_count(1)
    expect(page.locator(".history").first).to_contain_text("Resumed at step 15 with groups 2 → 3")
    page.get_by_role("link", name="steps 15 to 29").click()
    expect(page.locator("main")).to_contain_text("This step was abandoned")


def test_two_runs_share_their_axes_with_the_held_out_results(visit, week):
    chart = visit(week.page, "#view=training").locator(".chart").first
    fast, slow = (chart.locator(f".line.series{n}:not(.abandoned)").bounding_box()["width"] for n in (0, 1))
    assert fast / slow == pytest.approx(20 / 59, abs=0.02)
    expect(chart.locator(".point.measured.series0")).to_have_count(12)


def test_a_held_out_mark_has_its_figures_in_text_and_lets_a_tap_through(visit, week):
    page = visit(week.page, "#view=training", viewport=PHONE, has_touch=True)
    results = [f"step {3 * n}: {run.summary.pass_rate:.1%}" for n, run in enumerate(week.runs)]
    expect(page.locator(".results a")).to_have_text(results)
    mark = page.locator(".point.measured").nth(6).bounding_box()
    page.touchscreen.tap(mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2)
    expect(page.get_by_role("spinbutton")).to_have_value(re.compile("^1[789]$"))
    page.get_by_role("link", name="step 18:").tap()
    expect(page.get_by_label("Log")).to_have_value("step-18")


def test_a_curve_is_the_mean_around_each_step_and_its_steps_are_labelled(visit, week):
    chart = visit(week.page, "#view=training").locator(".chart").first
    expect(chart.locator(".ticks span")).to_have_text(["0", "10", "20", "30", "40", "50"])
    box, tick = chart.locator("svg").bounding_box(), chart.get_by_text("30", exact=True).bounding_box()
    assert (tick["x"] + tick["width"] / 2 - box["x"]) / box["width"] == pytest.approx(30 / 59, abs=0.005)
    single, bold = (heights(chart.locator(f".{line}.series1")) for line in ("single", "line"))
    assert bold == pytest.approx([statistics.fmean(single[max(0, step - 4) : step + 5]) for step in range(60)])


def test_shaping_pushes_attempts_that_all_passed_up_and_down(visit, box, tmp_path):
    train(box.url, tmp_path / "log", lambda _: 0, 1, n=2, groups=1, reward=lambda one: one.reward - 0.1 * one.repeat)
    report(tmp_path / "log", tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    expect(page.locator(".pushed")).to_have_text(["✓0.90+0.05", "✓0.80−0.05"])  # noqa: RUF001
    expect(page.locator(ROWS)).not_to_contain_text("no gradient")
    open_first(page)
    expect(page.locator(".outcome b")).to_have_text(["passed, pushed up", "passed, pushed down"])
    up, down = page.locator(".pane").first.locator(".top .mark").all()
    side = "(mark, side) => getComputedStyle(mark, '::after')[side]"
    assert up.evaluate(side, "top") == down.evaluate(side, "bottom") == "-10px"


def test_a_collapse_of_one_step_in_a_thousand_shows_and_a_click_reaches_it(visit, box, tmp_path):
    train(box.url, tmp_path / "log", lambda step: int(step == 613), 1000, n=1, groups=1)
    report(tmp_path / "log", tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    chart = page.get_by_role("img", name="Pass rate by step")
    size = chart.bounding_box()
    assert chart.locator(".single").bounding_box()["height"] >= size["height"]
    chart.click(position={"x": size["width"] * 613 / 999 + 3, "y": size["height"] * 0.8})
    expect(page.get_by_role("spinbutton")).to_have_value("613")


def test_a_log_with_no_whole_batch_does_not_hide_the_others(visit, week, tmp_path):
    (tmp_path / "begun.jsonl").write_text(week.slow.read_text().partition("\n")[0])
    report([tmp_path / "begun.jsonl", week.slow], tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    expect(page.locator("main")).to_contain_text("begun.jsonl has no whole batch yet")
    expect(page.get_by_role("spinbutton")).to_have_value("59")


@pytest.mark.parametrize("view", ["tasks", "training"])
def test_a_link_survives_another_log_of_the_same_name(visit, week, tmp_path, view):
    relabelled(week.runs[1].path, "step-0", tmp_path / "twin")
    report([week.runs[0], week.fast], tmp_path / "old.html")
    report([tmp_path / "twin", week.slow, week.runs[0], week.fast], tmp_path / "new.html")
    old = visit(tmp_path / "old.html", f"#view={view}")
    open_first(old)
    new = visit(tmp_path / "new.html", address(old))
    for selector in ".outcome", "pre":
        shown = old.locator(".pane").first.locator(selector).all_text_contents()
        assert new.locator(".pane").first.locator(selector).all_text_contents() == shown


def test_a_link_to_a_step_opens_the_same_episode_after_a_rollback(visit, box, tmp_path):
    log = tmp_path / "train.jsonl"
    states = train(box.url, log, lambda _: 1, 3, n=2, groups=1)
    report(log, tmp_path / "old.html")
    old = visit(tmp_path / "old.html")
    open_step(old, 1)
    open_first(old)
    train(box.url, log, lambda _: 0, 2, states[0], n=2, groups=1)
    report(log, tmp_path / "new.html")
    new = visit(tmp_path / "new.html", address(old))
    expect(new.locator(".outcome")).to_have_text(old.locator(".outcome").all_text_contents())
    expect(new.locator("main")).to_contain_text("This step was abandoned")
    typed = visit(tmp_path / "new.html", "#view=group&log=train.jsonl&step=1&group=0&attempt=1")
    expect(typed.locator("main")).to_contain_text("was played 2 times")


def test_a_link_to_a_fault_says_that_a_resume_replaced_it(visit, run, tmp_path):
    log = run(["+?"])
    report(log, tmp_path / "old.html")
    old = visit(tmp_path / "old.html", "#view=tasks")
    old.locator(f"{ROWS} .mark.ungraded").click()
    expect(old.locator(".outcome").first).to_contain_text("environment_failure")
    with log.open("a") as file:
        file.write("\n" + run(["++"]).read_text().splitlines()[-1])
    report(log, tmp_path / "new.html")
    expect(visit(tmp_path / "new.html", address(old)).locator("main")).to_contain_text("a resume has since replaced")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 1200), ("light", 390)])
def test_every_view_fits_the_window(visit, week, scheme, width):
    page = visit(week.page, color_scheme=scheme, viewport={"width": width, "height": 800})
    check_every_view_fits(page, width, f"week-{scheme}")
