"""What the first release pickled, and what programs may have asked of its classes."""

import dataclasses
import importlib
import pickle
import typing

import pytest
from support import SAMPLES

import graphjin_env
from graphjin_env import Episode, Failure, PolicyError, StepState, training_rows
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
    assert (old["errors"][0].groups, old["by_stage"].stages["executor"].max_size) == ([group], 2)
    assert ("4 of 4" in str(old["run"].summary), "kept" in str(old["sft"])) == (True, True)
    assert compare(old["run"], old["run"]).verdict == old["comparison"].verdict == "indistinguishable"
    assert "verdict" in str(old["comparison"])


def test_its_environments_and_policies_load_and_work(old, box, tasks):
    port = box.url.rpartition(":")[2]
    for environment in old["environments"]:
        assert (environment.base_url, environment.timeout) == ("http://127.0.0.1:9", 5)
        environment._endpoint.transport.address.port = int(port)
        assert pickle.loads(pickle.dumps(environment)).tasks() == tasks
    old["policy"]._transport.address.port = int(port)
    with pytest.raises(PolicyError, match="404"):
        old["policy"](StepState("step-1", observation={"messages": []}))
    assert old["policy"].describe()["options"]["temperature"] == 0.5


@pytest.mark.parametrize("name", ["graphjin_env", "graphjin_env.evaluation", "graphjin_env.sft"])
def test_public_classes_name_a_public_module_and_keep_their_hints(name):
    module = importlib.import_module(name)
    for value in (getattr(module, public) for public in module.__all__):
        if isinstance(value, type):
            assert ("._" in value.__module__, pickle.loads(pickle.dumps(value))) == (False, value)
        if dataclasses.is_dataclass(value):
            assert typing.get_type_hints(value).keys() == {field.name for field in dataclasses.fields(value)}
    assert typing.get_type_hints(Episode)["error"] == Failure | None
