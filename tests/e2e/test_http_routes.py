"""How an HTTP node reaches a host: its addresses, its certificate and the proxy. All are on loopback."""

import base64
import re
import socket
import subprocess

import pytest
import trustme

from pgdurable_celery import http
from pgdurable_celery.local import binaries
from pgdurable_celery.local.processes import free_port
from tests.support.web import Proxy, name_service, serving, silent

LOGIN = "me:hunter2%40%2F%C3%A9"
BASIC = "Basic " + base64.b64encode("me:hunter2@/é".encode()).decode()


@pytest.fixture
def authority(tmp_path, monkeypatch):
    """Workers started after this trust it."""
    made = trustme.CA()
    made.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    return made


@pytest.fixture
def secure(authority):
    with serving(authority.issue_cert("api.test", "inside.test", "many.test")) as server:
        yield server


@pytest.fixture
def proxy():
    with serving(kind=Proxy) as server:
        yield server


def with_login(proxy):
    return proxy.url.replace("//", f"//{LOGIN}@")


def why(fleet, url, **options):
    return fleet.failure(http(url, **options), attempts=1)[1].message


@pytest.mark.parametrize("is_proxied", [False, True], ids=["direct", "proxied"])
def test_silent_addresses_leave_time_for_the_next(own_fleet, secure, proxy, is_proxied):
    fleet = own_fleet(http_allow="127.0.0.0/8", http_proxy=proxy.url if is_proxied else "")
    names = name_service(many=["127.0.0.2 127.0.0.3 127.0.0.4 127.0.0.1"], api=["127.0.0.2 127.0.0.3"])
    fleet.worker(setup=names, concurrency=1)
    port = secure.server_port
    # The first never connects, the second never shakes hands, and the third refuses.
    with silent("127.0.0.2", port), socket.create_server(("127.0.0.3", port)):
        assert fleet.result(http(secure.at("many.test"), timeout=6), attempts=1)["ok"]
        assert why(fleet, secure.at("api.test"), timeout=0.5).startswith("HTTP timeout after 0.5s")
    assert len(secure.requests) == 1


def test_a_request_that_was_sent_is_not_sent_to_the_next_address(own_fleet, web):
    fleet = own_fleet(http_allow="127.0.0.0/8")
    fleet.worker(setup=name_service(many=["127.0.0.1 127.0.0.2"]), concurrency=1)
    web.answer(body=lambda _: None)
    assert "disconnected without sending a response" in why(fleet, web.at("many.test"))


def test_the_time_limit_covers_a_lookup_that_hangs(own_fleet):
    hanging = """
import socket, threading
real = socket.getaddrinfo
socket.getaddrinfo = lambda host, *a, **k: threading.Event().wait() if host == "api.test" else real(host, *a, **k)
"""
    fleet = own_fleet()
    fleet.worker(setup=hanging, concurrency=1)
    assert why(fleet, "http://api.test", timeout=0.3).startswith("HTTP timeout after 0.3s")


