"""The engine's own connections."""

import multiprocessing
import threading

import pytest

from pgdurable_celery.errors import DatabaseUnavailable
from pgdurable_celery.store.database.connections import COMMIT, Database
from tests.support.waiting import PATIENCE


def test_a_connection_that_the_server_ends_gives_its_reason_and_is_replaced(empty_site):
    database = Database(empty_site.url)
    with pytest.raises(DatabaseUnavailable, match="administrator command"), database.session() as session:
        session.pipeline(session.begin(), "SELECT pg_terminate_backend(pg_backend_pid())", [], COMMIT)
    with database.session() as session:
        assert session.first_value("SELECT 1") == b"1"


def test_a_child_that_is_forked_while_a_thread_asks_the_server_can_ask_too(site):
    database, is_asking, may_answer = site.durable._database, threading.Event(), threading.Event()

    def ask():
        with database.session() as session:
            session.first_value = lambda _: is_asking.set() or may_answer.wait()
            return session.is_direct

    def in_child():
        with database.session() as session:
            assert session.is_direct

    (thread := threading.Thread(target=ask)).start()
    is_asking.wait()
    (child := multiprocessing.get_context("fork").Process(target=in_child, daemon=True)).start()
    may_answer.set()
    thread.join()
    child.join(PATIENCE)
    child.kill()
    assert child.exitcode == 0
