"""Choose the network interface that the ranks listen on.

Left to itself, gloo listens on the address that the hostname resolves to. On many hosts that is a
loopback address, which no other host can reach. It also ignores NCCL_SOCKET_IFNAME.
"""

import ipaddress
import os
import socket
import sys
from datetime import timedelta

import psutil
from torch.distributed import Store, TCPStore

from rlhf.errors import RLHFError

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def stay_on_loopback() -> None:
    """For a job on one node. Settings that are meant for a cluster's network have no bearing."""
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)


def loopback_store(port: int, rank: int, size: int, timeout: timedelta) -> Store:
    """The store of a job on one node. torch's own listens on all interfaces, whatever its host."""
    host = "127.0.0.1"
    listener = socket.create_server((host, port)).detach() if rank == 0 else None
    return TCPStore(host, port, size, rank == 0, timeout, master_listen_fd=listener)


def route_to_peers(store: Store, rank: int, size: int) -> str | None:
    """The local address by which this rank reaches the other hosts. Every rank must call this.

    Usually that is the route to MASTER_ADDR. On the master itself, that name may resolve to
    loopback, so such a rank takes the route to a rank on another host instead.
    """
    own = _local_address_towards(os.environ.get("MASTER_ADDR", ""))
    store.set(f"rlhf/address/{rank}", own or "")
    if own is None or not _is_loopback(own):
        return own
    published = store.multi_get([f"rlhf/address/{other}" for other in range(size)])
    for address in (bytes(value).decode() for value in published):
        if address and not _is_loopback(address):
            return _local_address_towards(address)
    return own


def choose_interface(route: str | None) -> str | None:
    """The value for GLOO_SOCKET_IFNAME, or None to leave the choice to gloo.

    Args:
        route: The local address by which the other ranks are reached, if it is known.
    """
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return os.environ["GLOO_SOCKET_IFNAME"]
    interfaces = _usable_interfaces()
    routed = next((name for name, addresses in interfaces.items() if route in addresses), None)
    pattern = os.environ.get("NCCL_SOCKET_IFNAME")
    if not pattern:
        return routed
    allowed = [name for name in interfaces if _nccl_allows(pattern, name)]
    if routed in allowed:
        return routed
    if allowed:
        return next((name for name in allowed if name != LOOPBACK), LOOPBACK)
    if routed == LOOPBACK:  # one host: a setting meant for a cluster's network has no bearing
        return routed
    raise RLHFError(
        f"NCCL_SOCKET_IFNAME={pattern} matches no network interface of {socket.gethostname()}, "
        f"which has {', '.join(interfaces)}."
    )


def connection_advice() -> str:
    """What to tell a user whose ranks could not connect to each other."""
    chosen = os.environ.get("GLOO_SOCKET_IFNAME") or "the address of its hostname"
    return (
        f"{socket.gethostname()} listened on {chosen}, and has the interfaces "
        f"{', '.join(_usable_interfaces())}. On every node, set NCCL_SOCKET_IFNAME to an interface "
        "that the other nodes can reach. GLOO_SOCKET_IFNAME, if set, must name one too."
    )


def _nccl_allows(pattern: str, name: str) -> bool:
    """NCCL's syntax: a list of prefixes. A leading `^` excludes them; `=` makes them full names."""
    exclude, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    exact, pattern = pattern.startswith("="), pattern.removeprefix("=")
    entries = [entry.partition(":")[0] for entry in pattern.split(",") if entry]
    listed = name in entries if exact else name.startswith(tuple(entries))
    return listed != exclude


def _usable_interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is up, without IPv6's link-local ones."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    interfaces = {}
    for name, entries in psutil.net_if_addrs().items():
        addresses = [
            entry.address
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
        ]
        if name in up and addresses:
            interfaces[name] = addresses
    return interfaces


def _local_address_towards(host: str) -> str | None:
    """Ask the routing table. Connecting a UDP socket sends nothing."""
    try:
        targets = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except socket.gaierror:
        return None
    for family, kind, _, _, target in targets:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
        except OSError:  # no route to this address; the host may have another
            continue
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
