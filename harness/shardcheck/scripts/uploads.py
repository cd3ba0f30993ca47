"""A check leaves no trace on other machines: no tracker gets its runs, and no store its files."""

import http.client
import re
from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.scripts.reporter import Reporter
from shardcheck.world.journal import caller

_UPLOAD = re.compile(
    r"(PUT|PATCH|DELETE) (?!\S*/api/token)"  # That one only fetches AWS's credentials.
    r"|POST \S*(/(commit|upload|repos/(create|delete|move))\b|\?(uploads|delete)\b)"
)
"""Requests that write to S3, Google's and Azure's storage, or the Hugging Face Hub."""


def keep_trackers_away() -> None:
    """Variables switch them off. These calls would override those."""

    def wandb(module: Any) -> None:
        patches.wrap(
            Reason.UPLOADS,
            module,
            "init",
            lambda init, *args, **options: init(*args, **options | {"mode": "disabled"}),
        )

    def mlflow(module: Any) -> None:
        patches.wrap(Reason.UPLOADS, module, "set_tracking_uri", lambda *_, **__: None)

    for adapt in (wandb, mlflow):
        register_post_import_hook(adapt, adapt.__name__)


def refuse_uploads(reporter: Reporter) -> None:
    """A checkpoint of a few steps could replace the real one in a bucket or on a hub."""

    def check(method: object, url: object) -> None:
        if _UPLOAD.match(f"{str(method).upper()} {url}"):
            what = f"{method} {str(url).partition('?')[0]}, at {caller()}"
            reporter.refuse(
                f"the script was stopped before it uploaded ({what}). Switch its uploads off, or "
                "pass --allow-writes."
            )
            raise PermissionError(f"shardcheck refused {what}")

    def put_request(
        original: Callable[..., Any], own: Any, method: str, url: str, *args: Any, **options: Any
    ) -> Any:
        check(method, url)
        return original(own, method, url, *args, **options)

    def send(
        original: Callable[..., Any], own: Any, request: Any, *args: Any, **options: Any
    ) -> Any:
        check(request.method, request.url)
        return original(own, request, *args, **options)

    def httpx(module: Any) -> None:
        for client in (module.Client, module.AsyncClient):
            patches.wrap(Reason.UPLOADS, client, "send", send)

    def aiohttp(module: Any) -> None:
        patches.wrap(Reason.UPLOADS, module.ClientRequest, "__init__", put_request)

    patches.wrap(Reason.UPLOADS, http.client.HTTPConnection, "putrequest", put_request)
    for name, adapt in {"httpx": httpx, "httpx2": httpx, "aiohttp": aiohttp}.items():
        register_post_import_hook(adapt, name)
