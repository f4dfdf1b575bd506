"""HTTP nodes, against servers on loopback."""

import base64
import email
import gzip
import html
import json
import subprocess
import time
from urllib.parse import quote, quote_plus

import pytest

from pgdurable_celery import http, join, loop, ref
from pgdurable_celery.local.processes import free_port
from tests.support.programs import program
from tests.support.site import error_of
from tests.support.waiting import PATIENCE


def test_the_envelope_and_the_request(fleet, web):
    web.answer(404, b'{"a": 1}', X_Trace="7")
    headers = json.dumps(
        {"X-Id": "{sys_instance_id}", "X-Number": 5, "Host": "elsewhere", "Content-Length": "1"}
    )
    run = fleet.start_sql(f"df.http('{web.url.replace('//', '//me:pw@')}/x', 'put', 'héllo', '{headers}')")
    assert run.result(PATIENCE)["json"] == {"a": 1}
    result = json.loads(fleet.value("SELECT df.result(%s)", run.id))
    assert (result.pop("duration_ms") >= 0, result.pop("headers")["x-trace"]) == (True, "7")
    assert result == {"status": 404, "body": '{"a": 1}', "encoding": "text", "ok": False}
    (request,) = web.requests
    assert (request.method, request.body.decode(), request.headers["X-Id"]) == ("PUT", "héllo", run.id)
    assert (request.headers["Host"], request.headers["Authorization"]) == (
        web.url.removeprefix("http://"),
        "Basic bWU6cHc=",
    )
    assert not {"X-Number", "Content-Type"} & set(request.headers)


@pytest.mark.parametrize(
    ("content", "content_type", "body", "encoding"),
    [
        (b"\xe9", "text/plain; charset=latin-1", "é", "text"),
        (b"plain", "application/octet-stream", "plain", "text"),
        (b"\0\xff", "image/png", "AP8=", "base64"),
    ],
)
def test_a_body_is_text_or_base64(fleet, web, content, content_type, body, encoding):
    result = fleet.result(http(web.answer(body=content, content_type=content_type).url))
    assert (result["body"], result["encoding"]) == (body, encoding)


def test_a_binary_response_can_be_uploaded_as_a_part(fleet, web):
    web.answer(body=b"\0\xff" * 100, content_type="image/png")
    parts = [
        {
            "name": "file",
            "data_b64": "$got.body",
            "filename": 'a "$got.status".png',
            "content_type": "image/png",
        },
        {"name": "note", "data_b64": base64.encodebytes(b"x" * 100).decode()},
    ]
    upload = f"""df.http_multipart('{web.url}', parts => '{json.dumps(parts)}', headers => '{{"content-type": "no"}}')"""
    fleet.start_sql(f"df.http('{web.url}', 'GET') |=> 'got' ~> {upload}").result(PATIENCE)
    request = web.requests[1]
    form = email.message_from_bytes(
        f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode() + request.body
    ).get_payload()
    assert [(part.get_filename(), part.get_payload(decode=True)) for part in form] == [
        ("a %22200%22.png", b"\0\xff" * 100),
        (None, b"x" * 100),
    ]
    mixed = fleet.start_sql(
        f"df.http('{web.url}', 'GET') |=> 'got' ~> {upload.replace('$got.body', 'AA$got.body')}"
    )
    assert "whole-value reference" in error_of(mixed).message


def test_redirects_are_not_followed(fleet, web):
    web.answer(302, location=f"{web.url}/next")
    assert fleet.result(http(web.url))["status"] == 302
    assert "returned 302" in fleet.failure(http(web.url, raise_for_status=True), attempts=1)[1].message
    assert [request.path for request in web.requests] == ["/", "/"]


def test_the_idempotency_key_holds_across_attempts_and_differs_otherwise(fleet, web):
    web.answer(500).answer(200)
    fleet.result(loop(http(web.url) >> http(web.url), ref("loop.index") < 1, min_interval=0))
    first, *others = (request.headers["Idempotency-Key"] for request in web.requests)
    assert (first, len(set(others))) == (others[0], 4)


def test_chosen_statuses_are_retried_no_sooner_than_retry_after(fleet, web):
    web.answer(429, retry_after="1").answer(200)
    assert fleet.result(http(web.url).retry(statuses=[429]))["ok"]
    assert web.requests[1].at - web.requests[0].at >= 1


@pytest.mark.parametrize("zone", ["EAST-12", "WEST+12"])
def test_a_retry_after_date_is_in_utc(own_fleet, web, zone):
    fleet = own_fleet()
    fleet.worker(setup=f"import time; os.environ['TZ'] = '{zone}'; time.tzset()", concurrency=1)
    for form in ("%a %b %e %H:%M:%S %Y", "%a, %d %b %Y %H:%M:%S GMT", "%A, %d-%b-%y %H:%M:%S GMT"):
        date = int(time.time()) + 2
        web.answers.clear()
        web.answer(503, retry_after=time.strftime(form, time.gmtime(date))).answer(200)
        assert fleet.result(http(web.url).retry(2, delay=0))["ok"]
        assert time.time() >= date


def test_a_response_is_capped_after_it_is_unzipped(fleet, web):
    web.answer(body=gzip.compress(bytes(2**24)), content_encoding="gzip")
    assert "over max_result_bytes" in fleet.failure(http(web.url))[1].message


