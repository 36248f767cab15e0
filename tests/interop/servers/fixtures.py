"""Fixtures for the tests that both servers take. A suite adds `server`, which has a `url` and an `admin_key`."""

import pytest

from graphjin_env import OpenAIPolicy
from graphjin_env.training import load_weights

from . import tiny_model
from .launch import MODEL


@pytest.fixture(scope="session")
def random_folder(tmp_path_factory):
    return tiny_model.save(tiny_model.random_model(seed=0), tmp_path_factory.mktemp("random"))


@pytest.fixture
def make_policy(server):
    return lambda **options: OpenAIPolicy(server.url, MODEL, **{"api_key": server.admin_key, **options})


@pytest.fixture
def url(server, make_policy, random_folder):
    """The server, with the random model as version 0, whatever an earlier test has loaded."""
    load_weights(make_policy(), random_folder, version=0)
    return server.url
