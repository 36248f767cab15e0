"""The manual stays true: its examples run and print what it shows, and its links and names lead somewhere."""

import ast
import contextlib
import importlib
import io
import os
import re
import signal
import subprocess
import sys

import pytest
from support import ROOT, announced_url, commands, python

from graphjin_env.cli._doctor import FINDINGS
from graphjin_env.errors import FailureKind

README = ROOT / "README.md"
GUIDE = sorted((ROOT / "docs/guide").glob("*.md"))
PAGES = [README, *GUIDE, *sorted((ROOT / "docs/reference").glob("*.md"))]
API = (ROOT / "docs/reference/api.md").read_text("utf-8")
INTEGRATIONS = sorted(path.stem for path in (ROOT / "graphjin_env/integrations").glob("[!_]*.py"))

# Sections whose examples need a package, and the interop suite that runs them.
RUN_BY_A_SUITE = {
    "A model in your process": "trl",
    "Packs": "trl",
    "TRL": "trl",
    "An adapter": "vllm",
    "A whole model": "vllm",
    "Many GPUs": "vllm",
}
NOT_FOR_A_TEST = ("pip install", "docker run", ".ci/test")


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def examples(page):
    """Each block of code that a test can run, with its language and the output that is shown after it."""
    for section in re.split(r"(?m)^## ", page.read_text("utf-8")):
        if section.partition("\n")[0] not in RUN_BY_A_SUITE:
            yield from re.findall(r"(?ms)^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", section)


class Reader:
    """Follows a page from top to bottom. The servers that it starts get free ports in place of the page's."""

    def __init__(self, stack):
        self._stack, self._names, self._urls = stack, {}, {}

    def run(self, language, code):
        for documented, actual in self._urls.items():
            code = code.replace(documented, actual)
        if language == "python":
            return self._run_python(code)
        lines = [line for line in code.replace("\\\n", " ").splitlines() if not line.startswith(NOT_FOR_A_TEST)]
        return "".join(self._start(line) if re.search(r" &( |$)", line) else self._run_shell(line) for line in lines)

    def _run_python(self, code):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(code, self._names)
            for name in re.findall(r"(?m)^def (test_\w+)", code):
                self._names[name]()
        return output.getvalue()

    def _start(self, line):
        [arguments] = commands(line)
        server = self._stack.enter_context(python(*arguments, "--listen", "127.0.0.1:0"))
        self._urls[f"http://127.0.0.1:{8090 if 'sandbox' in arguments else 8099}"] = announced_url(server.stdout)
        return ""

    def _run_shell(self, line):
        installed = f'graphjin-env() {{ "{sys.executable}" -m graphjin_env "$@"; }}'
        in_a_checkout = f'python3() {{ "{sys.executable}" "{ROOT}/$1" "${{@:2}}"; }}'
        server = {"GRAPHJIN_ENV_URL": self._urls.get("http://127.0.0.1:8090", "http://127.0.0.1:0")}
        result = subprocess.run(
            ["bash", "-c", f"{installed}\n{in_a_checkout}\n{line}"],
            env=os.environ | server | {"PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == 0, f"{line}\n{result.stdout}"
        return result.stdout


@pytest.fixture
def reader(stack, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(0, "graphjin_env")  # An example sets this level, and pytest then restores it.
    stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    return Reader(stack)


@each_page([README, *GUIDE])
def test_the_examples_print_what_the_page_shows(page, reader):
    found = list(examples(page))
    assert found
    for language, code, shown in found * (2 if page == README else 1):
        printed = [line.rstrip() for line in reader.run(language, code).splitlines()]
        assert [line for line in shown.splitlines() if line != "..." and line not in printed] == [], "\n".join(printed)


@pytest.mark.parametrize(("heading", "suite"), RUN_BY_A_SUITE.items())
def test_a_suite_runs_each_example_that_needs_a_package(heading, suite):
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "tests/interop" / suite).glob("*.py"))
    assert re.search(rf'snippets\("{heading}", .*page="guide/', sources)


@each_page(PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", target.read_text("utf-8")))
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_each_page_that_a_message_or_a_docstring_names_exists():
    folders = "graphjin_env", "examples", "benchmarks", "tests"
    sources = [*ROOT.glob("*.py"), *(path for folder in folders for path in (ROOT / folder).rglob("*.py"))]
    named = {name for path in sources for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in README.read_text("utf-8")] == []


@pytest.mark.parametrize("module", ["", ".training", ".evaluation", ".sft", ".stats", ".sandbox"])
def test_every_public_name_exists_and_is_documented(module):
    module = importlib.import_module(f"graphjin_env{module}")
    for name in module.__all__:
        assert hasattr(module, name)
        assert re.search(rf"\b{name}\b", API), name


@pytest.mark.parametrize("module", INTEGRATIONS)
def test_every_public_name_of_an_integration_is_documented(module):
    """It reads the source, because the frameworks are not installed."""
    statements = ast.parse((ROOT / f"graphjin_env/integrations/{module}.py").read_text("utf-8")).body
    [names] = [ast.literal_eval(node.value) for node in statements if ast.unparse(node).startswith("__all__ = ")]
    [entry] = re.findall(rf"(?s)# graphjin_env.integrations.{module}\n(.*?)\n(?:\n|```)", API)
    assert [name for name in names if not re.search(rf"\b{name}\b", entry)] == []


def test_every_failure_kind_and_finding_is_documented():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in [*FailureKind, *FINDINGS] if f"`{name}`" not in manual] == []
