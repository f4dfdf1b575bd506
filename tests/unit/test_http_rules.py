"""The address policy and HTTP's escaping, as pure functions. Nothing here opens a connection."""

import json
from decimal import Decimal
from types import SimpleNamespace

import pytest

from pgdurable_celery import BadValue, ConfigurationError
from pgdurable_celery.activities.http.addresses import AddressPolicy
from pgdurable_celery.activities.http.proxy import Proxy
from pgdurable_celery.graph import http_text
from pgdurable_celery.graph.values import Value

RESTRICTED = """0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.127.255.255 127.0.0.1 169.254.169.254 172.16.0.1 172.31.255.255
    192.168.0.1 192.0.0.170 198.18.0.1 224.0.0.1 255.255.255.255 168.63.129.16 :: ::1 ::7f00:1 fe80::1%eth0 fc00::1
    fd00:ec2::254 fec0::1 ff02::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2001::1"""
PUBLIC = "1.1.1.1 9.255.255.255 11.0.0.0 100.128.0.0 172.15.255.255 172.32.0.0 2606:4700::1 ::ffff:1.1.1.1 64:ff9b::101:101"


@pytest.mark.parametrize("address", [*RESTRICTED.split(), *PUBLIC.split()])
def test_only_public_addresses_are_permitted(address):
    assert AddressPolicy().permits("example.com", address) == (address in PUBLIC.split())


def test_the_allow_list_takes_ranges_addresses_and_hosts():
    policy = AddressPolicy(["10.1.0.0/16", "[::1]", "Billing.Internal", "*.svc.local"])
    asked = [
        ("a", "10.1.2.3"),
        ("a", "::ffff:10.1.2.3"),
        ("a", "::1"),
        ("billing.internal.", "10.9.9.9"),
        ("a.svc.local", "10.9.9.9"),
    ]
    assert all(policy.permits(*each) for each in asked)
    assert not any(
        policy.permits(host, "10.2.0.1")
        for host in ("a", "10.1.2.3", "evilsvc.local", "billing.internal.evil")
    )


def test_a_proxy_resolves_only_plain_names_that_are_listed():
    policy = AddressPolicy(["10.1.0.0/16", "*.svc.local"])
    asked = ["a.svc.local", "example.com", "10.1.2.3", "other%00.svc.local", "other\\.svc.local"]
    assert list(filter(policy.leaves_to_proxy, asked)) == ["a.svc.local"]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("me:hunter2@proxy:3128", "does not begin with http://"),
        ("socks5://me:hunter2@proxy", "does not begin with http://"),
        ("http://me:hunter2@", "names no host"),
        ("http://me:hunter2/x@proxy", "cannot be read"),
        ("http://me:1#hunter2@proxy", "a fragment"),
        ("http://me:hunter2@proxy/proxy.pac", "a path"),
        ("http://me:hunter2@proxy:70000", "its port"),
    ],
)
def test_a_bad_proxy_setting_is_explained_without_its_password(setting, cause):
    with pytest.raises(ConfigurationError, match=f"PGDURABLE_HTTP_PROXY.*{cause}.*; write http://") as raised:
        Proxy.parse(setting)
    assert "hunter2" not in str(raised.value)


NASTY = 'a/b?c=d&e#"\\\n<é> $v {base}'


def scope(value=NASTY):
    names = {
        "v": Value.from_python(value),
        "o": Value.from_python({"n": Decimal("1.50"), "none": None, "name": "f"}),
    }
    return SimpleNamespace(
        lookup=names.get, binds=names.__contains__, variable={"base": "https://h/v1", "sys_label": NASTY}.get
    )


@pytest.mark.parametrize(
    ("template", "value", "url"),
    [
        ("{base}/$v?q=$v&r={base}", "a/b c", "https://h/v1/a%2Fb%20c?q=a%2Fb%20c&r=https%3A%2F%2Fh%2Fv1"),
        ("https://h/$o.name.json?$top=1", "", "https://h/f.json?$top=1"),
        ("https://h/?a=$o.none?&b=1", "", "https://h/?a=NULL&b=1"),
        (" $v\n", "https://any/where?x=1", "https://any/where?x=1"),
    ],
)
def test_urls(template, value, url):
    assert http_text.url(template, scope(value)) == url


@pytest.mark.parametrize(
    "template",
    ["https://$v/", "https://h$v", "https://h:$v/", "https://{sys_label}.h/", "$v/path", "https://h/a/$v/b"],
)
def test_a_value_cannot_choose_the_host_or_leave_the_path(template):
    with pytest.raises(BadValue, match=r"host|path"):
        http_text.url(template, scope(".."))


def test_bodies_are_escaped_by_their_type():
    filled = http_text.body(
        '{"in": "<$v>", "bare": $v, "label": "{sys_label}", "n": $o.n, "none": $o.none?}', "", scope()
    )
    assert json.loads(filled) == {"in": f"<{NASTY}>", "bare": NASTY, "label": NASTY, "n": 1.5, "none": None}
    assert http_text.body("a=$v", "application/x-www-form-urlencoded", scope("x&y z")) == "a=x%26y+z"
    assert http_text.body("<a>$v</a>", "text/xml", scope("</a>")) == "<a>&lt;/a&gt;</a>"
    assert http_text.body("$v", "application/json", scope()) == NASTY


def test_a_value_cannot_add_a_header_line():
    with pytest.raises(BadValue, match="line break"):
        http_text.header("Bearer $v", scope("x\r\nEvil: 1"))
