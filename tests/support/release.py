"""The releases, as they were committed."""

import os
import subprocess
import sys

from tests.support.site import ROOT

#: The commit that released each schema version.
COMMITS = {1: "870f911", 2: "870f911", 3: "a140667"}


class Release:
    def __init__(self, version, folder):
        self.version, self.root = version, folder
        command = ["git", "archive", COMMITS[version]]
        archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)

    def migrate(self, url):
        self.python(url, f"durable.migrate({self.version})")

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
