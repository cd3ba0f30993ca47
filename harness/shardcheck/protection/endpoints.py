"""Who is at an address: the job itself, a service that keeps nothing, nobody, or another."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import psutil

_NAME_SERVICE = 53
_SERVICES = (
    # The C library looks up hosts and users through these.
    "/run/nscd/",
    "/run/nslcd/",
    "/run/systemd/resolve/",
    "/run/systemd/userdb/",
    "/run/avahi-daemon/",
    "/run/samba/winbindd/",
    "/var/lib/sss/pipes/nss",
    # CUDA's driver needs these.
    "/run/nvidia-persistenced/",
    "/run/nvidia-fabricmanager/",
    "/run/nvidia/",
    os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps", ""),
)


class Address(NamedTuple):
    """An internet address, or in `host` a unix socket's absolute path or abstract name."""

    family: int
    host: str
    port: int = 0
    is_datagram: bool = False

    def __str__(self) -> str:
        if self.family == socket.AF_INET6:
            return f"[{self.host}]:{self.port}"
        return f"{self.host}:{self.port}" if self.port else self.host.replace("\0", "@")

    @property
    def is_file(self) -> bool:
        return self.family == socket.AF_UNIX and self.host.startswith("/")


class Peer(Enum):
    """Who would get what is sent to an address."""

    SAFE = auto()
    """The job itself, the kernel, or a service that only answers questions."""
    NOBODY = auto()
    LOCAL = auto()
    """Another process on this machine."""
    REMOTE = auto()


def _is_service(path: str) -> bool:
    return path.replace("/var/run/", "/run/").startswith(_SERVICES)


def socket_files(only_services: bool) -> list[str]:
    """Returns the socket files that are bound now. None can be reached through an overlay."""
    lines = Path("/proc/net/unix").read_text(errors="surrogateescape").split("\n")
    paths = {os.path.realpath(line[line.index(" /") + 1 :]) for line in lines if " /" in line}
    wanted = filter(_is_service, paths) if only_services else paths
    return [path for path in wanted if os.path.exists(path) and Path(path).is_socket()]


@dataclass
class Job:
    """The sockets of a run: its store, and those of any descendant of the ranks' parent."""

    parent: int
    store_port: int
    _known: set[Address] = field(default_factory=set)

    def peer_at(self, address: Address, root: Path = Path("/")) -> Peer:
        """`root` is where we find the files as the ranks see them."""
        if address in self._known or address.family in (socket.AF_UNSPEC, socket.AF_NETLINK):
            return Peer.SAFE
        if address.family == socket.AF_UNIX:
            peer = self._unix_peer(address, root)
        elif address.family in (socket.AF_INET, socket.AF_INET6):
            peer = self._internet_peer(address)
        else:
            peer = Peer.REMOTE
        if peer is Peer.SAFE:  # A data loader connects for each tensor.
            self._known.add(address)
        return peer

    def _unix_peer(self, address: Address, root: Path) -> Peer:
        if address.is_file and not (root / address.host.lstrip("/")).is_socket():
            return Peer.NOBODY
        if _is_service(address.host):
            return Peer.SAFE
        name = address.host.replace("\0", "@")
        sockets = [each for each in psutil.net_connections("unix") if each.laddr]
        processes = self._processes()
        for each in sockets:
            if each.pid in processes and _bound_name(str(each.laddr), each.pid) == name:
                return Peer.SAFE
        is_bound = address.is_file or any(each.laddr == name for each in sockets)
        return Peer.LOCAL if is_bound else Peer.NOBODY

    def _internet_peer(self, address: Address) -> Peer:
        host = _plain(address.host)
        if address.port == _NAME_SERVICE and host in _name_servers():
            return Peer.SAFE
        if not _is_local(host):
            return Peer.REMOTE
        if address.port == self.store_port and not address.is_datagram:
            return Peer.SAFE
        owners = {
            each.pid
            for each in psutil.net_connections("udp" if address.is_datagram else "tcp")
            if each.laddr and each.laddr.port == address.port and not each.raddr
            if _reaches(host, _plain(each.laddr.ip))
        }
        if not owners:
            return Peer.NOBODY
        return Peer.SAFE if owners <= self._processes() else Peer.LOCAL

    def _processes(self) -> set[int]:
        return {child.pid for child in psutil.Process(self.parent).children(recursive=True)}


_Host = ipaddress.IPv4Address | ipaddress.IPv6Address


def _plain(host: str) -> _Host:
    parsed = ipaddress.ip_address(host.partition("%")[0])
    return getattr(parsed, "ipv4_mapped", None) or parsed


def _reaches(host: _Host, bound: _Host) -> bool:
    if bound.is_unspecified:
        return bound.version >= host.version  # A socket of IPv6 takes IPv4 too.
    return host == bound or (host.is_unspecified and bound.is_loopback)


def _is_local(host: _Host) -> bool:
    if host.is_loopback or host.is_unspecified:
        return True
    interfaces = psutil.net_if_addrs().values()
    families = socket.AF_INET, socket.AF_INET6
    return any(_plain(a.address) == host for on in interfaces for a in on if a.family in families)


def _name_servers() -> Iterator[_Host]:
    yield _plain("127.0.0.1")  # The C library's default.
    with suppress(OSError), open("/etc/resolv.conf", errors="replace") as settings:
        for key, value, *_ in (words for line in settings if len(words := line.split()) > 1):
            with suppress(ValueError):
                yield from [_plain(value)] if key == "nameserver" else []


def _bound_name(name: str, pid: int) -> str:
    """The kernel lists a path as it was given."""
    if name.startswith("@"):
        return name
    with suppress(OSError):
        root, folder = (os.readlink(f"/proc/{pid}/{link}") for link in ("root", "cwd"))
        return os.path.realpath(os.path.join(folder.removeprefix(root.rstrip("/")) or "/", name))
    return ""
