"""Each night, page through a supplier's API and store its prices."""

import os
from decimal import Decimal

from celery import Celery

from pgdurable_celery import Durable, Schedule, http, loop, map_, ref, sql, task

API = os.environ.get("INGEST_API", "http://127.0.0.1:8001")
NIGHTLY = Schedule(os.environ.get("INGEST_CRON", "30 2 * * *"), overlap="skip")

app = Celery("ingest")
durable = Durable(app)


@app.task
def to_cents(price):
    return int(Decimal(price) * 100)  # The bug: some prices have a thousands separator.


store = task(to_cents, ref("product.price")).named("cents") >> sql(
    "INSERT INTO products VALUES ($product.sku, $cents) ON CONFLICT (sku) DO UPDATE SET cents = excluded.cents"
)

# An iteration sees the names of the one before it, so each leaves `cursor` for the next.
one_page = (
    http(f"{API}/products?page=$cursor.page", raise_for_status=True).named("response")
    >> map_(ref("response.json.products"), store, as_="product", concurrency=4)
    >> sql("SELECT $response.json.next? AS page").named("cursor")
)

ingest = durable.workflow(
    "ingest",
    sql("SELECT 1 AS page").named("cursor")
    # By default a loop passes over a failed iteration. This one must fail, to be resumed.
    >> loop(one_page, while_=ref("cursor.page", default=None), min_interval=0, max_failures=1),
    schedule=NIGHTLY,
)
