"""The manual's code, run as a reader would.

On a page, `sql` blocks are run first, `python` blocks make a module that the worker imports (unless
they begin with a file's name), and `pycon` blocks are doctests of that module.
"""

import contextlib
import os
import re
import subprocess
import sys

import pytest

from pgdurable_celery.local import processes, servers
from tests.support.documents import blocks
from tests.support.programs import psql
from tests.support.site import ROOT, Site

PAGES = sorted(page for page in (ROOT / "docs").rglob("*.md") if blocks(page, "pycon"))


def module_of(page):
    return f"page_{page.stem}"


@pytest.fixture(scope="module")
def project(new_database, redis, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for code in blocks(page, "python"):
            named = re.match(r"# (\S+\.py)\n", code)
            file = folder / (named[1] if named else f"{module_of(page)}.py")
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("a") as source:
                source.write(code)
    (folder / "manual_config.py").write_text(f"globals().update({servers.key_prefix_settings(folder.name)})")
    with contextlib.ExitStack() as held:
        site = Site(held.enter_context(new_database()))
        environment = {
            "PGDURABLE_DATABASE_URL": site.url,
            "CELERY_BROKER_URL": redis.url,
            "CELERY_RESULT_BACKEND": redis.url,
            "CELERY_CONFIG_MODULE": "manual_config",
        }
        options = (f"--include={','.join(map(module_of, PAGES))}", "--concurrency=2")
        held.callback(servers.flush_redis, redis.url, folder.name)
        held.enter_context(processes.worker("shop", folder / "log", environment, *options, cwd=folder))

        def python(*arguments):
            options = {"cwd": folder, "env": os.environ | environment, "capture_output": True, "text": True}
            ran = subprocess.run([sys.executable, "-m", *arguments], check=False, **options)
            assert ran.returncode == 0, ran.stdout + ran.stderr
            return ran.stdout

        yield site, folder, python


def run_sql(site, folder, page):
    (folder / "page.sql").write_text("".join(blocks(page, "sql")))
    ran = psql(site, folder / "page.sql")
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=module_of)
def test_page(project, page):
    site, folder, python = project
    run_sql(site, folder, page)
    (folder / "page.txt").write_text(
        "\n".join([f">>> from {module_of(page)} import *", *blocks(page, "pycon")])
    )
    python("doctest", "--option=ELLIPSIS", "page.txt")


@pytest.mark.parametrize("page", ["README.md", "docs/sql.md"])
def test_the_sql(project, page):
    run_sql(*project[:2], page)


def test_the_testing_page(project):
    assert "2 passed" in project[2]("pytest", "test_shop.py")


def test_the_django_recipe_migrates_and_works_inside_pytest_django(project, empty_site):
    _, folder, python = project
    options = empty_site.parameters
    (folder / "myproject/migrations/__init__.py").touch()
    (folder / "myproject/models.py").touch()
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
    (folder / "django_settings.py").write_text(
        f"INSTALLED_APPS = ['myproject']\nDATABASES = {{'default': {database}}}"
    )
    (folder / "test_django.py").write_text(DJANGO_TEST)
    python("django", "migrate", "--settings=django_settings")
    assert empty_site.durable.migrate().before == 4
    assert "2 passed" in python("pytest", "--ds=django_settings", "test_django.py")


DJANGO_TEST = """
import pytest
from django.db import transaction
from myproject import celery
from pgdurable_celery import sleep

@pytest.fixture
def durable():
    return celery.durable

@pytest.mark.parametrize("again", range(2))
def test_it(workflows, db, durable, again):
    with transaction.atomic():
        durable.start("SELECT 1")
        transaction.set_rollback(True)
    run = durable.start(sleep(604800) >> "SELECT count(*) FROM django_migrations WHERE name LIKE '%durable'")
    assert durable.list() == [run]
    assert workflows.finish(run) == [{"count": 1}]
"""
