"""Lets Python's HTTP clients download, and stops any other connection of Python's at its line."""

import http.client
import os
import re
import socket
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from shardcheck.compat import patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason
from shardcheck.protection import guard, refusals
from shardcheck.protection.endpoints import Address, Job, Peer
from shardcheck.protection.refusals import Harm
from shardcheck.protection.settings import Settings

_ONLY_READS = re.compile(
    r"(GET|HEAD) .*"
    # The Hugging Face Hub lists files.
    r"|POST [^/]*(/(.*/)?api/(models|datasets|spaces|buckets)/.+)?/paths-info(/[^/]+)?"
    # AWS, Google and Azure hand out a token.
    r"|PUT [^/]*/latest/api/token"
    r"|POST sts(\.[\w-]+)?\.amazonaws\.com/"
    r"|POST (oauth2|sts|www)\.googleapis\.com/(v1/|oauth2/v4/)?token"
    r"|POST iamcredentials\.googleapis\.com/.*:generateAccessToken"
    r"|POST login\.microsoftonline\.com/[^/]+/oauth2/(v2\.0/)?token"
)
"""Matches a request's method, host and path."""
_VISIBLE_CLIENTS = {
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_ENABLE_HF_TRANSFER": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}
"""The variables that keep libraries from downloading through Rust or gRPC.

We could not see the requests that they make in that way.
"""
_SENDING = frozenset(("socket.connect", "socket.sendto", "socket.sendmsg"))
_in_a_download = ContextVar("in_a_download", default=False)
_wrap = partial(patches.wrap, Reason.UPLOADS)


def allow_only_downloads(settings: Settings) -> None:
    os.environ.update(_VISIBLE_CLIENTS)
    rules = _Rules(settings)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _SENDING and arguments[1] is not None:
            rules.check_socket(arguments[0], arguments[1], connects=event == "socket.connect")

    sys.addaudithook(audit)
    register_post_import_hook(rules.see_urllib3, "urllib3")
    register_post_import_hook(rules.see_aiohttp, "aiohttp")
    for name in ("httpx", "httpx2"):
        register_post_import_hook(rules.see_httpx, name)
    register_post_import_hook(_keep_boto3_in_python, "boto3.s3.transfer")
    rules.see_http_client()


@contextmanager
def _downloading(is_so: bool) -> Iterator[None]:
    token = _in_a_download.set(is_so)
    try:
        yield
    finally:
        _in_a_download.reset(token)


class _Rules:
    """Checks each request before its client connects, and each socket before it sends."""

    def __init__(self, settings: Settings) -> None:
        self._refuse = partial(refusals.stop_here, settings)
        self._job = Job(settings.parent, settings.store_port)
        self._mute: weakref.WeakKeyDictionary[socket.socket, Address] | None = None

    def check_socket(self, sender: socket.socket, target: Any, connects: bool) -> None:
        if connects and _in_a_download.get():
            return guard.vouch()
        for address in _addresses(sender.family, sender.type, target)[:1]:
            peer = self._job.peer_at(address)
            if connects and peer is Peer.REMOTE and address.is_datagram:
                self._keep_mute(sender, address)
            elif peer in (Peer.LOCAL, Peer.REMOTE):
                self._refuse(Harm.CONNECTION, str(address))

    def _keep_mute(self, sender: socket.socket, address: Address) -> None:
        """Scripts connect such a socket to learn their own address. That sends nothing."""

        def send(original: Callable[..., int], own: socket.socket, *arguments: Any) -> int:
            if self._mute and own in self._mute:
                self._refuse(Harm.CONNECTION, str(self._mute[own]))
            return original(own, *arguments)

        if self._mute is None:
            self._mute = weakref.WeakKeyDictionary()
            for name in ("send", "sendall"):
                _wrap(socket.socket, name, send)
        self._mute[sender] = address
        with suppress(OSError):  # It complains of having no peer yet, and obeys.
            sender.shutdown(socket.SHUT_WR)
        guard.vouch()

    def _check(
        self, method: str, host: str, port: int, url: str, headers: Mapping[str, str] | None = None
    ) -> bool:
        """Returns whether it is a download. Any other request may go only to the job itself."""
        parts, method = urlsplit(url), method.upper()
        request = f"{method} {parts.hostname or host}{parts.path or '/'}"
        if _ONLY_READS.fullmatch(request) and "Upgrade" not in (headers or ()):
            return True
        addresses = _addresses(socket.AF_UNSPEC, socket.SOCK_STREAM, (host, port))
        peers = {self._job.peer_at(address) for address in addresses}
        if not peers or peers & {Peer.LOCAL, Peer.REMOTE}:
            self._refuse(Harm.UPLOAD, request)
        return False

    def see_http_client(self) -> None:
        """urllib and httplib2 use it. It sends nothing before `putrequest`."""

        def put_request(
            original: Callable[..., None],
            own: Any,
            method: str,
            url: str,
            *args: Any,
            **options: Any,
        ) -> None:
            if not _in_a_download.get():
                self._check(method, own.host, own.port, url)
            original(own, method, url, *args, **options)

        def connect(original: Callable[..., None], own: Any) -> None:
            with _downloading(True):
                original(own)

        _wrap(http.client.HTTPConnection, "putrequest", put_request)
        _wrap(http.client.HTTPConnection, "connect", connect)

    def see_urllib3(self, module: Any) -> None:
        """requests and boto3 use it."""

        def urlopen(
            original: Callable[..., Any],
            own: Any,
            method: str,
            url: str,
            *args: Any,
            **options: Any,
        ) -> Any:
            port = own.port or own.ConnectionCls.default_port
            with _downloading(self._check(method, own.host, port, url)):
                return original(own, method, url, *args, **options)

        _wrap(module.HTTPConnectionPool, "urlopen", urlopen)

    def see_httpx(self, module: Any) -> None:
        def check(request: Any) -> bool:
            url = request.url
            port = url.port or socket.getservbyname(url.scheme.replace("ws", "http"))
            return self._check(request.method, url.host, port, url.path, request.headers)

        def handle(original: Callable[..., Any], own: Any, request: Any) -> Any:
            with _downloading(check(request)):
                return original(own, request)

        async def handle_async(original: Callable[..., Any], own: Any, request: Any) -> Any:
            with _downloading(check(request)):
                return await original(own, request)

        _wrap(module.HTTPTransport, "handle_request", handle)
        _wrap(module.AsyncHTTPTransport, "handle_async_request", handle_async)

    def see_aiohttp(self, module: Any) -> None:
        """fsspec's file systems use it. Each request passes here, even on an old socket."""

        async def connect(
            original: Callable[..., Any], own: Any, request: Any, *args: Any, **options: Any
        ) -> Any:
            url = request.url
            what = request.method, url.host, url.port, url.raw_path, request.headers
            with _downloading(self._check(*what)):
                return await original(own, request, *args, **options)

        _wrap(module.BaseConnector, "connect", connect)


def _keep_boto3_in_python(module: Any) -> None:
    """Keeps boto3 from switching to its C client, as it would on AWS's large machines."""
    if getattr(module, "HAS_CRT", False):
        patches.replace(Reason.UPLOADS, module.awscrt.s3, "is_optimized_for_system", lambda: False)


def _addresses(family: int, kind: int, target: Any) -> list[Address]:
    """Empty if the target has none."""
    if family == socket.AF_UNIX:
        name = os.fsdecode(target)
        return [Address(family, name if name.startswith("\0") else os.path.realpath(name))]
    if family not in (socket.AF_UNSPEC, socket.AF_INET, socket.AF_INET6):
        return [Address(family, str(target))]
    host = {"": None, "<broadcast>": "255.255.255.255"}.get(target[0], target[0])
    with suppress(socket.gaierror):
        is_datagram = kind == socket.SOCK_DGRAM
        found = socket.getaddrinfo(host, target[1], family)
        return [Address(each[0], str(each[4][0]), target[1], is_datagram) for each in found]
    return []
