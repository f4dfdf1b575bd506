"""No secret reaches Sentry, OpenTelemetry or a log, however an HTTP node ends."""

import json
import re
import signal
import threading

import psutil
import pytest
import trustme
from billiard.pool import SIG_SOFT_TIMEOUT

from pgdurable_celery import http
from pgdurable_celery.local.processes import free_port
from tests.support.site import error_of
from tests.support.waiting import PATIENCE, until
from tests.support.web import Proxy, name_service, serving

TOKEN = "s3cret/value"
HEADERS = {"Authorization": "Bearer {secret.TOKEN}", "X-Other": "{secret.TOKEN}"}
QUERY = "/{secret.TOKEN}?key={secret.TOKEN}"


class Observed:
    def __init__(self, fleet, file):
        self.fleet, self.file = fleet, file

    def start(self, *arguments, **settings):
        return self.fleet.worker(
            "--loglevel=DEBUG",
            *arguments,
            app="tests.support.observed_app",
            setup=name_service(**{"s3cret-host": ["127.0.0.1"], "s3cret-inside": ["127.0.0.2"]}),
            concurrency=1,
            telemetry=self.file,
            secret_token=TOKEN,
            **settings,
        )

    def sent(self, kind):
        lines = self.file.read_text().split("\n")[:-1] if self.file.exists() else []
        return [text for each, text in map(json.loads, lines) if each == kind]

    def wait_for_report(self, run):
        """Returns its error, once Sentry has been told of that with the frames' locals."""
        error = error_of(run)
        signs = (run.id, f'"{error.type}"', '"vars"')
        until(lambda: any(all(sign in event for sign in signs) for event in self.sent("sentry event")))
        return error

    def leaks(self):
        return re.findall(r"(?i)s3cret.{0,200}", self.file.read_text() + self.fleet.log())


@pytest.fixture
def observed(own_fleet, tmp_path):
    return Observed(own_fleet(run_ahead=0), tmp_path / "telemetry")


@pytest.fixture
def hang():
    """A response that does not come."""
    is_over = threading.Event()
    yield lambda _: is_over.wait()
    is_over.set()


def test_a_success_is_traced_without_its_secrets(observed, web):
    observed.start()
    web.answer(503, TOKEN.encode()).answer(body=TOKEN.encode(), x_echo=TOKEN)
    assert observed.fleet.result(http(web.url + QUERY, headers=HEADERS))["body"] == "***"
    assert web.requests[1].headers["Authorization"] == f"Bearer {TOKEN}"
    _, span = (span for span in map(json.loads, observed.sent("span")) if span["name"] == "GET")
    assert (span["attributes"]["http.url"], span["attributes"]["http.status_code"]) == (f"{web.url}/***", 200)
    assert span["context"]["span_id"].removeprefix("0x") in web.requests[1].headers["traceparent"]
    assert "receive_response_headers.complete" in observed.fleet.log()
    assert not observed.leaks()


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_no_failure_reveals_a_secret(observed, web, hang, pool):
    with serving(trustme.CA().issue_cert("other.test")) as untrusted:
        observed.start(
            f"--pool={pool}",
            secret_lines="s3cret\nlines",
            secret_bytes="s3cret\udcff",
            secret_hook=web.at("me:s3cret-word@s3cret-host.test") + "/hooks/s3cret-path",
            secret_inside=web.at("s3cret-inside.test"),
            secret_untrusted=untrusted.at("s3cret-host.test"),
            secret_invalid="http://127.0.0.1:s3cret",
            secret_unresolved="http://s3cret-nowhere.test",
        )
        echo = TOKEN.encode()

        def fails(expected, url=web.url + QUERY, headers=HEADERS, **options):
            run = observed.fleet.durable.start(http(url, headers=headers, **options), attempts=1)
            assert expected in observed.wait_for_report(run).message
            assert not observed.leaks()
            web.answers.clear()

        web.answer(500, echo, x_echo=TOKEN)
        fails("returned 500: ***")
        web.answer(500, b"no s3cret-path on s3cret-host.test", location="/hooks/s3cret-path")
        fails("returned 500: no *** on ***", "{secret.HOOK}")
        web.answer(body=hang)
        fails("HTTP timeout", timeout=0.3)
        web.answer(body=echo * 2**17)
        fails("over max_result_bytes")
        web.answer(body=echo, content_encoding="gzip")
        fails("not compressed")
        web.answer(body=lambda stream: stream.write(echo[:8] + b"\r\n\r\n"))
        fails("illegal status line")
        fails("refused", f"http://127.0.0.1:{free_port()}{QUERY}")
        fails("header's name or value", headers={"X-Bad": "{secret.LINES}"})
        fails("HTTP request failed", headers={"X-Bad": "{secret.BYTES}"})
        fails("is not set", headers=HEADERS | {"X-Unset": "{secret.UNSET}"})
        fails("restricted range", web.at("127.0.0.2") + QUERY)
        fails("Blocked: *** resolves only", "{secret.INSIDE}")
        fails("certificate verify failed", "{secret.UNTRUSTED}")
        fails("URL is not valid", "{secret.INVALID}")
        fails("not known", "{secret.UNRESOLVED}")
    assert observed.sent("exception")


def test_what_interrupts_a_request_finds_no_secret(observed, web, hang):
    worker = observed.start()
    run = observed.fleet.durable.start(http(web.answer(body=hang).url + QUERY, headers=HEADERS), attempts=1)
    until(lambda: web.requests)
    (slot,) = psutil.Process(worker.pid).children()
    slot.send_signal(signal.SIGWINCH)
    until(lambda: observed.sent("handled"))  # Until then, Sentry would swallow the time limit's error.
    assert any('"interrupted"' in each and "http_node" in each for each in observed.sent("sentry event"))
    slot.send_signal(SIG_SOFT_TIMEOUT)
    assert observed.wait_for_report(run).type == "SoftTimeLimitExceeded"
    assert not observed.leaks()


def test_nor_is_the_proxys_password_revealed(observed, web):
    with serving(kind=Proxy) as proxy:
        observed.start(http_proxy=proxy.at("me:s3cret-word@127.0.0.1"))
        assert observed.fleet.durable.start(http(web.url + QUERY)).result(PATIENCE)["ok"]
        login = proxy.requests[0].headers["Proxy-Authorization"]
        proxy.answer(407, x_echo=login)
        assert (
            "407" in observed.wait_for_report(observed.fleet.durable.start(http(web.url), attempts=1)).message
        )
    assert not observed.leaks()
    assert login.split()[1] not in observed.file.read_text() + observed.fleet.log()
