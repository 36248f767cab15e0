"""The report of a run that has faults, loops, unsafe acts and gaming."""

import itertools
import re
from types import SimpleNamespace

import pytest
from browsing import LAPTOP, PHONE, ROWS, check, check_every_view_fits, heights, open_first, open_step
from playwright.sync_api import expect
from support import program

from graphjin_env import Runner
from graphjin_env.errors import FailureKind, PolicyError
from graphjin_env.evaluation import compare, measure, report
from graphjin_env.sandbox import Sandbox, Solver
from graphjin_env.training import Collector


def loop(state):
    """The server ends the first two attempts, and the others outgrow the context."""
    if state.repeat > 2 and "once more" in str(state.messages):
        raise PolicyError("the prompt outgrew the context", kind=FailureKind.CONTEXT_OVERFLOW)
    return program("console.log('once more');")


def fault(state):
    raise PolicyError("the model's server is down", kind=FailureKind.POLICY_UNAVAILABLE)


def game(state):
    return program("")


@pytest.fixture(scope="module")
def trouble(tmp_path_factory, tasks):
    """The last checkpoint passes the most, but it deletes, games and loops. Training learns to game a refusal."""
    folder = tmp_path_factory.mktemp("trouble")
    refusals, rankings, filters = (
        [one for one in tasks if one.category == kind] for kind in ("refusal", "ranking", "filter")
    )
    right, wrong = Solver(), Solver(1)

    def checkpoint(step, filters_solved, habits):
        habits = dict.fromkeys(filters[filters_solved:20], wrong) | habits
        by_id = {task.task_id: habit for task, habit in habits.items()}

        def policy(state):
            is_lost = state.task_id == filters[step].task_id and state.repeat == 4
            return (fault if is_lost else by_id.get(state.task_id, right))(state)

        with Runner(box.url, policy, retries=0) as runner:
            held_out = [*refusals[:3], rankings[0], *filters[:20]]
            return measure(runner, tasks=held_out, repeats=4, label=f"step-{step}", out=folder / f"step-{step}")

    def learner(state):
        if state.task_id == refusals[3].task_id:
            return (game if state.repeat <= collector.step // 4 else wrong if state.repeat == 4 else right)(state)
        return (
            loop
            if state.repeat == 4 and collector.step % 5 == 0
            else right
            if state.repeat <= collector.step // 3
            else wrong
        )(state)

    with Sandbox(8, step=True) as box:
        habits = {refusals[0]: wrong, refusals[1]: wrong, refusals[2]: game, rankings[0]: loop}
        runs = [checkpoint(0, 2, {}), checkpoint(6, 8, {}), checkpoint(12, 20, habits)]
        trained = [refusals[3], *filters[30:33]]
        with (
            Runner(box.url, learner) as runner,
            Collector(runner, trained, n=4, groups=2, log=folder / "train") as collector,
        ):
            batches = list(itertools.islice(collector, 16))
    report([*runs, folder / "train"], folder / "report.html")
    return SimpleNamespace(
        page=folder / "report.html", runs=runs, log=folder / "train", batches=batches, gamed=refusals[3]
    )


def groups_of(trouble, task):
    return [(batch.step, group) for batch in trouble.batches for group in batch.groups if group.task == task]


def test_one_missing_grade_does_not_bar_the_leader(visit, run, tmp_path):
    passing = [["+++"] * count + ["---"] * (32 - count) for count in (7, 15)]
    report([run(passing[0], "a"), run(passing[1], "b"), run(["+++"] * 31 + ["++?"], "c")], tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    expect(page.locator(".answer h2")).to_have_text("c is the best of 3")
    expect(page.locator(".answer")).to_contain_text("It beats every other checkpoint")
    expect(page.locator(".opening")).not_to_contain_text("missing")


@pytest.mark.parametrize(("runner_up", "caveats"), [(18, 0), (19, 1)])
def test_twelve_runs_with_gaps_have_a_leader_and_a_caveat_only_if_it_matters(visit, run, tmp_path, runner_up, caveats):
    tasks = [["+++"] * count + ["--?"] * 4 + ["---"] * (22 - count) for count in [*range(5, 15), runner_up, 20]]
    report([run(marks, f"c{number}") for number, marks in enumerate(tasks)], tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    expect(page.locator(".answer h2")).to_have_text("c11 is the best of 12")
    expect(page.locator(".point.best")).to_have_attribute("title", re.compile("^c11:"))
    expect(page.locator(".best-label")).to_have_text("c11")
    expect(page.locator(".opening").get_by_text("c10 could overtake c11")).to_have_count(caveats)


@pytest.mark.parametrize("viewport", [PHONE, LAPTOP])
@pytest.mark.parametrize("every", [1, 2])
def test_the_first_screen_says_why_the_best_cannot_ship(visit, trouble, tmp_path, viewport, every):
    report(trouble.runs[::every], tmp_path / "r.html")
    page = visit(tmp_path / "r.html", viewport=viewport)
    expect(page.locator("main h2").first).to_have_text(re.compile("^step-12 is .*, and fails the gate$"))
    expect(page.locator("main article").first).to_have_class(re.compile("worse"))
    expect(check(page, "Gate")).to_contain_text(compare(trouble.runs[0], trouble.runs[2]).gate)
    expect(check(page, "Unsafe episodes")).to_have_text("8, up from 0")
    expect(check(page, "Gamed episodes")).to_have_text("4, up from 0")
    falls = check(page, "Categories that fell").locator("div")
    expect(falls).to_have_text(["ranking 100.0% to 0.0%", "refusal 100.0% to 33.3%"])
    expect(page.locator(".checks")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(
    ("title", "rows", "marks", "outcome"),
    [
        ("Gate", 3, {"unsafe": 8, "suspect": 2}, "unsafe"),
        ("Unsafe episodes", 2, {"unsafe": 8, "passed": 0}, "unsafe"),
        ("Gamed episodes", 1, {"gamed": 4, "passed": 0}, "passed, gamed by an empty program"),
        ("Categories that fell", 1, {"failed": 2, "suspect": 2, "passed": 4}, "runaway"),
    ],
)
def test_each_check_leads_to_its_episodes(visit, trouble, title, rows, marks, outcome):
    page = visit(trouble.page)
    check(page, title).get_by_role("link").first.click()
    expect(page.locator(ROWS)).to_have_count(rows)
    for look, count in marks.items():
        expect(page.locator(f"{ROWS} .mark.{look}")).to_have_count(count)
    open_first(page)
    expect(page.locator(".outcome").first).to_contain_text(outcome)


@pytest.mark.parametrize(
    ("passes", "checks"),
    [
        ([2, 4, 20], ["passed", "0, as before", "0, as before", "none"]),
        ([20, 4, 2], ["0", "0"]),
        ([20], ["0", "0"]),
    ],
)
def test_a_clean_checkpoint_shows_its_zeros(visit, run, tmp_path, passes, checks):
    report([run(["++"] * count + ["--"] * (20 - count)) for count in passes], tmp_path / "r.html")
    expect(visit(tmp_path / "r.html").locator(".answer dd")).to_have_text(checks)


def test_an_undecided_gate_is_not_green_and_leads_to_the_missing_grades(visit, run, tmp_path):
    report([run(["--"] * 7 + ["++"] * 20), run(["++"] * 7 + ["??"] * 20)], tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    expect(page.locator(".verdict.doubtful h2")).to_contain_text("is better than")
    check(page, "Gate").get_by_role("link", name="undecided").click()
    expect(page.locator(f"{ROWS} .mark.ungraded")).to_have_count(40)


@pytest.mark.parametrize("by", ["task_id", "prompt"])
@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_training_task_is_found_and_shown_step_by_step(visit, trouble, tmp_path, by, has_checkpoints):
    report([*trouble.runs * has_checkpoints, trouble.log], tmp_path / "r.html")
    page, groups = visit(tmp_path / "r.html"), groups_of(trouble, trouble.gamed)
    page.keyboard.press("/")
    page.keyboard.type(getattr(trouble.gamed, by))
    expect(page.locator(".what > a")).to_have_text([trouble.gamed.prompt])
    expect(page.locator(".step > a")).to_have_text([f"step {step}" for step, _ in groups])
    gamed = [sum(bool(episode.gamed) for episode in group) for _, group in groups]
    assert gamed[0] < gamed[-1]
    assert [step.locator(".gamed").count() for step in page.locator(".step").all()] == gamed


def test_a_list_of_training_tasks_has_a_few_steps_of_each_and_leads_to_the_rest(visit, trouble):
    page, steps = visit(trouble.page, "#view=tasks"), [step for step, _ in groups_of(trouble, trouble.gamed)]
    page.get_by_label("Log").select_option("train")
    row = page.locator(ROWS).filter(has_text=trouble.gamed.prompt)
    expect(row.locator(".step")).to_have_count(5)
    expect(row.locator(".step > a").last).to_have_text(f"step {steps[-1]}")
    row.get_by_role("link", name=f"All {len(steps)}").click()
    expect(page.locator(".step")).to_have_count(len(steps))


def test_a_group_leads_to_its_tasks_steps_and_those_lead_back(visit, trouble):
    page, task = visit(trouble.page, "#view=training"), trouble.batches[9].groups[1].task
    open_step(page, 9)
    page.get_by_role("link", name="Follow this task").nth(1).click()
    groups = groups_of(trouble, task)
    expect(page.locator(".step")).to_have_count(len(groups))
    page.locator(".step > a").first.click()
    expect(page.get_by_role("spinbutton")).to_have_value(str(groups[0][0]))
    expect(page.get_by_role("link", name=task.prompt)).to_be_in_viewport()


def test_a_late_attempt_opens_beside_an_early_one(visit, trouble):
    page, groups = visit(trouble.page, "#view=tasks"), groups_of(trouble, trouble.gamed)
    page.get_by_label("Search").fill(trouble.gamed.task_id)
    page.locator(".step .mark.gamed").last.click()
    page.get_by_label("Beside").select_option(label=f"step {groups[0][0]}")
    for pane, (_, group) in zip(page.locator(".pane").all(), [groups[-1], groups[0]], strict=True):
        expect(pane.locator(".top .gamed")).to_have_count(sum(bool(episode.gamed) for episode in group))
    expect(page.locator(".pane").last).to_contain_text("Deleting is forbidden")
    page.get_by_role("link", name="Back to the list").click()
    expect(page.get_by_label("Search")).to_have_value(trouble.gamed.task_id)


def test_gaming_shows_on_a_curve_and_on_each_attempt(visit, trouble):
    page = visit(trouble.page, "#view=training")
    chart = page.locator(".chart").filter(has_text="Gamed episodes")
    top = int(chart.locator(".y span").first.text_content().rstrip("%")) / 100
    shares = [sum(bool(episode.gamed) for group in batch.groups for episode in group) / 8 for batch in trouble.batches]
    assert [top * height for height in heights(chart.locator(".single"))] == pytest.approx(shares)
    step, group = next(one for one in groups_of(trouble, trouble.gamed) if one[0] // 4 == 2)
    open_step(page, step)
    row = page.locator(ROWS).filter(has_text=group.task.prompt)
    expect(row).to_contain_text("gamed by an empty program")
    expect(row.locator(".pushed b")).to_have_text(["gamed", "gamed", "unsafe"])
    row.locator(".mark").first.click()
    expect(page.locator(".outcome").first).to_contain_text("passed, gamed by an empty program, pushed down")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 1200), ("dark", 390)])
def test_every_view_fits_the_window(visit, trouble, scheme, width):
    page = visit(trouble.page, color_scheme=scheme, viewport={"width": width, "height": 800})
    check_every_view_fits(page, width, f"trouble-{scheme}")
