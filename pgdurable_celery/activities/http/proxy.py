"""The `http_proxy` setting, and what to say when the proxy will not serve."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field

import httpcore
import httpx

from pgdurable_celery.errors import ConfigurationError

_SETTING = "http_proxy (PGDURABLE_HTTP_PROXY)"


def basic_token(url: httpx.URL) -> str:
    return base64.b64encode(f"{url.username}:{url.password}".encode()).decode()


@dataclass(frozen=True)
class Proxy:
    url: httpx.URL = field(repr=False)

    @classmethod
    def parse(cls, setting: str | None) -> Proxy | None:
        """Read the setting. The errors quote nothing, since any part of a malformed URL may be the password."""
        if not (text := (setting or "").strip()):
            return None
        try:
            url = httpx.URL(text)
        except (httpx.InvalidURL, UnicodeError):
            raise _invalid("its host or port cannot be read") from None
        if url.scheme not in {"http", "https"}:
            raise _invalid("it does not begin with http:// or https://")
        if not url.raw_host:
            raise _invalid("it names no host")
        if url.raw_path != b"/" or "#" in text:
            raise _invalid("it has a path, a query or a fragment")
        if url.port is not None and not 0 < url.port < 2**16:
            raise _invalid("its port is not from 1 to 65535")
        return cls(url)

    def __str__(self) -> str:
        return f"the proxy {self.url.netloc.decode()}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Proxy-Authorization": f"Basic {basic_token(self.url)}"} if self.url.userinfo else {}

    def unreachable(self, error: Exception) -> httpcore.ProxyError:
        return httpcore.ProxyError(f"{self} cannot be reached: {error}; check {_SETTING} on the workers")

    def refusal(self, status: int) -> Exception:
        answer = f"{self} answered {status} {httpx.codes.get_reason_phrase(status)}".rstrip()
        if status == httpx.codes.PROXY_AUTHENTICATION_REQUIRED:
            return httpcore.ProxyError(f"{answer}; put its user and password in {_SETTING} on the workers")
        if httpx.codes.is_server_error(status):  # It may reach another of the host's addresses.
            return httpcore.ConnectError(f"{answer}; check that it can reach the host")
        return httpcore.ProxyError(
            f"{answer}; have it allow CONNECT to this address and port, or list the host's name in "
            "http_allow (PGDURABLE_HTTP_ALLOW) so that it is asked by name"
        )


def _invalid(cause: str) -> ConfigurationError:
    return ConfigurationError(
        f"the setting {_SETTING} is not valid: {cause}; write http://host:port or "
        "http://user:password@host:port, with special characters in the password percent-encoded"
    )
