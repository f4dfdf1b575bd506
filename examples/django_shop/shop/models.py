from django.db import models


class Order(models.Model):
    item = models.TextField()
    quantity = models.PositiveIntegerField()
    state = models.TextField(default="placed")


class Payment(models.Model):
    """Stands in for a payment provider, which takes each idempotency key once."""

    key = models.TextField(primary_key=True)
    order = models.ForeignKey(Order, models.PROTECT)
    cents = models.IntegerField()
