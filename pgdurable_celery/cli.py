"""The `pgdurable` command."""

from __future__ import annotations

import shlex
import signal
import sys
import time
from typing import Any

import click
import psycopg
from celery.app.utils import find_app

from pgdurable_celery.durable import Durable
from pgdurable_celery.errors import ConfigurationError, DurableError
from pgdurable_celery.local import processes
from pgdurable_celery.local.stack import stack
from pgdurable_celery.store import migrations


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for Ctrl-C.
        try:
            return super().invoke(ctx)
        except (DurableError, psycopg.OperationalError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("-A", "--app", envvar="CELERY_APP", metavar="APP", help="Your Celery app, as for `celery -A`.")
@click.version_option(package_name="pgdurable-celery")
@click.pass_context
def main(ctx: click.Context, app: str | None) -> None:
    """Durable workflows on Celery and PostgreSQL.

    Without -A, settings come from PGDURABLE_DATABASE_URL and the other PGDURABLE_ variables.
    """
    ctx.obj = app


def _durable(app: str | None) -> Durable:
    if app is None:
        return Durable()
    try:
        found = find_app(app)
    except (ImportError, AttributeError) as error:
        raise ConfigurationError(f"cannot load the Celery app {app!r}: {error}") from None
    found.loader.import_default_modules()
    durable = found if isinstance(found, Durable) else getattr(found, "pgdurable", None)
    if not isinstance(durable, Durable):
        raise ConfigurationError(
            f"the Celery app {app!r} has no Durable: add `durable = Durable(app)` beside it"
        )
    return durable


@main.command()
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
@click.pass_obj
def migrate(
    app: str | None, to: int | None, prints_sql: bool, before: int, operator_schema: str | None
) -> None:
    """Create or upgrade the df schema."""
    if prints_sql:
        script = migrations.script(before, migrations.target_version(to))
        click.echo(f"BEGIN;\n{script}{migrations.operators_script(operator_schema)}COMMIT;")
        return
    done = _durable(app).migrate(to, operator_schema=operator_schema)
    if done.before == done.after:
        click.echo(f"The schema is at version {done.after} already.")
    else:
        click.echo(f"Migrated the schema from version {done.before} to {done.after}.")
    if done.grant_needed:
        click.echo(
            "The operators (~> and the others) were not created; df.seq() and the other functions work without them.\n"
            f"To get them, have an administrator run this, and migrate again:\n  {done.grant_needed}"
        )


@main.command()
def demo() -> None:
    """Fulfil a batch of orders on private servers, through a crash."""
    from pgdurable_celery.demo import script  # noqa: PLC0415 - importing it makes a Celery app

    sys.exit(0 if script.run() else 1)


@main.command()
@click.option("-c", "--concurrency", default=4, show_default=True, help="Worker slots.")
@click.pass_obj
def dev(app: str | None, concurrency: int) -> None:
    """Keep private servers and a worker running, until Ctrl-C.

    With -A the worker runs your app, on these servers.
    """
    with stack() as local:
        Durable(database_url=local.postgres.url).migrate()
        urls = {
            "PGDURABLE_DATABASE_URL": local.postgres.url,
            "PGDURABLE_BROKER_URL": local.redis.url,
            "CELERY_BROKER_URL": local.redis.url,
            "CELERY_RESULT_BACKEND": local.redis.url,
        }
        environment = urls | {
            "PGDURABLE_HTTP_ALLOW": ",".join([*Durable().settings.http_allow, "127.0.0.0/8", "::1"])
        }
        log = local.folder / "worker.log"
        with processes.worker(
            app or "pgdurable_celery.app", log, environment, f"--concurrency={concurrency}"
        ) as worker:
            click.echo("Ready. In another terminal:\n")
            for name, url in urls.items():
                click.echo(f"  export {name}={shlex.quote(url)}")
            click.echo(
                "  psql \"$PGDURABLE_DATABASE_URL\" -c \"SELECT df.start('SELECT 1' ~> 'SELECT 2')\"\n"
            )
            with log.open(errors="replace") as lines:
                lines.seek(0, 2)
                while worker.is_running:
                    click.echo(lines.read(), nl=False)
                    time.sleep(0.2)
            raise DurableError("the worker has stopped")
