"""`pgdurable doctor` and `pgdurable check`."""

from __future__ import annotations

import fnmatch
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import click

from pgdurable_celery.cli.context import json_option, load_durable, print_json
from pgdurable_celery.cli.drawing import coloured, printable
from pgdurable_celery.client.durable import Durable
from pgdurable_celery.errors import DurableError
from pgdurable_celery.store import advice, migrations
from pgdurable_celery.store.clients import deploys, limits, operations, queries
from pgdurable_celery.worker.runtime import supports_chords
from pgdurable_celery.worker.services import census

#: Seconds by which a timer may be late before that is a problem.
OVERDUE = 10
#: Seconds for which a run may be due for an advance before it counts as stuck, and after which a snapshot is old.
STUCK = 60


class _Warning(Exception):
    """Something that may be intended, so it is reported and does not fail the check."""


class _Blocked(DurableError):
    """A failure that the remaining checks would wait for."""


class _Checks:
    """Each public method is a check, which returns what it found or raises what is wrong. They run in this order."""

    def __init__(self, durable: Durable) -> None:
        self.durable = durable
        self.app: Any = durable.app
        self.ask = durable._gateway.ask

    @functools.cached_property
    def health(self) -> operations.Health:
        return self.ask(operations.health())

    def database(self) -> str:
        with self.durable._database.session(is_for_engine=False) as session:
            info = session.connection.info
            if self.durable._database.is_read_only():
                raise DurableError(
                    f"{info.dbname} is read-only or a standby: name the primary, or allow writes"
                )
            return f"{info.dbname} as {info.user}, PostgreSQL {info.server_version // 10_000}"

    def locks(self) -> str:
        holders = self.durable._gateway.ask_any_version(operations.lock_holders(None))
        if not holders and (since := self.ask(operations.held_up_since())):
            holders = self.ask(operations.lock_holders(since))
        if holders:
            kind = _Blocked if any(each.stops_reads for each in holders) else DurableError
            raise kind(f"{'; '.join(each.description for each in holders)}: runs wait until that ends")
        return "none is in a run's way"

    def schema(self) -> str:
        if (version := self.ask(queries.schema_version())) < migrations.LATEST:
            raise DurableError(f"version {version} of {migrations.LATEST}: run `pgdurable migrate`")
        return f"version {version}"

    def broker(self) -> str:
        if not self.app.conf.broker_url:
            raise DurableError("none is set: give your app with -A, or set PGDURABLE_BROKER_URL")
        with self.app.connection_for_write() as connection:
            return str(connection.ensure_connection(max_retries=0).as_uri())

    def result_backend(self) -> str:
        if not supports_chords(self.app):
            raise DurableError(
                "none that supports chords: set result_backend, for example to redis://localhost"
            )
        self.app.backend.get_task_meta("pgdurable-doctor")
        return str(self.app.backend.as_uri())

    def workers(self) -> str:
        if not self.health.workers:
            raise DurableError(
                "none is alive: start a worker whose app has `Durable(app)`, on this same database"
            )
        return ", ".join(sorted(self.health.workers))

    def fleets(self) -> str:
        answers = census.roll_call(self.app) if self.app.conf.broker_url else []
        workers = self.ask(operations.workers())
        problems = census.clashes(workers, answers, census.broker_of(self.app))
        unserved = self.ask(operations.unserved_namespaces())
        problems += [f"the namespace {other} has live runs and no worker" for other in unserved]
        if problems:
            raise _Warning("; ".join(problems))
        return f"no other is in the way of the namespace {self.durable.settings.namespace}"

    def queues(self) -> str:
        queued = self.health.queued
        unserved = queued.keys() - {queue for queues in self.health.workers.values() for queue in queues}
        if unserved:  # Workers without this package are known only to the broker.
            self.broker()
            answers = self.app.control.inspect(timeout=1).active_queues() or {}
            unserved -= {queue["name"] for queues in answers.values() for queue in queues}
        if unserved:
            waiting = ", ".join(f"{queue} ({queued[queue]} waiting)" for queue in sorted(unserved))
            raise DurableError(f"no worker consumes {waiting}: start one with --queues")
        return f"{self.health.waiting} waiting, the oldest for {self.health.oldest_ready:.0f} s"

    def timers(self) -> str:
        if (lag := self.health.timer_lag) > OVERDUE:
            raise DurableError(
                f"one is overdue by {lag:.0f} s: the workers are stopped, or have no free slot"
            )
        return "none is overdue"

    def progress(self) -> str:
        if stuck := self.ask(operations.stuck_runs(STUCK, limit=10)):
            listed = (f"{run.run_id} ({run.cause or f'due for {run.seconds:.0f} s'})" for run in stuck)
            raise DurableError(f"these runs are not advancing: {', '.join(listed)}")
        return "no run is stuck"

    def limits(self) -> str:
        if self.health.limits and (deadlocks := self.ask(limits.deadlocks())):
            raise DurableError(
                f"{'; '.join(deadlocks)}: cancel a run that holds one, or raise it with set-limit"
            )
        return f"{sum(waiting for _, waiting in self.health.limits.values())} waiting, none in a deadlock"

    @functools.cached_property
    def deployed(self) -> deploys.Deployed:
        return self.ask(deploys.deployed())

    def tasks(self) -> str:
        known, names = self.deployed.tasks, [*self.deployed.workflows]
        if not self.health.workers:
            return "not checked, with no worker alive"
        if (needs := self.ask(deploys.unmet(known, names))) and self.app.conf.broker_url:
            answers = self.app.control.inspect(timeout=1).registered() or {}  # Workers without this package.
            elsewhere = {task.split()[0] for tasks in answers.values() for task in tasks}
            needs = [each for each in needs if each.kind != "task" or each.name not in elsewhere]
        if needs:
            raise DurableError(
                f"no worker knows {', '.join(map(str, needs))}: deploy it, or upgrade those runs"
            )
        return "the workers know all that live runs still need"

    def definitions(self) -> str:
        if old := self.ask(deploys.outdated(self.deployed.workflows)):
            raise _Warning(f"{_on_old_definitions(old)}: `pgdurable upgrade --workflow NAME` moves them")
        return "no live run is on an old one"

    def schedules(self) -> str:
        own = (name for name, workflow in self.durable.workflows.items() if workflow.schedule)
        problems = [
            f"no worker has loaded the schedule of {name}, so it never fires: have one import its module"
            for name in own
            if name not in self.deployed.scheduled
        ]
        found = self.durable.schedules()
        problems += [
            f"the schedule {each.key} starts nothing: {each.problem}" for each in found if each.problem
        ][:10]
        if problems:
            raise DurableError("; ".join(problems))
        return f"{len(found)}, each with a worker to start it"

    def snapshots(self) -> str:
        if old := self.ask(operations.old_snapshots(STUCK)):
            raise _Warning(
                f"{'; '.join(old)}: until that ends PostgreSQL keeps every dead row, and taking work slows down"
            )
        return "no transaction holds an old one"

    def roles(self) -> str:
        if problems := self._advice(advice.on_restores):
            raise DurableError(" ".join(problems))
        return "every live run's role can log in"

    def backups(self) -> str:
        if problems := self._advice(advice.on_backups):
            raise _Warning(" ".join(problems))
        return "no role with pg_read_all_data is kept from the runs"

    def _advice(self, ask: Callable[[migrations.Execute], list[str]]) -> list[str]:
        self.ask(queries.schema_version())
        with self.durable._database.session(is_for_engine=False) as session:
            return ask(functools.partial(migrations.first_value, session.connection))


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check the database, the broker and the workers. Exits with 1 if anything is wrong."""
    checks, findings = _Checks(load_durable()), {}
    for name, method in vars(_Checks).items():
        if name.startswith("_") or not inspect.isfunction(method):
            continue
        try:
            findings[name] = {"ok": True, "detail": method(checks)}
        except _Warning as warning:
            findings[name] = {"ok": True, "warning": True, "detail": str(warning)}
        except Exception as error:  # noqa: BLE001 - each broker and backend fails in its own way
            findings[name] = {"ok": False, "detail": str(error).partition("\n")[0]}
            if isinstance(error, _Blocked):
                break
    if as_json:
        print_json(findings)
    for name, found in {} if as_json else findings.items():
        verdict = coloured("ok  ", "completed") if found["ok"] else coloured("FAIL", "failed")
        verdict = coloured("warn", "running") if "warning" in found else verdict
        click.echo(f"{verdict}  {name.replace('_', ' '):15} {printable(found['detail'])}")
    sys.exit(not all(found["ok"] for found in findings.values()))


def _on_old_definitions(counts: dict[str, int]) -> str:
    return ", ".join(
        f"{count:,} live run(s) of {name} are on an old definition" for name, count in sorted(counts.items())
    )


@click.command()
@click.option(
    "--ignore",
    multiple=True,
    metavar="PATTERN",
    help="Tasks and workflows of other apps, such as 'billing.*'.",
)
@json_option
@click.pass_obj
def check(app: str | None, ignore: tuple[str, ...], as_json: bool) -> None:
    """Check the app given with -A against the live runs, before it is deployed. Exits with 1 if it lacks what they need."""
    if not app:
        raise click.UsageError("give the app that is to be deployed: pgdurable -A APP check")
    durable = load_durable()
    needs = durable._gateway.ask(deploys.unmet([*durable.app.tasks], [*durable.workflows]))
    needs = [each for each in needs if not any(fnmatch.fnmatchcase(each.name, pattern) for pattern in ignore)]
    graphs = {name: each.envelope for name, each in durable.workflows.items()}
    old = durable._gateway.ask(deploys.outdated(graphs))
    if as_json:
        print_json({"missing": needs, "outdated": old})
    else:
        lacks = [f"This code lacks {each}" for each in needs]
        lines = lacks or ["This code has all that live runs still need."]
        click.echo("\n".join(map(printable, [*lines, *([_on_old_definitions(old)] if old else [])])))
    sys.exit(bool(needs))
