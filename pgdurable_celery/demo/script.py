"""What the demo does, and the counts that it checks."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import click
import psycopg
from celery import Celery

from pgdurable_celery import Durable
from pgdurable_celery.demo import shop
from pgdurable_celery.demo.payments import Payments, payments
from pgdurable_celery.errors import DurableError
from pgdurable_celery.local import processes, servers
from pgdurable_celery.local.stack import stack
from pgdurable_celery.store.clients.queries import LIVE

ORDERS = 40
CHAINS = 20
UNAPPROVED = range(0, ORDERS, 8)
_PATIENCE = 90


def run() -> bool:
    """Returns whether every count came out right."""
    click.echo("Starting PostgreSQL, Redis and a Celery worker ...")
    with contextlib.ExitStack() as held:
        local, api = held.enter_context(stack()), held.enter_context(payments())
        prefix = f"pgdurable-demo-{secrets.token_hex(4)}:"
        url = held.enter_context(servers.scratch_database(local.postgres.url))
        held.callback(servers.flush_redis, local.redis.url, prefix)
        app = Celery(set_as_current=False)
        durable = Durable(app, database_url=url, adopt="shop.*")
        durable.migrate()
        database = held.enter_context(psycopg.connect(url, autocommit=True))
        database.execute(shop.SCHEMA)
        environment = {
            "PGDURABLE_DATABASE_URL": url,
            "PGDURABLE_BROKER_URL": local.redis.url,
            "PGDURABLE_HTTP_ALLOW": "127.0.0.1",
            "PGDURABLE_LEASE": "3",
            "SHOP_KEY_PREFIX": prefix,
        }
        worker = held.enter_context(
            processes.worker(shop.__name__, local.folder / "worker.log", environment, "--concurrency=4")
        )

        runs = durable.start_many(
            shop.fulfil,
            (
                {"order": number, "total": Decimal("19.90") + number, "payments": f"{api.url}/charge"}
                for number in range(ORDERS)
            ),
        )
        for number, order in enumerate(runs):
            if number not in UNAPPROVED:
                order.signal("approval")
        click.echo(
            f"Started {ORDERS} orders, each a run of a function. {len(UNAPPROVED)} will get no approval, and be refunded.\n"
        )

        _show_progress(durable, database, until=lambda paid: paid >= ORDERS // 2)
        for customer in range(CHAINS):
            (
                app.signature("shop.render_statement", (customer,)) | app.signature("shop.mail_statement")
            ).delay()
        click.echo(
            f"  Sent {CHAINS} ordinary Celery chains with delay(). The setting adopt= makes each a run."
        )
        worker.kill()
        servers.flush_redis(local.redis.url, prefix)
        click.secho(
            "  Killed the worker with SIGKILL and flushed Redis. Starting a new worker.", fg="red", bold=True
        )
        worker.start()
        _show_progress(durable, database, until=lambda _: not durable.count(status=LIVE))

        click.echo("\n" + "\n".join(line.rstrip() for line in runs[1].explain().splitlines()))
        click.echo("\n✓ completed  ⊘ skipped\n")
        return _check(durable, database, api)


def _show_progress(durable: Durable, database: psycopg.Connection[Any], until: Callable[[int], bool]) -> None:
    began = time.monotonic()
    shown, shown_at = None, 0.0
    while time.monotonic() < began + _PATIENCE:
        paid = _count(database, "ledger WHERE entry = 'charge'")
        ended = _count(database, "orders WHERE state <> 'new'")
        is_over = until(paid)
        if (paid, ended) != shown and (is_over or time.monotonic() > shown_at + 0.5):
            shown, shown_at = (paid, ended), time.monotonic()
            click.echo(
                f"  {'█' * ended}{'▒' * (paid - ended)}{'·' * (ORDERS - paid)}  {paid:2} paid, {ended:2} finished"
            )
        for failed in durable.list(status="failed"):
            failed.result()  # Raises its error.
        if is_over:
            return
        time.sleep(0.02)
    raise DurableError(f"the demo's orders did not finish within {_PATIENCE} s")


def _count(database: psycopg.Connection[Any], rows: str) -> int:
    return int(database.execute(f"SELECT count(*) FROM {rows}").fetchall()[0][0])


def _check(durable: Durable, database: psycopg.Connection[Any], api: Payments) -> bool:
    refunds = len(UNAPPROVED)
    counts = [
        (
            "adopted chains completed",
            durable.count(workflow="shop.render_statement", status="completed"),
            CHAINS,
        ),
        ("runs of the function completed", durable.count(workflow=shop.fulfil, status="completed"), ORDERS),
        ("orders shipped", _count(database, "orders WHERE state = 'shipped'"), ORDERS - refunds),
        ("orders refunded", _count(database, "orders WHERE state = 'refunded'"), refunds),
        ("parcels packed", _count(database, "parcels"), (ORDERS - refunds) * shop.PARCELS),
        ("ledger rows", _count(database, "ledger"), ORDERS + refunds),
        (
            "ledger rows written twice",
            _count(database, "(SELECT FROM ledger GROUP BY order_id, entry HAVING count(*) > 1) twice"),
            0,
        ),
        ("orders charged once by the flaky API", Counter(Counter(api.charges.values()).values())[1], ORDERS),
    ]
    for what, found, expected in counts:
        verdict = (
            click.style("ok", fg="green")
            if found == expected
            else click.style(f"WRONG, expected {expected}", fg="red")
        )
        click.echo(f"  {what:38}{found:4}  {verdict}")
    return all(found == expected for _, found, expected in counts)
