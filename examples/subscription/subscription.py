"""A subscription: a trial, a charge every 30 days, and changes of plan that are settled for the days that are left."""

from datetime import timedelta
from decimal import Decimal

from celery import Celery
from pydantic import BaseModel

from pgdurable_celery import Durable, NonRetryable, ref, steps

app = Celery("subscription")
durable = Durable(app)

PRICES = {"basic": Decimal("9.00"), "pro": Decimal("30.00")}
TRIAL, PERIOD = timedelta(days=14), timedelta(days=30)


class CardDeclined(NonRetryable):
    pass


class Receipt(BaseModel):
    total: Decimal


@app.task
def charge(customer: int, amount: Decimal) -> Receipt:
    """A stand-in for a payment provider."""
    if customer == 13:
        raise CardDeclined("the card has expired")
    return Receipt(total=amount)


@app.task
def mail(customer: int, text: str) -> str:
    return f"to {customer}: {text}"


@durable.function(tags={"customer": ref("input.customer")})
def subscription(customer: int, plan: str) -> str:
    ends, is_paid, owed = steps.now() + TRIAL, False, Decimal(0)
    while True:
        event = steps.wait_for_signal("change", until=ends)
        if not event.timed_out:
            if event.data not in PRICES:
                return "cancelled"
            if is_paid:
                left = Decimal(round((ends - steps.now()) / timedelta(days=1))) / PERIOD.days
                owed += round((PRICES[event.data] - PRICES[plan]) * left, 2)
            plan = event.data
            continue
        amount = max(PRICES[plan] + owed, Decimal(0))
        try:
            with steps.retry(5):
                receipt = charge(customer, amount)
        except CardDeclined:
            return "unpaid"
        mail(customer, f"Paid {receipt.total:.2f} for {plan}")
        ends, is_paid, owed = ends + PERIOD, True, PRICES[plan] + owed - amount
