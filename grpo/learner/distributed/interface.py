"""Finds the network interface on which this node's ranks can be reached by the others.

Left alone, gloo listens on the address of the host's name, which on Debian and Ubuntu is 127.0.1.1.
"""

import ipaddress
import socket
from typing import Any

import psutil


def interface_towards_the_others(store: Any, rank: int, size: int, master: str) -> str:
    """Returns the name of the interface on the route to the other nodes. All ranks call it, with their store."""
    own = _address_towards(master)
    store.set(f"address/{rank}", own)
    if _is_loopback(own):  # this is the master's node, so the others must say where they are
        addresses = (value.decode() for value in store.multi_get([f"address/{other}" for other in range(size)]))
        own = _address_towards(next((address for address in addresses if not _is_loopback(address)), own))
    by_address = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
    return by_address[own]


def _address_towards(host: str) -> str:
    """Returns this machine's address on the route to the host."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # which sends nothing
        return str(probe.getsockname()[0])


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
