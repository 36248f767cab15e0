"""Trinity without a GPU, a Ray cluster or the network. All of this has to happen before it is imported."""

import os
import sys
from unittest.mock import MagicMock

import pytest

os.environ.update(
    RAY_ENABLE_AUTO_CONNECT="0",  # or any call into Ray starts a cluster
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    TRINITY_LOG_NODE_IP="0",  # Ray finds a node's address by connecting outwards
)
for name in "vllm", "vllm.config", "vllm.inputs", "vllm.entrypoints", "vllm.entrypoints.chat_utils":
    sys.modules[name] = MagicMock(__spec__=MagicMock())


@pytest.fixture(autouse=True)
def no_ray():
    import ray

    yield
    assert not ray.is_initialized()
