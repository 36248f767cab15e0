"""The contract tests, on a sandbox with the Ax engine."""

import pytest
from test_contract import *  # noqa: F403


@pytest.fixture(scope="module")
def engine():
    return "ax"