def test_every_store_of_certificates_is_trusted(own_fleet, tmp_path, monkeypatch):
    stores = {name: trustme.CA() for name in ("file", "dir", "system_file", "system_dir", "certifi")}
    for name, authority in stores.items():
        (tmp_path / name).mkdir()
        authority.cert_pem.write_to_path(tmp_path / name / "ca.pem")
    openssl = binaries.fetch("openssl") / "openssl"
    subprocess.run([openssl, "rehash", tmp_path / "dir", tmp_path / "system_dir"], check=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "file/ca.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path / "dir"))
    # The machine's own stores are not a test's to change, so the worker is told that they are elsewhere.
    moved = f"""
import certifi, ssl
certifi.where = lambda: "{tmp_path}/certifi/ca.pem"
paths = ssl.get_default_verify_paths()._replace(
    openssl_cafile="{tmp_path}/system_file/ca.pem", openssl_capath="{tmp_path}/system_dir"
)
ssl.get_default_verify_paths = lambda: paths
"""
    fleet = own_fleet()
    fleet.worker(setup=moved, concurrency=1)
    for authority in stores.values():
        with serving(authority.issue_cert("127.0.0.1")) as server:
            assert fleet.result(http(server.url), attempts=1)["ok"]
    with serving(trustme.CA().issue_cert("127.0.0.1")) as server:
        assert re.search(r"certificate verify failed.*SSL_CERT_FILE", why(fleet, server.url))


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_requests_go_through_the_proxy(own_fleet, web, secure, authority, scheme):
    with serving(authority.issue_cert("127.0.0.1") if scheme == "https" else None, Proxy) as proxy:
        fleet = own_fleet(http_proxy=with_login(proxy), http_allow="127.0.0.1,inside.test")
        fleet.worker(setup=name_service(api=["127.0.0.1"], other=["127.0.0.1"]), concurrency=1)
        urls = [
            web.url,
            *(server.at(name) for server in (web, secure) for name in ("api.test", "inside.test")),
        ]
        for url in urls:
            assert fleet.result(http(f"{url}/x?a=1", body="sent"), attempts=1)["ok"]
        assert proxy.asked == [
            f"POST {web.url}/x?a=1",
            f"CONNECT 127.0.0.1:{web.server_port}",
            f"POST {web.at('inside.test')}/x?a=1",
            f"CONNECT 127.0.0.1:{secure.server_port}",
            f"CONNECT inside.test:{secure.server_port}",
        ]
        assert "Hostname mismatch" in why(fleet, secure.at("other.test"))
    assert {request.headers["Proxy-Authorization"] for request in proxy.requests} == {BASIC}
    assert [
        (request.headers["Host"], request.path, request.body, request.headers["Proxy-Authorization"])
        for request in web.requests + secure.requests
    ] == [(url.partition("//")[2], "/x?a=1", b"sent", None) for url in urls]


def test_the_policy_holds_through_the_proxy(own_fleet, web, proxy):
    fleet = own_fleet(http_proxy=proxy.url)
    fleet.worker(setup=name_service(private=["127.0.0.2"], rebound=["127.0.0.1", "127.0.0.2"]), concurrency=1)
    assert "restricted range" in why(fleet, web.at("127.0.0.2"))
    assert "restricted range" in why(fleet, web.at("private.test"))
    assert re.search(r"Blocked: inside.test does not resolve.*http_allow", why(fleet, web.at("inside.test")))
    assert fleet.result(http(web.at("rebound.test")), attempts=1)["ok"]
    assert proxy.asked == [f"CONNECT 127.0.0.1:{web.server_port}"]


def test_the_proxys_own_address_needs_no_listing(own_fleet, web, proxy):
    fleet = own_fleet(http_proxy=proxy.at("proxy.test"), http_allow="inside.test")
    fleet.worker(setup=name_service(proxy=["127.0.0.2 127.0.0.1"]), concurrency=1)
    with silent("127.0.0.2", proxy.server_port):
        assert fleet.result(http(web.at("inside.test"), timeout=4), attempts=1)["ok"]


def test_a_proxys_refusal_names_the_cure_but_no_password(own_fleet, web, secure, proxy):
    fleet = own_fleet(http_proxy=with_login(proxy))
    fleet.worker("--loglevel=DEBUG", concurrency=1)
    for status, url, expected in [
        (407, web.url, "407 Proxy Authentication Required; put its user and password in http_proxy"),
        (407, secure.url, "407 Proxy Authentication Required; put its user and password in http_proxy"),
        (403, secure.url, "403 Forbidden; have it allow CONNECT"),
        (502, secure.url, "502 Bad Gateway; check that it can reach the host"),
        (503, web.url, "returned 503: Basic *** me:***"),
    ]:
        proxy.answers.clear()
        proxy.answer(status, f"{BASIC} {LOGIN}".encode(), x_echo=BASIC)
        assert expected in why(fleet, url)
    assert not web.requests + secure.requests
    assert not re.search(f"hunter2|{re.escape(BASIC)}", fleet.log())


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (
            "http://me:hunter2@127.0.0.1:{}",
            r"the proxy 127.0.0.1:\d+ cannot be reached: .*; check http_proxy",
        ),
        ("me:hunter2@127.0.0.1:{}", r"PGDURABLE_HTTP_PROXY\) is not valid: it does not begin with http://"),
    ],
    ids=["absent", "malformed"],
)
def test_a_proxy_that_cannot_be_used_is_not_gone_around(own_fleet, web, setting, expected):
    fleet = own_fleet(http_proxy=setting.format(free_port()))
    fleet.worker(concurrency=1)
    assert re.search(expected, why(fleet, web.url))
    assert not web.requests
    assert "hunter2" not in fleet.log()


def test_ambient_proxy_variables_are_ignored(own_fleet, web, secure, proxy, monkeypatch):
    fleet = own_fleet()
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy"):
        monkeypatch.setenv(name, proxy.url)
    fleet.worker(setup=name_service(api=["127.0.0.1"]), concurrency=1)
    assert fleet.result(http(web.at("api.test")) >> http(secure.at("api.test")), attempts=1)["ok"]
    assert not proxy.requests
