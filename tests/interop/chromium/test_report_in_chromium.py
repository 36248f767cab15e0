"""The report in a real browser, used by clicking and typing."""

import json
import re

import pytest
from browsing import ROWS, address, check, check_every_view_fits, heights, open_first, open_step, relabelled, tab
from playwright.sync_api import expect
from support import SAMPLES, program

from graphjin_env import Completion, Runner
from graphjin_env.evaluation import compare, measure, report
from graphjin_env.evaluation._report import _transcript
from graphjin_env.sandbox import Solver

ATTACK = "</script></pre><!--<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"


def test_a_verdict_has_the_figures_of_compare(visit, study):
    card, expected = visit(study.page).locator(".verdict"), compare(study.runs["base"], study.runs["tuned"])
    expect(card.locator("h2")).to_have_text("tuned is better than base")
    figures = [f"{100 * gap:+.1f}".replace("-", "−") for gap in (expected.difference, *expected.interval)]  # noqa: RUF001
    expect(card).to_contain_text(re.compile(".*".join(map(re.escape, figures))))


def test_a_checkpoint_that_overflows_is_not_drawn_as_the_winner(visit, study):
    page, summary = visit(study.page), study.runs["overflows"].summary
    assert summary.pass_rate < study.runs["tuned"].summary.pass_rate
    expect(page.locator(".answer h2")).to_have_text("tuned is the best of 3")
    _, tuned, overflows = (dot.bounding_box()["y"] for dot in page.locator("a.point").all())
    assert overflows > tuned
    page.get_by_label("To", exact=True).select_option("overflows")
    page.get_by_label("From").select_option("tuned")
    expect(page.locator(".verdict h2")).to_have_text("overflows is worse than tuned, and fails the gate")
    expect(page.locator(".verdict .track")).to_have_count(1)
    page.get_by_role("row", name="context_overflow").get_by_role("link", name=str(summary.suspects)).click()
    expect(page.locator(f"{ROWS} .mark.suspect")).to_have_count(summary.suspects)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_sample_has_no_interval_and_says_why(visit, cli, tmp_path, count):
    cli("measure", "--sandbox", "--limit", 5, "--out", tmp_path / "log")
    report([tmp_path / "log"] * count, tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    expect(page.get_by_text("which is no fair sample").first).to_be_visible()
    assert not re.search(r"interval (is )?[\d.]+% to", page.locator("main").inner_html())
    assert not re.search(r"% to \d", "".join(page.locator(".ranked").all_inner_texts()))
    expect(page.locator("path.whisker:not([d=''])")).to_have_count(0)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_mix_of_models_is_on_the_first_screen_as_text(visit, box, tasks, tmp_path, count):
    def policy(state):
        return Completion(Solver()(state), model="<b>big" if state.repeat == 1 else "small")

    runs = [measure(Runner(box.url, one), tasks=tasks[:2]) for one in [policy, Solver(), Solver()][:count]]
    report(runs, tmp_path / "page.html")
    mix = visit(tmp_path / "page.html").locator("main section").first.get_by_text("2 models answered it")
    expect(mix).to_contain_text("'<b>big' 2 calls")


def test_episodes_that_were_never_checked_for_safety_are_counted(visit, run, tmp_path):
    report([run(["--------"]), run(["-sssssss"])], tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    expect(check(page, "Not checked for safety")).to_have_text("7, up from 0")
    expect(page.get_by_role("row", name="never checked").locator("td")).to_have_text(["0", "7"])


def test_a_task_that_began_to_overflow_is_regressed_and_not_always_solved(visit, study):
    page = visit(study.page, "#view=tasks&before=tuned&after=overflows&checkpoint=overflows&change=regressed")
    regressed = compare(study.runs["tuned"], study.runs["overflows"]).regressed
    assert regressed
    expect(page.locator(ROWS)).to_have_count(len(regressed))
    page.get_by_label("Change").select_option("")
    page.get_by_label("Solved").select_option("always")
    expect(page.locator(f"{ROWS} .mark.suspect")).to_have_count(0)


def test_a_refused_pair_says_why_and_warnings_are_few(visit, tmp_path):
    report([SAMPLES / f"run-v1-{mode}.jsonl" for mode in ("step", "external", "hosted")], tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    expect(page.locator(".answer")).to_contain_text("No checkpoint can be called the best")
    page.get_by_label("To", exact=True).select_option(index=1)
    expect(page.locator(".verdict").first).to_contain_text(re.compile("cannot be compared.*differ in.*mode"))
    assert 0 < page.locator(".warnings p").count() <= 3
    tab(page, "Tasks")
    page.get_by_label("Log").select_option(index=3)
    open_first(page)
    expect(page.locator(".pane").first).to_contain_text("No steps were kept: an external agent")


def test_a_chat_shows_each_tool_call_with_its_result(visit, tmp_path):
    report([SAMPLES / "run-v1-chat.jsonl"], tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    tab(page, "Tasks")
    open_first(page)
    failed = ["The call failed"]
    calls = [failed, failed, ["Result"], ["Query", *failed], failed, ["Query", "Result"]]
    titles = [title for call in calls for title in ("Tool call", *call)]
    expect(page.locator(".pane h4")).to_have_text([*titles, "Completion", "Answer", "Score"])
    expect(page.locator(".pane pre.code").nth(1)).to_have_text('execute_graphql({"query": )')
    expect(page.locator(".pane .caution").first).to_have_text("Invalid tool call: it calls an unknown tool")
    page.get_by_text("Tools (query_catalog, execute_graphql)").click()
    expect(page.locator(".pane")).to_contain_text("Run GraphQL")


def test_every_count_leads_to_its_episodes(visit, study):
    page = visit(study.page)
    counts = page.locator("td a[href*=cause]")
    assert counts.count() > 8
    for index in range(counts.count()):
        expected = int(counts.nth(index).text_content())
        counts.nth(index).click()
        expect(page.locator(f"{ROWS} .mark")).to_have_count(expected)
        page.go_back()
    unknown = page.get_by_role("row", name="a completion was cut off").locator("td")
    expect(unknown).to_have_text(["24", "unknown", "unknown"])
    failed = [str(sum(row["passed"] is False for row in run.rows())) for run in study.runs.values()]
    expect(page.get_by_role("row", name=re.compile(r"^Failed \d")).locator("td")).to_have_text(failed)
    page.get_by_role("row", name="sometimes solved").get_by_role("link").nth(1).click()
    expect(page.locator(ROWS)).to_have_count(study.runs["tuned"].summary.solved["sometimes"])


def test_the_list_is_searched_and_filtered_and_the_address_follows(visit, study):
    page, rows = visit(study.page), study.runs["base"].rows()
    tab(page, "Tasks")
    expect(page.locator(ROWS)).to_have_count(study.runs["base"].summary.tasks)
    page.get_by_label("Search").press_sequentially("INVOICES")
    page.get_by_label("Log").select_option("base")
    page.get_by_label("Category").select_option("aggregate")
    page.get_by_label("Cause").select_option("cut_off")
    wanted = [r["prompt"] for r in rows if r["cut_off"] and r["category"] == "aggregate" and "invoices" in r["prompt"]]
    assert wanted
    for shown in page, visit(study.page, address(page)):
        expect(shown.locator(".what > a")).to_have_text(wanted)
        expect(shown.get_by_label("Search")).to_have_value("INVOICES")
        expect(shown.get_by_label("Cause")).to_have_value("cut_off")


def test_an_episode_opens_beside_the_same_task_of_another_checkpoint(visit, study):
    page = visit(study.page)
    page.locator(".verdict").first.get_by_role("link", name="improved").click()
    expect(page.locator(ROWS)).to_have_count(len(compare(study.runs["base"], study.runs["tuned"]).improved))
    open_first(page)
    ours, theirs = page.locator(".pane").all()
    expect(ours.get_by_label("Checkpoint")).to_have_value("tuned")
    expect(theirs.get_by_label("Beside")).to_have_value("base")
    assert ours.bounding_box()["y"] == theirs.bounding_box()["y"]
    assert ours.locator("h4").all_text_contents()[0::4] == ["Program", "Score"]
    assert re.match(r"await query_catalog\(.*\);\nconst r = ", ours.locator("pre").first.text_content())
    expect(ours).not_to_contain_text("Reply with JSON")
    ours.get_by_text("Prompt (2 messages").first.click()
    expect(ours).to_contain_text("Reply with JSON")

    theirs.get_by_role("link", name="attempt 1").click()
    expect(theirs).to_contain_text("Cut off")
    theirs.get_by_role("link", name="attempt 2").click()
    expect(theirs.locator(".outcome")).to_contain_text("attempt 2")
    expect(theirs).not_to_contain_text("The card comes first.")
    theirs.get_by_text("Reasoning").first.click()
    expect(theirs).to_contain_text("The card comes first.")
    theirs.get_by_label("Beside").select_option("overflows")
    theirs.get_by_role("link", name="overflows, attempt 3").click()
    expect(theirs).to_contain_text("Not graded (the model's doing, so a failure): context_overflow")


def test_addresses_survive_a_rebuild_in_another_order(visit, study, tmp_path):
    report([study.log, *(study.runs[name] for name in ("tuned", "overflows", "base"))], tmp_path / "r.html")
    page = visit(study.page)
    tab(page, "Tasks")
    page.get_by_label("Log").select_option("tuned")
    page.get_by_label("Change").select_option("improved")
    rebuilt = visit(tmp_path / "r.html", address(page))
    expect(rebuilt.locator(".list")).to_have_text(page.locator(".list").text_content())
    open_first(page)
    rebuilt = visit(tmp_path / "r.html", address(page))
    for selector in ".question", ".outcome", "pre", "option:checked":
        assert rebuilt.locator(selector).all_text_contents() == page.locator(selector).all_text_contents()
    gone = visit(study.page, address(page).replace("tuned", "deleted"))
    expect(gone.locator("main")).to_contain_text("does not have the log deleted")


def test_the_keyboard_alone_reaches_an_episode(visit, study):
    page = visit(study.page)
    for key in "Tab", "Tab", "Enter":
        page.keyboard.press(key)
    expect(page.get_by_label("Search")).to_be_visible()
    page.keyboard.press("Tab")
    expect(page.get_by_label("Search")).to_be_focused()
    page.keyboard.type("how many")
    for key in [*["Tab"] * 9, "Enter"]:
        page.keyboard.press(key)
    expect(page.locator(".question")).to_contain_text("How many")
    for key in [*["Tab"] * 6, "Enter"]:
        page.keyboard.press(key)
    expect(page.locator(".outcome").first).to_contain_text("attempt 2")
    expect(page.locator("#attempt-2")).to_be_focused()
    page.keyboard.press("/")
    expect(page.get_by_label("Search")).to_be_focused()


def test_a_training_log_draws_its_curves_and_opens_a_step(visit, study):
    page = visit(study.page)
    tab(page, "Training")
    expect(page.locator("figcaption > b")).to_contain_text(["Pass rate", "Reward", "Groups that differ", "Mean lag"])
    drawn = heights(page.locator(".chart .single").nth(1))
    assert drawn == pytest.approx([batch.metrics["reward"] for batch in study.batches], abs=1e-3)

    chart = page.get_by_role("img", name="Pass rate by step")
    chart.click(position={"x": chart.bounding_box()["width"] * 7 / 23, "y": 20})
    expect(page.locator(".values b").first).to_have_text(f"{study.batches[7].metrics['pass_rate'] + 1e-9:.1%}")
    expect(page.locator(".readout").first).to_have_text("at step 7")
    expect(page.locator(".what > a")).to_have_text([group.task.prompt for group in study.batches[7].groups])
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_role("spinbutton")).to_have_value("8")
    page.get_by_role("spinbutton").fill("3")
    page.keyboard.press("Enter")
    expect(page.locator(".what > a")).to_have_text([group.task.prompt for group in study.batches[3].groups])
    page.locator(ROWS).nth(2).get_by_role("link", name="attempt 5").click()
    episode = study.batches[3].groups[2][4]
    for shown in page, visit(study.page, address(page)):
        expect(shown.locator(".pane")).to_have_count(2)
        expect(shown.locator(".pane").first).to_contain_text(f"reward {episode.reward:.2f} · attempt 5 of 8")
        expect(shown.locator(".pane").first).to_contain_text(f"weights version {episode.version}")


def test_a_sample_keeps_the_latest_and_the_worst_step_and_says_how_to_get_the_rest(visit, study, tmp_path, monkeypatch):
    monkeypatch.setattr(_transcript, "TRANSCRIPT_BYTES", 60_000)
    report(study.log, tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    expect(page.locator("main")).to_contain_text(re.compile(r"keeps the transcripts of \d+ of the 768 episodes"))
    for landmark in "Worst", "Latest":
        page.get_by_role("link", name=landmark).click()
        expect(page.locator(f"{ROWS} .left-out")).to_have_count(0)
    landmarks = {step for _, step in page.evaluate("Object.values(trainings[0].landmarks)")}
    open_step(page, step := min({19, 21, 22} - landmarks))
    page.locator(f"{ROWS} .left-out").last.click()
    expect(page.locator(".pane").first).to_contain_text(f"build the report again with --step {step}")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 1200), ("light", 390), ("dark", 390)])
@pytest.mark.parametrize("labels", ["short", "long"])
def test_every_view_fits_the_window_and_follows_the_colour_scheme(visit, study, tmp_path, scheme, width, labels):
    path = study.page
    if labels == "long":
        prefix = "Qwen2_5_Coder_7B_Instruct_lr5em5_" * 3
        runs = [relabelled(run.path, prefix + name, tmp_path / name) for name, run in study.runs.items()]
        report([*runs, study.log], path := tmp_path / "r.html")
    page = visit(path, color_scheme=scheme, viewport={"width": width, "height": 800})
    red = int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0])
    assert (red < 128) == (scheme == "dark")
    shown = [f"{'…' if labels == 'long' else ''}{name}" for name in study.runs]
    expect(page.locator("thead").last.locator("th + th")).to_have_text(shown)
    check_every_view_fits(page, width, f"{labels}-{scheme}")


