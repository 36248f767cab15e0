"""What the first release pickled, and what programs may have asked of its classes."""

import dataclasses
import importlib
import pickle
import typing

import pytest
from support import SAMPLES

import graphjin_env
from graphjin_env import Episode, Failure, training_rows
from graphjin_env.evaluation import compare


@pytest.fixture
def old():
    return pickle.loads((SAMPLES / "values-v1.pickle").read_bytes())


def test_the_values_of_the_first_release_load_and_work(old):
    group = old["group"]
    assert (type(group), group.status, group.task.slug) == (graphjin_env.Group, old["status"], group[0].slug)
    assert [Episode.from_json(episode.to_json()) for episode in [*group, old["suspect"]]] == [*group, old["suspect"]]
    assert [row["reward"] for row in training_rows([group])] == group.rewards
    assert (old["state"].stage, old["state"].repeat, old["result"].is_error) == ("distiller", 0, False)
    assert [error.kind for error in old["errors"]] == ["episode_gone", "refused", "policy_unavailable"]
    assert old["errors"][0].groups == [group]
    assert ("4 of 4" in str(old["run"].summary), "kept" in str(old["sft"])) == (True, True)
    assert compare(old["run"], old["run"]).verdict == old["comparison"].verdict == "indistinguishable"
    assert "verdict" in str(old["comparison"])


@pytest.fixture
def two_readings():
    """A run that passed 18 of 24 tasks, one that passed 6 and looped on the rest, and what was worked out of them."""
    return pickle.loads((SAMPLES / "results-two-readings.pickle").read_bytes())


def test_a_summary_with_two_readings_opens_with_suspects_as_failures(two_readings):
    old, fresh = two_readings["summary"], two_readings["after"].summary
    assert old.pass_rate == 0.25
    for name in "pass_rate", "interval", "pass_at_k", "by_task", "mean_reward":
        assert getattr(old, name) == getattr(fresh, name), name
    assert str(old).startswith("An earlier release made this summary, so its tables, score parts and")
    assert pickle.loads(pickle.dumps(old)) == old


def test_such_a_summary_with_missing_grades_has_no_interval(two_readings):
    vars(two_readings["summary"]).update(expected=25, pass_rate=1.0, pass_rate_suspects_as_failures=0.25)
    assert "25.0%  (95% interval unknown)" in str(pickle.loads(pickle.dumps(two_readings["summary"])))


def test_a_run_with_two_readings_is_summarised_afresh(two_readings):
    summary = two_readings["after"].summary
    assert summary.by_category["aggregate"]["pass_rate"] < 1
    assert summary.mean_reward == 0.25
    assert summary.unchecked_for_safety == 18


def test_a_comparison_with_two_readings_opens_with_suspects_as_failures(two_readings):
    old, fresh = two_readings["comparison"], compare(two_readings["before"], two_readings["after"])
    assert old.verdict == "worse"
    for name in "before", "after", "difference", "interval", "p_value":
        assert getattr(old, name) == getattr(fresh, name), name
    assert "note: an earlier release made this comparison" in str(old)


def test_a_ranking_with_two_readings_opens_with_suspects_as_failures(two_readings):
    text = " ".join(str(two_readings["ranking"]).split())
    assert "after 25.0% 0 unknown unknown worse (-50.0 points" in text
    assert "leads" not in text


@pytest.mark.parametrize("name", ["graphjin_env", "graphjin_env.evaluation", "graphjin_env.sft"])
def test_public_classes_name_a_public_module_and_keep_their_hints(name):
    module = importlib.import_module(name)
    for value in (getattr(module, public) for public in module.__all__):
        if isinstance(value, type):
            assert ("._" in value.__module__, pickle.loads(pickle.dumps(value))) == (False, value)
        if dataclasses.is_dataclass(value):
            assert typing.get_type_hints(value).keys() == {field.name for field in dataclasses.fields(value)}
    assert typing.get_type_hints(Episode)["error"] == Failure | None


@pytest.fixture(params=["0.2.0", "0.3.0"])
def results(request):
    """Of three checkpoints that solve none, half and all of four tasks, and overflow on every third attempt."""
    return pickle.loads((SAMPLES / f"results-{request.param}.pickle").read_bytes())


def test_a_pickled_batch_has_its_rows(results):
    assert [row["token_ids"] for row in results["batch"].rows()] == [[3], [3]]
    assert results["batch"].groups[0][2].training_reward == 0


def test_a_pickled_run_can_be_compared(results):
    assert len(results["run"].rows()) == 12
    assert compare(results["run"], results["run"]).after == pytest.approx(2 / 3)


def test_every_pickled_result_prints_and_pickles_again(results):
    for result in results.values():
        assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_a_pickled_ranking_keeps_its_choice():
    assert pickle.loads((SAMPLES / "results-0.3.0.pickle").read_bytes())["ranking"].best == "c"
