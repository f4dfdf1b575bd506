"""docker-compose.yml and config/, as far as they can be run with no Docker engine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from pgdurable_celery.local import binaries
from pgdurable_celery.local.processes import Process, free_port, is_listening
from tests.support.site import ROOT


def test_the_compose_file_is_valid_and_its_commands_work(own_redis, empty_site, tmp_path):
    compose = binaries.fetch("docker-compose") / "docker-compose"
    services = json.loads(subprocess.check_output([compose, "config", "--format=json"], cwd=ROOT))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {
        "127.0.0.1"
    }

    image = dict(re.findall(r"(CELERY_\w+)=(\S+)", (ROOT / "Dockerfile").read_text()))
    port = free_port()
    here = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PGDURABLE_DATABASE_URL": empty_site.url,
        "PGDURABLE_BROKER_URL": own_redis.url,
        "FLOWER_ADDRESS": "127.0.0.1",
        "FLOWER_PORT": str(port),
    }

    def options(name):
        return {"cwd": ROOT / "config", "env": os.environ | image | services[name]["environment"] | here}

    def service(name, is_ready):
        return Process(services[name]["command"], tmp_path / name, is_ready=is_ready, **options(name))

    subprocess.run(services["migrate"]["command"], check=True, **options("migrate"))
    worker = service("worker", lambda: " ready." in worker.output())
    with worker, service("flower", lambda: is_listening(port)):
        assert empty_site.result("SELECT 1 AS n") == [{"n": 1}]
        assert "task events: ON" in worker.output()
        _, ping = services["worker"]["healthcheck"]["test"]
        subprocess.run(ping.replace("$$", "$"), shell=True, check=True, **options("worker"))
        _, *check = services["flower"]["healthcheck"]["test"]
        subprocess.run([part.replace("5555", str(port)) for part in check], check=True, **options("flower"))
