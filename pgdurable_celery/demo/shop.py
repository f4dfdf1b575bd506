"""The demo's shop: a Celery app, two tasks and one workflow."""

from __future__ import annotations

import os
import time

from celery import Celery

from pgdurable_celery import Durable, Node, http, if_, loop, race, ref, sleep, sql, task, wait_for_signal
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


def fulfilment(payments_url: str) -> Node:
    order = ref("order.id")
    charge = http(f"{payments_url}/charge", json={"order": order, "amount": ref("order.total")})
    approval = race(wait_for_signal("approval").named("approval"), sleep(6))
    pack = loop(
        "INSERT INTO parcels VALUES ($order.id)",
        while_=f"SELECT count(*) < {PARCELS} FROM parcels WHERE order_id = $order.id",
        min_interval=0.1,
    )
    return (
        sql("INSERT INTO orders VALUES ($input.id, $input.total) RETURNING id, total").named("order")
        >> (task(reserve_stock, order) & task(score_risk, order))
        >> charge.retry(5)
        >> "INSERT INTO ledger VALUES ($order.id, 'charge', $order.total)"
        >> approval
        >> if_(
            ref("approval.data.ok", default=False),
            pack >> "UPDATE orders SET state = 'shipped' WHERE id = $order.id",
            sql("INSERT INTO ledger VALUES ($order.id, 'refund', -$order.total)")
            >> "UPDATE orders SET state = 'refunded' WHERE id = $order.id",
        )
    )
