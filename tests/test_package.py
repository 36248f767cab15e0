"""The package's promises."""

import re

import pytest
from support import ROOT, python

INTEGRATIONS = sorted(path.stem for path in (ROOT / "graphjin_env" / "integrations").glob("[!_]*.py"))


def test_importing_loads_only_the_standard_library_and_no_extras():
    code = """
import sys
before = set(sys.modules)
import graphjin_env
print([name for name in sys.modules if name.endswith(("sandbox", "integrations", "evaluation"))])
import graphjin_env.cli
print({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    with python("-c", code) as process:
        assert process.communicate(timeout=30) == ("[]\n{'graphjin_env'}\n", "")


@pytest.mark.parametrize("name", INTEGRATIONS)
def test_an_integration_without_its_framework_says_what_to_install(name):
    package = name.removesuffix("_async").replace("_", "-")
    with python("-S", "-c", f"import graphjin_env.integrations.{name}") as process:
        assert re.search(f"ImportError: .*pip install .*{package}", process.communicate(timeout=30)[1])


def test_the_sandbox_shares_no_code_with_the_client():
    sources = [path.read_text("utf-8") for path in (ROOT / "graphjin_env" / "sandbox").glob("*.py")]
    assert sources
    assert not re.search(r"^\s*(from \.\.|(from|import) graphjin_env)", "\n".join(sources), re.MULTILINE)


def test_the_modules_of_graphjins_own_client_keep_their_names():
    from graphjin_env.client import Environment, EnvironmentError_, Episode, Task  # noqa: F401
    from graphjin_env.step import EpisodeGone, EpisodeTimeout, NothingAwaiting, StepError

    assert all(issubclass(error, StepError) for error in (EpisodeGone, EpisodeTimeout, NothingAwaiting))


@pytest.mark.parametrize(("set_up", "times"), [("", 1), ("logging.basicConfig()", 1), ("logging.disable()", 0)])
def test_a_warning_shows_unless_logging_is_set_up_otherwise(set_up, times):
    code = f"import logging, graphjin_env\n{set_up}\ngraphjin_env.Completion('', logprobs=[float('nan')])"
    with python("-c", code) as process:
        assert process.communicate(timeout=30)[1].count("NaN") == times
