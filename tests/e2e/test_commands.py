"""`pgdurable demo` and `pgdurable dev`, as a newcomer runs them."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from celery import Celery

from pgdurable_celery import Durable, RunFailed, fail, task, wait_for_signal
from pgdurable_celery.demo import script, shop
from pgdurable_celery.local.processes import Process
from tests.support.documents import blocks
from tests.support.waiting import PATIENCE, until

PGDURABLE = Path(sys.executable).with_name("pgdurable")


def started(tmp_path, prompt, *arguments):
    process = Process(
        [PGDURABLE, *arguments],
        tmp_path / "log",
        is_ready=lambda: prompt in process.output(),
        cwd=tmp_path,
        # As in a terminal. A suite that a script starts with `&` ignores SIGINT, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    return process


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def are_gone(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(is_alive, processes))


def test_the_demo_survives_its_faults_and_leaves_no_process(tmp_path):
    with started(tmp_path, "Started 40 orders", "demo") as demo:
        seen = descendants(demo)
        assert demo.wait() == 0, demo.output()
        assert "Killed the worker" in demo.output()
        assert "state = 'refunded' ⊘" in demo.output()
        assert demo.output().count("  ok") == 8
        until(lambda: are_gone(seen))


def test_the_demo_stops_with_the_error_of_an_order_that_fails(monkeypatch):
    monkeypatch.setattr(shop, "fulfil", fail("out of stock"))
    with pytest.raises(RunFailed, match="out of stock"):
        script.run()


def exported_by(dev):
    return dict(shlex.split(line)[0].split("=", 1) for line in re.findall("export (.*)", dev.output()))


def test_dev_starts_its_worker_again_with_edited_code_and_keeps_the_runs(tmp_path):
    code = blocks("README.md", "python")[1]
    (tmp_path / "shop.py").write_text(code)
    with started(tmp_path, "psql", "-A", "shop", "dev", "-c", "1") as dev:
        exported = exported_by(dev)
        durable = Durable(database_url=exported["PGDURABLE_DATABASE_URL"])
        run = durable.start(wait_for_signal("go") >> task("charge", 1))
        (tmp_path / "shop.py").write_text("a slip")
        with Celery(broker=exported["CELERY_BROKER_URL"], set_as_current=False) as app:
            app.control.shutdown()
        until(lambda: "SyntaxError" in dev.output())
        (tmp_path / "shop.py").write_text(code.replace("charged", "billed"))
        run.signal("go")
        assert run.result(PATIENCE) == "billed 1"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_dev_runs_the_readme_example_and_leaves_no_process(tmp_path, how):
    (tmp_path / "shop.py").write_text(blocks("README.md", "python")[1])
    with started(tmp_path, "psql", "-A", "shop", "dev", "-c", "1") as dev:
        exported = exported_by(dev)
        printed = subprocess.check_output(
            [sys.executable, "shop.py"], cwd=tmp_path, env=os.environ | exported, text=True
        )
        assert printed == "charged 120\n"
        assert "checkout" in httpx.get(re.search("Flower: (.*)", dev.output())[1]).text
        seen = descendants(dev)
        assert len(seen) > 5
        dev.send(how)
        until(lambda: are_gone(seen))


def test_dev_shows_why_an_app_cannot_be_imported(tmp_path):
    (tmp_path / "shop.py").write_text("import no_such_module")
    command = [sys.executable, "-m", "pgdurable_celery", "-A", "shop", "dev"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (ran.returncode, "No module named 'no_such_module'" in ran.stderr) == (1, True)


@pytest.mark.parametrize(
    ("backend", "is_kept"), [("db+sqlite:///results", True), ("redis://localhost:1/1", False)]
)
def test_dev_keeps_a_result_backend_that_is_not_the_broker(tmp_path, backend, is_kept):
    made = f"app = Celery(broker='redis://localhost:1/0', backend={backend!r})\ndurable = Durable(app)"
    (tmp_path / "shop.py").write_text(
        f"from celery import Celery\nfrom pgdurable_celery import Durable\n{made}"
    )
    with started(tmp_path, "psql", "-A", "shop", "dev", "-c", "1") as dev:
        assert ("CELERY_RESULT_BACKEND" not in exported_by(dev)) == is_kept
