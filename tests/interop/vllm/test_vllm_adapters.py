"""The tests of adapters that both servers take."""

import pytest
from interop.servers import launch
from interop.servers.fixtures import *  # noqa: F403
from interop.servers.test_adapters import *  # noqa: F403


@pytest.fixture(scope="module")
def server(random_folder):
    flags = "--dtype", "float32", "--enable-lora", "--max-loras", 2, "--max-lora-rank", 8
    with launch.Restartable(launch.vllm, random_folder, *flags) as server:
        server.routes = "/v1"
        yield server