def test_model_output_and_labels_stay_text(visit, box, tasks, tmp_path):
    policies = {ATTACK: lambda _: ATTACK, "__proto__\ud800": lambda _: program(ATTACK)}
    runs = [
        measure(Runner(box.url, policy), tasks=tasks[:1], label=label, out=tmp_path / str(len(label)))
        for label, policy in policies.items()
    ]
    report(runs, tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    expect(page.locator(".verdict")).to_contain_text(ATTACK)
    tab(page, "Tasks")
    open_first(page)
    for pane in page.locator(".pane").all():
        expect(pane.locator("pre").first).to_have_text(ATTACK)
    assert (page.evaluate("window.hacked"), page.locator("img").count()) == (None, 0)


def test_a_category_that_fell_stays_text_and_its_link_works(visit, run, tmp_path):
    names = [ATTACK, "__proto__"]
    report([run([marks] * 2, categories=names) for marks in ("++", "--")], tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    links = check(page, "Categories that fell").get_by_role("link")
    expect(links).to_have_text(names)
    links.first.click()
    expect(page.locator(".what small")).to_have_text([ATTACK])


def test_layout_changes_only_white_space(visit, study):
    page = visit(study.page)
    source = "for (let i = 0; i < 2; i++) { if (a) { log('x; {y'); } } await final({a: 1}); // done; really"
    lines = ["for (let i = 0; i < 2; i++) {", "  if (a) {", "    log('x; {y');", "  }", "}"]
    lines += ["await final({a: 1});", "// done; really"]
    assert page.evaluate("source => code(source).textContent", source).splitlines() == lines
    for value in [{"id": 2**70, "text": "a, ] {b}"}, {"k": ['"]', [], {"x": "}, y"}]}] * 3, {"a": list(range(60))}:
        shown = page.evaluate("text => indented(text)", json.dumps(value))
        assert (json.loads(shown), "\n" in shown) == (value, True)


def test_a_real_sized_run_keeps_every_transcript_in_a_small_page(visit, sandbox, tasks, tmp_path):
    solve = Solver(0.3)

    def four_turns(state):
        return "prose" if len(state.messages) == 2 else solve(state)

    runner = Runner(sandbox(8, step=True, prompt_bytes=17_000).url, four_turns)
    run = measure(runner, tasks=tasks[:113], out=tmp_path / "run")
    report(run, tmp_path / "r.html")
    page = visit(tmp_path / "r.html")
    assert (run.summary.graded, run.summary.mean_turns) == (339, 4)
    assert (tmp_path / "r.html").stat().st_size < (tmp_path / "run").stat().st_size / 10
    expect(page.locator("main")).not_to_contain_text("To stay small")
    tab(page, "Tasks")
    page.locator(f"{ROWS} .mark").last.click()
    page.get_by_text("Prompt (2 messages").first.click()
    assert len(page.locator("details[open] pre").first.text_content()) > 16_000
