"""The last release, as it was committed."""

import os
import subprocess
import sys

from tests.support.site import ROOT

COMMIT = "870f911"


class Release:
    def __init__(self, root):
        self.root = root

    def python(self, url, code):
        """Run a program that has `durable` and all that the release exports, and return what it prints."""
        prelude = (
            "from pgdurable_celery import *; import pgdurable_celery as p; from tests.support import tasks\n"
        )
        prelude += f"assert p.__file__.startswith({str(self.root)!r}); durable = Durable()\n"
        return subprocess.run(
            [sys.executable, "-c", prelude + code],
            cwd=self.root,
            env=os.environ | {"PGDURABLE_DATABASE_URL": url},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout


def unpack(folder):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return Release(folder)
