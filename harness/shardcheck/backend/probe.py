"""Ask one backend about this machine. Runs in a throwaway process, which a vendor may end."""

import traceback
from dataclasses import replace

import torch

from shardcheck.backend.interface import Backend, Unavailable
from shardcheck.backend.registry import create
from shardcheck.protocol.capabilities import SHARED
from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.messages import BackendInfo


def main(endpoints: Endpoints, name: str, named: bool) -> None:
    info = BackendInfo(name, versions={"torch": str(torch.__version__)})
    backend = None
    try:
        backend = create(name)
        info.simulated = backend.simulated
        if named or not backend.simulated:
            _describe(backend, info)
        if not (named or backend.simulated) and backend.can_share():
            info.shared = replace(info, name=f"{name}:{SHARED}")
            _describe(create(info.shared.name), info.shared)
    except Unavailable as reason:
        info.problem = "; ".join(filter(None, [str(reason), backend.hint if backend else ""]))
    except BaseException as error:
        cause = error.__cause__ or error
        info.problem = f"loading it raised {traceback.format_exception_only(cause)[-1].strip()}"
        info.broken = True
    for each in filter(None, (info, info.shared)):
        each.device_type = getattr(backend, "device_type", "")
        each.collectives = getattr(backend, "collectives", "")
    endpoints.channel.send(info)


def _describe(backend: Backend, info: BackendInfo) -> None:
    backend.load()
    backend.require()
    info.devices = backend.device_count()
    info.shares_devices = backend.shares_devices()
    info.sizes = list(sizes) if (sizes := backend.sizes()) else None
    info.device_name = backend.device_name()
    info.device_memory = backend.device_memory()
    info.lacks = backend.missing()
    info.versions |= backend.versions()
    info.expectations = str(backend.expectations) if backend.expectations else None
