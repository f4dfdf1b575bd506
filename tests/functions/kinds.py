"""Functions over enums, sets, models and time zones. A worker imports this too, for the tasks."""

import enum
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import NamedTuple
from zoneinfo import ZoneInfo

from celery import shared_task
from pydantic import BaseModel, Field


class Status(enum.Enum):
    NEW = 0
    PAID = "paid"


class Tier(str, enum.Enum):  # noqa: UP042 - its text is not its value
    FREE = "free"
    GOLD = "gold"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Order(BaseModel):
    user_id: int = Field(alias="userId")
    status: Status = Status.NEW
    roles: set[str] = set()

    @property
    def gross(self):
        return 1


@dataclass
class Invoice:
    net: Decimal
    tier: Tier


class Page(NamedTuple):
    rows: list[int]
    following: int | None


PARIS = ZoneInfo("Europe/Paris")
PRICES = {Tier.FREE: 0, Tier.GOLD: 9, Status.NEW: -1, Level.HIGH: 2}


@shared_task(name="kinds.described")
def described(given):
    return repr(given)


@shared_task(name="kinds.shipped")
def shipped(order: Order, invoices: list[Invoice]):
    return order.user_id, order.status is Status.NEW, invoices[0].tier.name


@shared_task(name="kinds.made")
def made():
    return Invoice(Decimal("1.10"), Tier.GOLD), Page([1], None), {2, 1}, Status.PAID


def enums(status: Status, tier: Tier, level: Level):
    texts = f"{status} {tier} {level:03} {status!r} {tier.upper()}", status.name, status.value, tier.value
    tests = (
        bool(status),
        status == 0,
        status is Status.NEW,
        tier == "gold",
        isinstance(status, int),
        level > Level.LOW,
    )
    return texts, tests, PRICES[tier] + PRICES[status] + PRICES[level], Tier("free"), status


def not_a_member(status: Status, tier: Tier, level: Level):
    return Tier(status.name)


def sets(order: Order, needed: set[str]):
    return (
        order.roles >= needed,
        order.roles == {"viewer"},
        sorted(order.roles | needed),
        needed - {"x"},
        len(needed),
    )


def models(order: Order, needed: set[str]):
    invoice, page, numbers, status = made()
    read = (
        order.user_id,
        order.status.name,
        invoice.net,
        invoice.tier,
        page.rows,
        page[1],
        2 in numbers,
        status,
    )
    return read, isinstance(order, dict), shipped(order, [invoice])


def arguments(status: Status, tier: Tier, level: Level):
    return described([status, tier, (1, [2]), {1: "a", level: "b"}])


@shared_task(name="kinds.the_hour_that_repeats")
def the_hour_that_repeats():
    return datetime(2030, 10, 27, 2, 30, tzinfo=PARIS, fold=1)


def zones(begins: datetime, zone: ZoneInfo):
    """The clocks go back within each of these spans."""
    again = the_hour_that_repeats()
    begins += timedelta(days=30)
    there = again.astimezone(zone) + timedelta(days=14)
    skipped = datetime(2030, 3, 31, 2, 30, tzinfo=ZoneInfo("Europe/Paris"))
    texts = [each.isoformat() for each in (again, begins, there, skipped, again - timedelta(days=1))]
    return texts, there, zone.key, described([again, zone, time(9, tzinfo=PARIS)])
