import shutil
import subprocess
import sys

import pytest

from scripts import costly_tests
from tests.support import commands

GROUPS = {"first": ["first"], "second": ["second"]}
TESTS = """
from pathlib import Path
import pytest

@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.costly(group=n)) for n in ("first", "second")])
def test_group(name):
    Path(f"{name}.ran").touch()
    assert "broken" not in Path(name, "code.py").read_text()
"""


def test_a_group_runs_if_it_changed_or_failed_or_git_cannot_tell(tmp_path, monkeypatch):
    monkeypatch.setattr(costly_tests, "PYTEST", [sys.executable, "-m", "pytest", "-q"])
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    for name, text in {"first/code.py": "", "second/code.py": "", "tests/test_groups.py": TESTS}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)

    def run():
        for mark in tmp_path.glob("*.ran"):
            mark.unlink()
        return costly_tests.run_changed(tmp_path, GROUPS), {mark.stem for mark in tmp_path.glob("*.ran")}

    assert run() == (True, {"first", "second"})
    assert run() == (True, set())
    (tmp_path / "first/new.py").touch()
    assert run() == (True, {"first"})
    (tmp_path / "second/code.py").write_text("broken")
    assert run() == run() == (False, {"second"})
    shutil.rmtree(tmp_path / ".git")
    assert run() == (False, {"first", "second"})


@pytest.mark.parametrize("group", costly_tests.GROUPS)
def test_a_groups_paths_exist(group):
    assert [path for path in costly_tests.GROUPS[group] if not (commands.ROOT / path).exists()] == []
