"""Serializers other than JSON, and a worker's `accept_content`."""

from datetime import timedelta
from decimal import Decimal

import pytest
import trustme
from celery import signature

from pgdurable_celery import ref, sql, task
from tests.support.versions import needs_celery

SHOWS = "@app.task(name='show')\ndef show(*args): return repr(args)"


def everything(fleet, tag):
    """A join, a retry, a failure and a replacement, each of which sends messages of its own."""
    replaced = task("replacing", dict(signature("add", (2, 3))))
    graph = (
        (task("add", 1, 2) & sql("SELECT 1 AS n"))
        >> task("flaky", tag, 1)
        >> task("boom").retry(1).catch(replaced)
    )
    return fleet.result(graph)


@pytest.mark.parametrize("serializer", ["yaml", "msgpack", "pickle"])
def test_an_app_with_another_serializer(own_fleet, run_ahead, serializer, tag):
    only = {"task_serializer": serializer, "result_serializer": serializer, "event_serializer": serializer}
    fleet = own_fleet(run_ahead=run_ahead, celery=only | {"accept_content": [serializer]})
    fleet.worker(concurrency=1)
    assert everything(fleet, tag) == 5


def test_an_argument_that_its_serializer_lacks_fails_with_the_true_error(own_fleet, run_ahead):
    fleet = own_fleet(run_ahead=run_ahead, celery={"accept_content": ["json", "msgpack"]})
    fleet.worker(concurrency=1)
    error = fleet.failure(task("echo", Decimal(1)).set(serializer="msgpack"))[1]
    assert (error.type, error.attempts) == ("EncodeError", 1)


@needs_celery(5, 5, because="it cannot read a certificate's dates with today's cryptography")
def test_signed_messages(own_fleet, run_ahead, tmp_path, tag):
    issued = trustme.CA(key_type=trustme.KeyType.RSA).issue_cert("worker", key_type=trustme.KeyType.RSA)
    issued.private_key_pem.write_to_path(str(key := tmp_path / "key"))
    issued.cert_chain_pems[0].write_to_path(str(certificate := tmp_path / "certificate"))
    files = {
        "security_key": str(key),
        "security_certificate": str(certificate),
        "security_cert_store": str(certificate),
    }
    signed = {
        "task_serializer": "auth",
        "event_serializer": "auth",
        "accept_content": ["auth"],
        "result_accept_content": ["json"],
    }
    fleet = own_fleet(run_ahead=run_ahead, celery=files | signed)
    fleet.worker(setup="app.setup_security()", concurrency=1)
    assert everything(fleet, tag) == 5


def test_a_serializer_that_the_worker_does_not_accept_fails_by_name(fleet, tag):
    error = fleet.failure(task("mark", tag).set(serializer="pickle"))[1]
    assert (error.type, error.attempts, fleet.marks(tag)) == ("ContentDisallowed", 1, [])
    assert "accept_content" in error.message


def test_an_interval_column_reaches_a_task(own_fleet, run_ahead):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.worker(setup=SHOWS, concurrency=1)
    row, span = sql("SELECT interval '-2 days 1.5 s' AS span").named("row"), timedelta(days=-2, seconds=1.5)
    assert fleet.result(row >> task("show", ref("row.span"), ref("row"))) == repr((span, [{"span": span}]))
