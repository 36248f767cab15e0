"""The package's promises, and docs that stay true."""

import ast
import importlib
import re

import pytest
from support import ROOT, python

from graphjin_env._diagnostics._doctor import FINDINGS
from graphjin_env.errors import FailureKind

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INTEGRATIONS = sorted(path.stem for path in (ROOT / "graphjin_env" / "integrations").glob("[!_]*.py"))


def text_of(page):
    return (ROOT / page).read_text("utf-8")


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


@pytest.mark.parametrize("module", ["", ".training", ".evaluation", ".sft", ".stats", ".sandbox"])
def test_every_public_name_exists_and_is_documented(module):
    module = importlib.import_module(f"graphjin_env{module}")
    for name in module.__all__:
        assert hasattr(module, name)
        assert re.search(rf"\b{name}\b", text_of("docs/api.md")), name


@pytest.mark.parametrize("module", INTEGRATIONS)
def test_every_public_name_of_an_integration_is_documented(module):
    """It reads the source, because the frameworks are not installed."""
    statements = ast.parse(text_of(f"graphjin_env/integrations/{module}.py")).body
    [names] = [ast.literal_eval(node.value) for node in statements if ast.unparse(node).startswith("__all__ = ")]
    [row] = [line for line in text_of("docs/api.md").splitlines() if line.startswith(f"| [`{module}`]")]
    assert [name for name in names if not re.search(rf"`{name}\b", row)] == []


def test_the_readme_lists_every_page():
    table = text_of("README.md").partition("\n## Docs\n")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


def test_every_failure_kind_and_finding_is_documented():
    assert [kind for kind in FailureKind if f"`{kind}`" not in "".join(map(text_of, PAGES))] == []
    assert [code for code in FINDINGS if f"`{code}`" not in "".join(map(text_of, PAGES))] == []


@pytest.mark.parametrize("page", ["README.md", "docs/external.md", "docs/sessions.md", "docs/collector.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
        assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            assert anchor in [title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text_of(target))]
