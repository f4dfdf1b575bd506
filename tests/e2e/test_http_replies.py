"""What an HTTP node makes of a status and of a body."""

import base64
import gzip
import tracemalloc
import zlib

import httpx
import pytest

from pgdurable_celery import BadValue, for_each, http, if_, join, loop, race, ref, task
from pgdurable_celery.activities.http.body import decompressed
from tests.support import tasks

NAME = "Müller"
XML = f'<?xml version="1.0" encoding="ISO-8859-1"?><name>{NAME}</name>'


@pytest.mark.parametrize("status", [408, 429])
def test_a_request_that_was_not_taken_is_sent_again(fleet, web, status):
    web.answer(status).answer(200)
    assert (fleet.result(http(web.url))["status"], len(web.requests)) == (200, 2)
    web.answers[:] = [(status, b"{}", {})]
    assert fleet.failure(http(web.url))[1].attempts == 3


UNREAD = {
    "a step before another": lambda node: node >> "SELECT 1",
    "in a join": lambda node: join(node, "SELECT 1") >> tasks.echo.si(),
    "in a for_each": lambda node: for_each([1], race(node.timeout(30))),
    "in a loop": lambda node: loop(node, max_failures=1),
}
READ = {
    "the run's result": join,
    "named": lambda node: node.named("reply") >> task("echo", ref("reply.status")),
    "in a named join": lambda node: join(node).named("replies") >> "SELECT 1",
    "passed on": lambda node: node >> (task(tasks.echo.s()) >> "SELECT 1"),
    "a condition": lambda node: if_(node, "SELECT 1") >> "SELECT 1",
}


@pytest.mark.parametrize("place", UNREAD)
@pytest.mark.parametrize("status", [302, 404])
def test_a_refusal_that_nothing_can_read_fails_its_node_at_once(fleet, web, place, status):
    _, error = fleet.failure(UNREAD[place](http(web.answer(status).url)))
    assert (error.type, len(web.requests)) == ("HttpStatusError", 1)


@pytest.mark.parametrize("place", READ)
def test_one_that_can_be_read_completes_it(fleet, web, place):
    assert fleet.durable.start(READ[place](http(web.answer(404).url))).wait(30) == "completed"


@pytest.mark.parametrize(
    ("content", "kind", "text"),
    [
        (XML.encode("latin-1"), "application/xml", XML),
        (XML.encode(), "application/xml; charset=utf-8", XML),
        (NAME.encode("cp1252"), "text/csv; charset=windows-1252", NAME),
        (NAME.encode("utf-8-sig"), "text/csv", NAME),
        (NAME.encode("utf-16"), "text/plain", NAME),
        (NAME.encode("cp1252"), "text/csv", None),
        (NAME.encode("cp1252"), "text/csv; charset=utf-8", None),
        (b"a\0b", "text/plain", None),
    ],
)
def test_a_body_is_read_in_its_own_encoding_or_kept_as_bytes(fleet, web, content, kind, text):
    reply = fleet.result(http(web.answer(body=content, content_type=kind).url))
    assert (reply["encoding"], reply["body"]) == (
        ("text", text) if text else ("base64", base64.b64encode(content).decode())
    )


@pytest.mark.parametrize(
    ("coding", "content"),
    [
        ("gzip", gzip.compress(b"[1", mtime=0) + gzip.compress(b"]", mtime=0)),
        ("deflate", zlib.compress(b"[1]")),
        ("deflate", zlib.compress(b"[1]", wbits=-15)),
        ("deflate, GZIP", gzip.compress(zlib.compress(b"[1]"), mtime=0)),
    ],
)
def test_it_asks_only_for_what_it_can_decompress(fleet, web, coding, content):
    web.answer(body=content, content_encoding=coding)
    for headers in (None, {"Accept-Encoding": "br, gzip"}):
        assert fleet.result(http(web.url, headers=headers))["json"] == [1]
    assert {each.headers["Accept-Encoding"] for each in web.requests} == {"gzip, deflate"}


def test_a_coding_that_was_not_asked_for_is_kept_as_bytes(fleet, web):
    reply = fleet.result(http(web.answer(body=b"abc", content_encoding="br").url))
    assert (reply["encoding"], base64.b64decode(reply["body"])) == ("base64", b"abc")


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_a_bomb_is_refused_before_it_is_in_memory(compress):
    bomb = gzip.compress(compress(bytes(100 * 2**20), 1))
    headers = httpx.Headers(
        {"content-encoding": "gzip, gzip" if compress is gzip.compress else "deflate, gzip"}
    )
    tracemalloc.start()
    try:
        with pytest.raises(BadValue, match="over max_result_bytes"):
            decompressed(bomb, headers, 2**20)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()
