"""Installing as a user would: outside the checkout, in a new environment."""

import os
import re
import subprocess
import tomllib

import pytest

from pgdurable_celery.local import binaries
from pgdurable_celery.store.migrations import LATEST
from tests.support.site import ROOT

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
OLDEST = [re.sub(",<.*", "", each).replace(">=", "==") for each in DEPENDENCIES]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("source", "python", "pins"), [("wheel", "3.11.0", OLDEST), ("git", "3.13", []), ("git", "3.14", [])]
)
def test_it_migrates_and_runs_the_demo(source, python, pins, empty_site, tmp_path):
    def run(*command, **environment):
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | environment, text=True)

    run(binaries.fetch(f"python={python}") / "python", "-m", "venv", "env")
    pip, url = tmp_path / "env/bin/pip", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()

    run(pip, "install", f"pgdurable-celery @ {url}", *pins)
    installed = {line.split()[0].lower() for line in run(pip, "list").splitlines()}
    assert installed.isdisjoint(
        {"pytest", "flower", "tornado", "py-rattler", "py_rattler", "django", "sqlalchemy"}
    )
    (package,) = tmp_path.glob("env/lib/python3.??/site-packages/pgdurable_celery")
    tracked = run("git", "-C", ROOT / "pgdurable_celery", "ls-files").splitlines()
    assert [name for name in tracked if not (package / name).exists()] == []
    assert f"to {LATEST}" in run("env/bin/pgdurable", "migrate", PGDURABLE_DATABASE_URL=empty_site.url)

    run(pip, "install", f"pgdurable-celery[servers] @ {url}")
    assert run("env/bin/pgdurable", "demo").count("  ok") == 8
