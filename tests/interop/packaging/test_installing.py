"""The package as a user installs it, away from the checkout. Both ways build the last commit."""

import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_alone_and_its_commands_run(tmp_path, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    run("git", "clone", "-q", ROOT, "source")
    requirement = f"git+{(tmp_path / 'source').as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", "source")
        [requirement] = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "venv")
    before = set(run("venv/bin/pip", "freeze", "--all").splitlines())
    run("venv/bin/pip", "install", "-q", requirement)
    [added] = set(run("venv/bin/pip", "freeze", "--all").splitlines()) - before
    assert added.replace("_", "-").startswith("graphjin-env")
    assert list(tmp_path.glob("venv/lib/*/site-packages/graphjin_env/py.typed"))

    for command in "rollout", "grpo":
        assert "reward 1.000" in run("venv/bin/graphjin-env", command, "--sandbox")
    run("venv/bin/graphjin-env", "measure", "--sandbox", "--limit", "2", "--out", "run.jsonl")
    assert "wrote report.html" in run("venv/bin/graphjin-env", "report", "run.jsonl")
    page = (tmp_path / "report.html").read_text("utf-8")
    assets = list(tmp_path.glob("source/graphjin_env/evaluation/_report/assets/*"))
    assert assets
    assert [asset.name for asset in assets if asset.read_text("utf-8") not in page] == []
