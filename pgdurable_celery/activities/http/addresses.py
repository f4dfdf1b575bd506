"""Which addresses an HTTP node may reach: public ones, and those that `http_allow` lists."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

# A gateway forwards these to the IPv4 address in their last 32 bits.
_TRANSLATED = (IPv6Network("::ffff:0:0/96"), IPv6Network("64:ff9b::/96"))
# Not public, though some versions of Python say they are.
_SPECIAL = tuple(
    map(
        ip_network,
        ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16", "3fff::/20"),
    )
)
_GLOBAL_UNICAST = IPv6Network("2000::/3")


class AddressPolicy:
    def __init__(self, allowed: Iterable[str] = ()) -> None:
        """Each entry is an address, a range, or a host name in which * stands for anything."""
        self._networks: list[IPv4Network | IPv6Network] = []
        self._hosts: list[str] = []
        for entry in allowed:
            try:
                self._networks.append(ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                self._hosts.append(entry.lower().rstrip("."))

    def permits(self, host: str, address: str) -> bool:
        """Whether `address`, to which `host` resolved, may be dialled."""
        if self._lists(host):
            return True
        target = ip_address(address.partition("%")[0])
        if any(target in network for network in _TRANSLATED):
            target = IPv4Address(int(target) & 0xFFFF_FFFF)
        return any(target in network for network in self._networks) or _is_public(target)

    def leaves_to_proxy(self, host: str) -> bool:
        """Whether a proxy may resolve `host`: any address would do, and it cannot be read as another name."""
        return self._lists(host) and re.fullmatch(r"[\w.-]+", host, re.ASCII) is not None

    def _lists(self, host: str) -> bool:
        return any(fnmatch.fnmatchcase(host.lower().rstrip("."), pattern) for pattern in self._hosts)


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    is_unicast = address in _GLOBAL_UNICAST if address.version == 6 else not address.is_multicast
    return is_unicast and address.is_global and not any(address in network for network in _SPECIAL)
