"""The demo's shop: a workflow that is a function, and two tasks that are sent as plain Celery would."""

from __future__ import annotations

import os
import time
from decimal import Decimal

from celery import Celery

from pgdurable_celery import Durable, steps
from pgdurable_celery.local.servers import key_prefix_settings

SCHEMA = """
CREATE TABLE orders (id int PRIMARY KEY, total numeric NOT NULL, state text NOT NULL DEFAULT 'new');
CREATE TABLE ledger (order_id int NOT NULL, entry text NOT NULL, amount numeric NOT NULL);
CREATE TABLE parcels (order_id int NOT NULL);
"""
PARCELS = 2

broker = os.environ.get("PGDURABLE_BROKER_URL")
app = Celery("shop", broker=broker, backend=broker)
app.conf.update(key_prefix_settings(os.environ.get("SHOP_KEY_PREFIX", "")))
durable = Durable(app)


@app.task(name="shop.reserve_stock")
def reserve_stock(order_id: int) -> str:
    time.sleep(0.1)
    return f"shelf {order_id % 7}"


@app.task(name="shop.score_risk")
def score_risk(order_id: int) -> float:
    time.sleep(0.1)
    return order_id % 10 / 10


@app.task(name="shop.render_statement", acks_late=True)
def render_statement(customer: int) -> str:
    time.sleep(0.1)
    return f"statement {customer}"


@app.task(name="shop.mail_statement", acks_late=True)
def mail_statement(statement: str) -> str:
    return f"mailed {statement}"


@durable.function
def fulfil(order: int, total: Decimal, payments: str) -> str:
    steps.sql("INSERT INTO orders VALUES ($order, $total)")
    steps.parallel(reserve_stock(order), score_risk(order))
    with steps.retry(5):
        steps.http(payments, json={"order": order, "amount": total})
    steps.sql("INSERT INTO ledger VALUES ($order, 'charge', $total)")
    if steps.wait_for_signal("approval", timeout=6).timed_out:
        steps.sql("INSERT INTO ledger VALUES ($order, 'refund', -$total)")
        state = "refunded"
    else:
        steps.sql("INSERT INTO parcels SELECT $order FROM generate_series(1, $count)", count=PARCELS)
        state = "shipped"
    steps.sql("UPDATE orders SET state = $state WHERE id = $order")
    return state
