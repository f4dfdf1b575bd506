"""Other brokers and result backends, and PgBouncer between the workers and PostgreSQL."""

import contextlib
import json
import shutil
import sys
from typing import NamedTuple
from urllib.parse import urlsplit

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from pgdurable_celery.local import binaries, servers
from pgdurable_celery.local.processes import Process, free_port, is_listening

#: Each fleet has one, and the end-to-end tests make about 200 fleets.
VHOSTS = [f"v{number}" for number in range(250)]


class Route(NamedTuple):
    brokers: object = None
    pooler_port: int | None = None
    is_quorum: bool = False
    #: Its URL, and that of the Redis that it watches.
    sentinel: tuple[str, str] | None = None
    backend: str | None = None
    sqs_port: int | None = None

    def celery(self, redis_url, prefix, folder):
        """The settings that lead there."""
        settings = {
            "broker_url": redis_url,
            "result_backend": redis_url,
            **servers.key_prefix_settings(prefix),
        }
        if self.brokers:
            settings["broker_url"] = next(self.brokers)
        if self.is_quorum:
            settings |= {"task_default_queue_type": "quorum", "task_create_missing_queue_type": "quorum"}
            settings["broker_transport_options"]["confirm_publish"] = True
        if self.sentinel and self.sentinel[1] == redis_url:
            settings["broker_url"] = settings["result_backend"] = self.sentinel[0]
            for role in ("broker", "result_backend"):
                settings[f"{role}_transport_options"]["master_name"] = "main"
        if self.sqs_port:
            settings["broker_url"] = f"sqs://any:any@127.0.0.1:{self.sqs_port}"
            names = {"queue_name_prefix": prefix.replace(":", "-"), "region": "us-east-1", "is_secure": False}
            settings["broker_transport_options"] = names | {"wait_time_seconds": 1, "polling_interval": 0.05}
        if self.backend:
            backends = {"db": f"db+sqlite:///{folder}/results", "django-db": "django-db", "none": None}
            settings["result_backend"] = backends[self.backend]
        return settings

    def database_url(self, url):
        return make_conninfo(url, host="127.0.0.1", port=self.pooler_port) if self.pooler_port else url


DIRECT = Route()


@contextlib.contextmanager
def pgbouncer(url, size=20, idle_timeout=2, connect_query=None):
    """In transaction mode. Yields its port."""
    server, port = conninfo_to_dict(url), free_port()
    connects = f" connect_query='{connect_query}'" if connect_query else ""
    with servers.scratch_folder() as folder:
        (folder / "users").write_text(f'"{server["user"]}" ""\n')
        (folder / "ini").write_text(
            f"[databases]\n* = host={server['host']} port={server['port']}{connects}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\npool_mode = transaction\n"
            f"auth_type = trust\nauth_file = users\nauth_user = {server['user']}\nserver_idle_timeout = {idle_timeout}\n"
            f"max_client_conn = 1000\ndefault_pool_size = {size}\n"
        )
        program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
        owner = servers.unprivileged_owner(folder)
        with Process(
            [program, "ini"], folder / "log", is_ready=lambda: is_listening(port), cwd=folder, **owner
        ):
            yield port


@contextlib.contextmanager
def sentinel(redis_url):
    watched, port = urlsplit(redis_url), free_port()
    with servers.scratch_folder() as folder:
        (config := folder / "sentinel.conf").write_text(
            f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {watched.port} 1\n"
            f"sentinel auth-pass main {watched.password}\n"
        )
        command = [binaries.redis(), config, "--sentinel"]
        with Process(command, folder / "log", is_ready=lambda: is_listening(port), cwd=folder):
            yield f"sentinel://:{watched.password}@127.0.0.1:{port}/0", redis_url


@contextlib.contextmanager
def sqs():
    """moto's server. Yields its port."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    with (
        servers.scratch_folder() as folder,
        Process(command, folder / "log", is_ready=lambda: is_listening(port)),
    ):
        yield port


@contextlib.contextmanager
def rabbitmq():
    """Yields URLs, each of a virtual host of its own."""
    programs = binaries.fetch("rabbitmq-server")
    port, mapper_port, node_port = (free_port() for _ in range(3))
    rights = dict.fromkeys(("configure", "read", "write"), ".*")
    definitions = {
        "users": [{"name": "guest", "password": "guest", "tags": []}],
        "vhosts": [{"name": name} for name in VHOSTS],
        "permissions": [{"user": "guest", "vhost": name, **rights} for name in VHOSTS],
    }
    with servers.scratch_folder() as folder:
        (folder / "definitions.json").write_text(json.dumps(definitions))
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1\n"
            f"load_definitions = {folder}/definitions.json\n"
        )
        environment = {
            "HOME": str(folder),
            "PATH": f"{programs}:/usr/bin:/bin",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(mapper_port),
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_DIST_PORT": str(node_port),
            "RABBITMQ_CONFIG_FILE": f"{folder}/rabbitmq.conf",
            "RABBITMQ_MNESIA_BASE": f"{folder}/data",
            "RABBITMQ_LOG_BASE": str(folder),
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{folder}/plugins",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }

        def process(name, at):
            return Process(
                [programs / name],
                folder / f"{name}.out",
                is_ready=lambda: is_listening(at),
                environment=environment,
            )

        with process("epmd", mapper_port), process("rabbitmq-server", port):
            yield (f"amqp://127.0.0.1:{port}/{name}" for name in VHOSTS)
