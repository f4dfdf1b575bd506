"""A copy of the examples, with a database and a broker of its own."""

import contextlib
import os
import shutil
import subprocess
import sys

from pgdurable_celery.local import processes, servers
from tests.support.site import ROOT


class Project:
    def __init__(self, folder, environment, held):
        self.folder, self.environment, self.held = folder, environment, held

    def python(self, *arguments):
        options = {"cwd": self.folder, "env": os.environ | self.environment, "capture_output": True}
        ran = subprocess.run([sys.executable, *arguments], check=False, text=True, **options)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    def server(self, *arguments, ready):
        process = processes.Process(
            [sys.executable, "-u", *arguments],
            self.folder / "server.log",
            is_ready=lambda: ready in process.output(),
            environment=self.environment,
            cwd=self.folder,
        )
        return self.held.enter_context(process)

    def worker(self, app):
        log = self.folder / "worker.log"
        worker = processes.worker(app, log, self.environment, "--concurrency=2", cwd=self.folder)
        self.held.callback(worker.kill)
        worker.start()
        return worker


@contextlib.contextmanager
def copied(empty_site, redis, tmp_path, tag):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.pyc"))
    (tmp_path / "example_config.py").write_text(f"globals().update({servers.key_prefix_settings(tag)})")
    environment = {
        "PGDURABLE_DATABASE_URL": empty_site.url,
        "CELERY_BROKER_URL": redis.url,
        "CELERY_RESULT_BACKEND": redis.url,
        "CELERY_CONFIG_MODULE": "example_config",
        "PYTHONPATH": str(tmp_path),
    }
    with contextlib.ExitStack() as held:
        held.callback(servers.flush_redis, redis.url, tag)
        yield lambda folder, **more: Project(tmp_path / folder, environment | more, held)