@pytest.mark.parametrize(
    "start", [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\n\r\n"], ids=["headers", "body"]
)
def test_a_dripping_server_is_cut_off_at_the_total_time(fleet, web, start):
    def drip(stream):
        stream.write(start)
        for _ in range(1200):
            stream.write(b"x")
            time.sleep(0.05)

    assert fleet.failure(http(web.answer(body=drip).url, timeout=0.3), attempts=1)[1].message.startswith(
        "HTTP timeout after 0.3s"
    )


def test_failures_name_their_cause_but_no_credentials(fleet, web):
    web.answer(503, b"x" * 600)
    with_secrets = web.url.replace("//", "//me:hunter2@") + "/p?token=hunter2"
    graphs = [
        http(with_secrets),
        http(f"http://127.0.0.1:{free_port()}"),
        http(ref("input")),
        http(web.url, headers={"Bad Name": "hunter2"}),
    ]
    runs = [fleet.durable.start(graph, "gopher://127.0.0.1", attempts=1) for graph in graphs]
    status, refused, scheme, header = (error_of(run).message for run in runs)
    assert status == f"HTTP GET {web.url}/p returned 503: {'x' * 512}"
    assert refused.startswith("HTTP connection failed")
    assert scheme.startswith("Blocked: unsupported URL scheme")
    assert header.startswith("HTTP request failed")
    assert "hunter2" not in fleet.log() + "".join(run.explain() for run in runs[1:])


def test_loopback_is_blocked_unless_it_is_listed(own_fleet, web):
    fleet = own_fleet(http_allow="localhost")
    fleet.worker(concurrency=1)
    spellings = [
        http(web.url.replace("127.0.0.1", host)).catch("SELECT $error.message AS why")
        for host in ("127.0.0.1", "2130706433", "127.1", "[::ffff:127.0.0.1]")
    ]
    for (refusal,) in fleet.result(join(*spellings), attempts=1):
        assert refusal["why"].startswith("Blocked: ")
        assert "restricted range" in refusal["why"]
    assert not web.requests
    assert fleet.result(http(web.url.replace("127.0.0.1", "localhost")))["ok"]
    assert web.requests[0].headers["Host"].startswith("localhost:")


def test_a_secret_reaches_the_server_and_nothing_else(own_fleet, web):
    secret = "t0p s3cret/value"
    fleet = own_fleet()
    fleet.worker(
        secret_token=secret, secret_hook=web.url.replace("//", "//u:p@") + "/private-path", concurrency=1
    )
    web.answer(200, secret.replace("/", "\\/").encode()).answer(500, secret.encode())
    headers = {"Authorization": "Bearer {secret.TOKEN}", "X-Given": "$input"}
    response = fleet.result(http(web.url + "/?key={secret.TOKEN}", headers=headers), "{secret.TOKEN}")
    (request,) = web.requests
    assert (request.path, request.headers["Authorization"]) == (
        "/?key=t0p%20s3cret%2Fvalue",
        f"Bearer {secret}",
    )
    assert (request.headers["X-Given"], response["body"]) == ("{secret.TOKEN}", "***")

    _, error = fleet.failure(http("{secret.HOOK}", headers=headers), "x", attempts=1)
    assert (web.requests[1].path, error.message) == ("/private-path", "HTTP GET *** returned 500: ***")
    assert "PGDURABLE_SECRET_OTHER" in fleet.failure(http(web.url + "/{secret.OTHER}"))[1].message
    assert "URL or a header" in fleet.failure(http(web.url, body="{secret.TOKEN}"))[1].message
    stored = subprocess.check_output([program(fleet, "pg_dump"), fleet.url], text=True) + fleet.log()
    assert "s3cret" not in stored
    assert "private-path" not in stored


def test_an_echo_is_masked_however_it_is_escaped_or_split(own_fleet, web):
    secret, path = "s3cret <é>/&\"'+", "/hooks/s3cret-path"
    fleet = own_fleet()
    hook = f"{web.url.replace('//', '//me:s3cret-word@')}{path}?key=s3cret-key"
    fleet.worker(secret_token=secret, secret_hook=hook, concurrency=1)
    echoes = [
        quote(secret),
        quote_plus(secret).lower(),
        quote(quote(secret)),
        html.escape(secret),
        json.dumps(secret, ensure_ascii=False)[1:-1].replace("<", "\\u003c"),
        secret.encode().decode("latin-1"),
        path,
        "s3cret-key",
        "s3cret-word",
        base64.b64encode(b"me:s3cret-word").decode(),
    ]
    web.answer(body="\n".join([*echoes, "hooks"]).encode(), **{"S3cret-Key": path})
    web.answer(500, b"\0" + secret.encode(), content_type="image/png")
    graph = http("{secret.HOOK}", headers={"X-Token": "{secret.TOKEN}"})
    response = fleet.result(graph)
    assert response["body"].split("\n") == ["***"] * len(echoes) + ["hooks"]
    assert response["headers"]["***"] == "***"
    assert base64.b64decode(fleet.failure(graph, attempts=1)[1].message.split()[-1]) == b"\0***"
