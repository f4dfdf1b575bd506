"""The `pgdurable` command."""

from __future__ import annotations

import signal
from typing import Any

import click
import psycopg

from pgdurable_celery.cli import actions, doctor, limits, runs, schedules, setup, streams
from pgdurable_celery.errors import AskFailed, DurableError, RunFailed, RunNotFound, WaitTimeout
from pgdurable_celery.local.processes import NotStarted

EXIT_CODES = {RunFailed: 3, AskFailed: 3, RunNotFound: 4, WaitTimeout: 5}


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for Ctrl-C.
        try:
            return super().invoke(ctx)
        except (DurableError, psycopg.Error) as error:
            brief = click.ClickException(
                str(error) if isinstance(error, NotStarted) else str(error).partition("\n")[0]
            )
            brief.exit_code = EXIT_CODES.get(type(error), 1)  # type: ignore[misc]
            raise brief from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("-A", "--app", envvar="CELERY_APP", metavar="APP", help="Your Celery app, as for `celery -A`.")
@click.version_option(package_name="pgdurable-celery")
@click.pass_context
def main(ctx: click.Context, app: str | None) -> None:
    """Durable workflows on Celery and PostgreSQL.

    Without -A, settings come from PGDURABLE_DATABASE_URL and the other PGDURABLE_ variables.

    Exit codes: 1 an error, 2 wrong usage, 3 the run failed or was cancelled, 4 no such run,
    5 still waiting at the timeout.
    """
    ctx.obj = app


for module in (setup, runs, actions, streams, schedules, limits, doctor):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            main.add_command(command)
