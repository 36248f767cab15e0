"""verl imports Ray, and must never start it."""

import os

import pytest

os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(autouse=True)
def no_ray():
    import ray

    yield
    assert not ray.is_initialized()
