from datetime import timedelta

from celery import chord
from django.db import transaction

from pgdurable_celery import current_step, fail, from_canvas, if_, ref, task, wait_for_signal
from shop.celery import app, durable
from shop.models import Order, Payment

PRICES = {"tea": 450, "teapot": 2900}


@app.task
def price_goods(order_id):
    order = Order.objects.get(id=order_id)
    return PRICES[order.item] * order.quantity


@app.task
def price_postage(order_id):
    return 300 + 50 * Order.objects.get(id=order_id).quantity


@app.task
def charge(prices, order_id):
    # A task can run twice, with the same key each time.
    Payment.objects.get_or_create(key=current_step().idempotency_key, order_id=order_id, cents=sum(prices))
    return sum(prices)


@app.task
@transaction.atomic
def refund(order_id, cents):
    Payment.objects.get_or_create(key=current_step().idempotency_key, order_id=order_id, cents=-cents)
    Order.objects.filter(id=order_id).update(state="refunded")


@app.task
def ship(order_id):
    Order.objects.filter(id=order_id).update(state="shipped")


def payment(order_id):
    """The canvas that the shop had. Its view called `transaction.on_commit(payment(order.id).delay)`."""
    return chord([price_goods.s(order_id), price_postage.s(order_id)], charge.s(order_id))


order_id = ref("input.order_id")
checkout = durable.workflow(
    "checkout",
    from_canvas(payment(order_id)).named("paid").compensate(task(refund, order_id, ref("paid")))
    >> wait_for_signal("review", timeout=timedelta(days=1)).named("review")
    >> if_(ref("review.data.approved", default=False), task(ship, order_id), fail("not approved")),
)
