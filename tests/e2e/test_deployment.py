"""docker-compose.yml and config/, as far as they can be run with no Docker engine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from psycopg import sql

from pgdurable_celery.local import binaries, servers
from pgdurable_celery.local.processes import Process, free_port, is_listening
from tests.support.site import ROOT, Site
from tests.support.waiting import PATIENCE, until

IMAGE = dict(re.findall(r"(CELERY_\w+)=(\S+)", (ROOT / "Dockerfile").read_text()))
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def compose_services(**variables):
    command = [binaries.fetch("docker-compose") / "docker-compose", "config", "--format=json"]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | variables, text=True)
    return json.loads(printed.replace("$$", "$"))["services"]


def command_of(service):
    return [*(service.get("entrypoint") or ()), *service["command"]]


def test_the_compose_file_is_valid_and_its_commands_work(own_redis, empty_site, tmp_path):
    services = compose_services()
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {
        "127.0.0.1"
    }

    port = free_port()
    here = {
        "PATH": PATH,
        "PGDURABLE_DATABASE_URL": empty_site.url,
        "PGDURABLE_BROKER_URL": own_redis.url,
        "FLOWER_ADDRESS": "127.0.0.1",
        "FLOWER_PORT": str(port),
    }

    def options(name):
        return {"cwd": ROOT / "config", "env": os.environ | IMAGE | services[name]["environment"] | here}

    def service(name, is_ready):
        return Process(command_of(services[name]), tmp_path / name, is_ready=is_ready, **options(name))

    subprocess.run(command_of(services["migrate"]), check=True, **options("migrate"))
    worker = service("worker", lambda: " ready." in worker.output())
    with worker, service("flower", lambda: is_listening(port)):
        assert empty_site.result("SELECT 1 AS n") == [{"n": 1}]
        assert "task events: ON" in worker.output()
        _, ping = services["worker"]["healthcheck"]["test"]
        subprocess.run(ping, shell=True, check=True, **options("worker"))
        _, *check = services["flower"]["healthcheck"]["test"]
        subprocess.run([part.replace("5555", str(port)) for part in check], check=True, **options("flower"))


@pytest.fixture
def locked_site():
    """A server that asks every role but postgres for its password."""
    with servers.postgres(fsync="off") as server:
        site = Site(server.url)
        rules = "local all postgres trust\nlocal all all scram-sha-256\n"
        Path(site.value("SHOW hba_file")).write_text(rules)
        loaded_at = site.value("SELECT pg_conf_load_time()")
        site.rows("SELECT pg_reload_conf()")
        until(lambda: site.value("SELECT pg_conf_load_time()") > loaded_at)
        yield site


@pytest.mark.parametrize("password", ["p@ss:w/rd?#%41 $x&=é", 'it\'s \\ "odd"\\'])
def test_the_password_is_only_the_workers_own(locked_site, own_redis, tmp_path, password):
    services = compose_services(POSTGRES_PASSWORD=password)
    given = sql.Literal(services["postgres"]["environment"]["POSTGRES_PASSWORD"])
    locked_site.rows(sql.SQL("CREATE ROLE pgdurable LOGIN SUPERUSER PASSWORD {}").format(given))
    locked_site.rows("CREATE ROLE reports LOGIN PASSWORD 'its-own'")
    locked_site.rows("CREATE DATABASE pgdurable OWNER pgdurable")
    (pgpass := tmp_path / ".pgpass").write_text("*:*:*:reports:its-own\n")
    pgpass.chmod(0o600)

    def options(name):
        environment = services[name]["environment"]
        host = f"host={locked_site.parameters['host']}"
        here = {
            "PATH": PATH,
            "PGPASSFILE": str(pgpass),
            "PGDURABLE_DATABASE_URL": environment["PGDURABLE_DATABASE_URL"].replace("host=postgres", host),
            "PGDURABLE_BROKER_URL": own_redis.url,
        }
        return {"cwd": ROOT / "config", "env": os.environ | IMAGE | environment | here}

    subprocess.run(command_of(services["migrate"]), check=True, **options("migrate"))
    site = Site(psycopg.conninfo.make_conninfo(locked_site.url, dbname="pgdurable"))
    site.rows("SELECT df.grant_usage('reports')")
    run = site.start_sql("'SELECT session_user::text AS who'", user="reports", password="its-own")
    worker = Process(
        command_of(services["worker"]),
        tmp_path / "worker",
        is_ready=lambda: " ready." in worker.output(),
        **options("worker"),
    )
    with worker:
        assert run.result(PATIENCE) == [{"who": "reports"}]
