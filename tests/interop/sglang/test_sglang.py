"""The tests that both servers take, and those of SGLang's admin key."""

from types import SimpleNamespace

import pytest
from interop.servers import launch
from interop.servers.fixtures import *  # noqa: F403
from interop.servers.test_measuring import *  # noqa: F403
from interop.servers.test_training import *  # noqa: F403
from interop.servers.test_training import sample

from graphjin_env import PolicyError
from graphjin_env.training import load_weights

ADMIN_KEY = "test-admin-key"
# Where a schema allows any whitespace, a random model can write nothing else.
FLAGS = "--dtype", "float32", "--constrained-json-disable-any-whitespace"


@pytest.fixture(scope="module")
def server(random_folder):
    with launch.sglang(random_folder, *FLAGS, "--tool-call-parser", "qwen", "--admin-api-key", ADMIN_KEY) as url:
        yield SimpleNamespace(url=url, admin_key=ADMIN_KEY)


@pytest.mark.parametrize("key", ["", "another-key"])
def test_without_the_admin_key_load_weights_names_it_and_changes_nothing(url, make_policy, random_folder, key):
    policy = make_policy(api_key=key, train=True, max_tokens=1)
    with pytest.raises(PolicyError, match="start SGLang with --admin-api-key"):
        load_weights(policy, random_folder, version=1)
    assert sample(policy)["weight_versions"] == [{"version": "0", "start": 0, "end": 1}]
