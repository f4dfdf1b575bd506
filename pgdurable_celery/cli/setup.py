"""The commands that set things up: the schema, Flower, and private servers."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shlex
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import click
from celery.app.utils import find_app

from pgdurable_celery.cli.context import load_durable
from pgdurable_celery.client.durable import Durable
from pgdurable_celery.errors import DurableError
from pgdurable_celery.local import processes
from pgdurable_celery.local.stack import stack
from pgdurable_celery.settings import PREFIX
from pgdurable_celery.store import migrations

_RESTART_WAIT = 3
OWN_APP = "pgdurable_celery.app"
_NO_FLOWER = "Flower is not installed: pip install 'pgdurable-celery[flower]'"


@click.command()
@click.option("--to", type=int, metavar="N", help="Stop at this schema version.")
@click.option("--sql", "prints_sql", is_flag=True, help="Print the SQL instead of running it.")
@click.option(
    "--from",
    "before",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="With --sql: the version that the database has.",
)
@click.option(
    "--operator-schema", metavar="NAME", help="Where ~> and the other operators go.  [default: public]"
)
def migrate(to: int | None, prints_sql: bool, before: int, operator_schema: str | None) -> None:
    """Create or upgrade the df schema."""
    if prints_sql:
        script = migrations.script(before, migrations.target_version(to))
        click.echo(f"BEGIN;\n{script}{migrations.operators_script(operator_schema)}COMMIT;")
        return
    done = load_durable().migrate(to, operator_schema=operator_schema)
    if done.before == done.after:
        click.echo(f"The schema is at version {done.after} already.")
    else:
        click.echo(f"Migrated the schema from version {done.before} to {done.after}.")
    for advice in done.advice:
        click.echo(f"Warning: {advice}", err=True)
    if done.grant_needed:
        click.echo(
            "The operators (~> and the others) were not created; df.seq() and the other functions work without them.\n"
            f"To get them, have an administrator run this, and migrate again:\n  {done.grant_needed}"
        )


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("flower_options", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def flower(ctx: click.Context, flower_options: tuple[str, ...]) -> None:
    """Run Flower, with a Workflows tab and metrics. It takes all of Flower's options."""
    if not importlib.util.find_spec("flower"):
        raise DurableError(_NO_FLOWER)
    from celery.bin.celery import celery  # noqa: PLC0415 - slow to import

    from pgdurable_celery.flower import install  # noqa: PLC0415 - an extra

    ctx.obj = ctx.obj or OWN_APP
    install(load_durable())
    celery.main(["--app", ctx.obj, "flower", *_joined(flower_options)], "celery")


def _joined(words: tuple[str, ...]) -> list[str]:
    """Flower reads only `--port=5556`, where the other commands also take `--port 5556`."""
    joined: list[str] = []
    for word in words:
        if joined and not word.startswith("-") and joined[-1].startswith("--") and "=" not in joined[-1]:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


@click.command()
def demo() -> None:
    """Fulfil a batch of orders on private servers, through a crash."""
    from pgdurable_celery.demo import script  # noqa: PLC0415 - importing it makes a Celery app

    sys.exit(0 if script.run() else 1)


@click.command()
@click.option("-c", "--concurrency", default=4, show_default=True, help="Worker slots.")
@click.pass_obj
def dev(app: str | None, concurrency: int) -> None:
    """Keep private servers, a worker and Flower running, until Ctrl-C.

    With -A the worker runs your app, on these servers. It is started again whenever it stops, so
    `celery -A your_app control shutdown` loads code that you have edited, and keeps the runs.
    """
    with stack() as local, contextlib.ExitStack() as held:
        Durable(database_url=local.postgres.url).migrate()
        urls = {
            "PGDURABLE_DATABASE_URL": local.postgres.url,
            "PGDURABLE_BROKER_URL": local.redis.url,
            "CELERY_BROKER_URL": local.redis.url,
        }
        if not (app and _has_own_backend(app, urls)):
            urls["CELERY_RESULT_BACKEND"] = local.redis.url
        environment = urls | {
            "PGDURABLE_HTTP_ALLOW": ",".join([*Durable().settings.http_allow, "127.0.0.0/8", "::1"])
        }
        log = local.folder / "worker.log"
        worker = held.enter_context(
            processes.worker(app or OWN_APP, log, environment, f"--concurrency={concurrency}", "-E")
        )
        if importlib.util.find_spec("flower"):
            port = processes.free_port()
            environment["FLOWER_UNAUTHENTICATED_API"] = "1"  # Or its buttons would be off.
            held.enter_context(
                processes.flower(app or OWN_APP, local.folder / "flower.log", environment, port)
            )
            click.echo(f"Flower: http://127.0.0.1:{port}/workflows")
        else:
            click.echo(_NO_FLOWER)
        click.echo("Ready. In another terminal:\n")
        for name, url in urls.items():
            click.echo(f"  export {name}={shlex.quote(url)}")
        click.echo("  psql \"$PGDURABLE_DATABASE_URL\" -c \"SELECT df.start('SELECT 1' ~> 'SELECT 2')\"\n")
        _follow(log, worker)


def _has_own_backend(name: str, urls: dict[str, str]) -> bool:
    """One on the server that is also the app's broker moves to the private Redis with that."""
    os.environ.update(
        {key: url for key, url in urls.items() if key.startswith(PREFIX)}
    )  # The app may read them.
    try:
        conf = find_app(name).conf
        backend, broker = (urlsplit(str(url or ""))[:2] for url in (conf.result_backend, conf.broker_url))
    except Exception:  # noqa: BLE001 - the worker meets this too, and its log shows it
        return False
    return bool(conf.result_backend) and (backend != broker or not backend[0].startswith("redis"))


def _follow(log: Path, worker: processes.Process) -> None:
    with log.open(errors="replace") as lines:
        lines.seek(0, 2)
        while True:
            click.echo(lines.read(), nl=False)
            time.sleep(0.2)
            if not worker.is_running:
                click.echo("The worker has stopped. Starting it again.")
                worker.stop()
                try:
                    worker.start()
                except DurableError:  # Its log shows why. The servers stay up while the code is corrected.
                    time.sleep(_RESTART_WAIT)
