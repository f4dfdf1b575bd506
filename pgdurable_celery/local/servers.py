"""A PostgreSQL and a Redis that exist for as long as a `with` block."""

from __future__ import annotations

import contextlib
import os
import pwd
import secrets
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psycopg
import redis

from pgdurable_celery.errors import DurableError
from pgdurable_celery.local import binaries
from pgdurable_celery.local.processes import Process, free_port


@dataclass(frozen=True)
class Server:
    url: str
    #: None if it is the user's own.
    process: Process | None = None


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    # Short, since a socket's whole path must fit in 107 bytes.
    folder = tempfile.mkdtemp(prefix="pgdurable-", dir="/tmp")
    # Removed when the pipe closes, which it does even if this process is killed.
    remove = 'read -r _; rm -rf "$0" || { sleep 2; rm -rf "$0"; }'
    with subprocess.Popen(["/bin/sh", "-c", remove, folder], stdin=subprocess.PIPE, start_new_session=True):
        yield Path(folder)


@contextlib.contextmanager
def postgres(url: str | None = None, *, version: int | None = None, **settings: object) -> Iterator[Server]:
    """The server at `url`, or a new one that listens only on a socket in a private folder."""
    if url:
        yield Server(url)
        return
    programs = binaries.postgres(version)
    with scratch_folder() as folder:
        owner = unprivileged_owner(folder)
        initdb: list[str | Path] = [
            programs / "initdb",
            "--no-sync",
            "--auth=trust",
            "--username=postgres",
            "--encoding=UTF8",
            "--locale=C",
            "data",
        ]
        made = subprocess.run(initdb, cwd=folder, capture_output=True, text=True, check=False, **owner)
        if made.returncode:
            raise DurableError(f"initdb failed: {made.stderr}")
        with serving(folder, programs, **settings) as server:
            yield server


@contextlib.contextmanager
def serving(folder: Path, programs: Path, **settings: object) -> Iterator[Server]:
    """A PostgreSQL on the files in `folder`/data."""
    settings = {"listen_addresses": "", "unix_socket_directories": folder, "port": 5432, **settings}
    options = [f"--{name}={setting}" for name, setting in settings.items()]
    url = f"postgresql://postgres@/postgres?host={quote(str(folder))}&port={settings['port']}"

    def is_ready() -> bool:
        return psycopg.pq.PGconn.ping(url.encode()) == psycopg.pq.Ping.OK

    with Process(
        [programs / "postgres", "-D", "data", *options],
        folder / "log",
        is_ready=is_ready,
        stop_signal=signal.SIGINT,
        cwd=folder,
        **unprivileged_owner(folder),
    ) as process:
        yield Server(url, process)


def unprivileged_owner(folder: Path) -> dict[str, Any]:
    """PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@contextlib.contextmanager
def redis_server(url: str | None = None) -> Iterator[Server]:
    """The server at `url`, or a new one on loopback that keeps nothing on disk."""
    if url:
        yield Server(url)
        return
    program, port, password = binaries.redis(), free_port(), secrets.token_hex(8)
    own_url = f"redis://:{password}@127.0.0.1:{port}/0"

    def is_ready() -> bool:
        with contextlib.suppress(redis.ConnectionError), redis.Redis.from_url(own_url) as client:
            return bool(client.ping())
        return False

    with scratch_folder() as folder:
        config = folder / "redis.conf"  # Not arguments, which every user of the machine can read.
        config.write_text(f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\ndatabases 64\n')
        with Process([program, config], folder / "log", is_ready=is_ready, cwd=folder) as process:
            yield Server(own_url, process)


@contextlib.contextmanager
def scratch_database(url: str, *, template: str | None = None) -> Iterator[str]:
    """A new database on a server, so that nothing of the user's is touched."""
    name = f"pgdurable_{secrets.token_hex(4)}"
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}" + (f" TEMPLATE {template}" if template else ""))
    try:
        yield psycopg.conninfo.make_conninfo(url, dbname=name)
    finally:
        with psycopg.connect(url, autocommit=True) as admin:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def key_prefix_settings(prefix: str) -> dict[str, Any]:
    """Celery settings that keep an app's keys apart from all others on its Redis."""
    return {
        f"{role}_transport_options": {"global_keyprefix": prefix} for role in ("broker", "result_backend")
    }


def flush_redis(url: str, prefix: str) -> None:
    """Lose all of one app's messages and chords, and nothing else of a Redis that may be the user's."""
    with redis.Redis.from_url(url) as client:
        client.eval(
            "for _, key in ipairs(redis.call('keys', ARGV[1])) do redis.call('del', key) end", 0, f"{prefix}*"
        )
