"""Take a device and join the process group, in the order that vendors require."""

import os
import socket
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardcheck.backend.registry import create
from shardcheck.protocol.messages import RankSpec
from shardcheck.world import World
from shardcheck.world.exchange import Exchange

PLACE_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_NEVER = timedelta(days=1)  # The controller keeps the time, and can explain a hang.
_served: list[dist.Store] = []


def take_device(spec: RankSpec, folder: str, binds: bool = True) -> tuple[World, dist.Store]:
    """Gives this rank its device, with no process group.

    Unless it `binds`, the user's code chooses the card.
    """
    place = spec.rank, spec.size, spec.local_rank, spec.local_size
    os.environ.update(zip(PLACE_VARIABLES, map(str, place), strict=True))
    os.environ.pop("TORCHELASTIC_RUN_ID", None)  # A pytest that a test starts is not torchrun's.
    if spec.local_size == spec.size:
        loopback = "lo" if sys.platform == "linux" else "lo0"
        os.environ.update({f"{name}_SOCKET_IFNAME": loopback for name in ("GLOO", "NCCL", "TP")})
    backend = create(spec.backend)
    index = backend.select(spec.devices, spec.local_rank)
    backend.load()
    device = backend.bind(index) if binds else backend.unbound(index)
    if binds:
        torch.empty(1, device=device)  # Or the first mesh would choose a device itself.

    store = _connect(spec, folder)
    exchange = Exchange(store, spec.rank, range(spec.size))
    return World(spec.rank, spec.size, spec.local_rank, device, backend, exchange), store


def join(spec: RankSpec, folder: str) -> tuple[World, dist.Store]:
    world, store = take_device(spec, folder)
    backend = world.backend
    if spec.init_group:
        options = {"timeout": _NEVER, **backend.group_options()}
        dist.init_process_group(
            backend.group_backend(), store=store, rank=spec.rank, world_size=spec.size, **options
        )
        if backend.collectives != "gloo":  # Most libraries connect at their first collective.
            dist.all_reduce(torch.ones(1, device=world.device))
            backend.synchronize()
    else:
        offer_rendezvous(spec, store)
    return world, store


def _connect(spec: RankSpec, folder: str) -> dist.Store:
    if spec.store:
        shared = dist.TCPStore(spec.store.host, spec.store.port, timeout=_NEVER)
        return dist.PrefixStore(spec.store.prefix, shared)
    store = dist.FileStore(os.path.join(folder, "store"), -1)
    store.set_timeout(_NEVER)
    return store


def offer_rendezvous(spec: RankSpec, store: dist.Store) -> None:
    """Serve `env://` as torchrun's agent does, so the port is never contested or public."""
    if spec.rank == 0:
        family = socket.AF_INET6 if ":" in spec.address else socket.AF_INET
        listener = socket.create_server((spec.address, 0), family=family)
        port = listener.getsockname()[1]
        options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        _served.append(dist.TCPStore(spec.address, port, is_master=True, **options))
        store.set("port", str(port))
    os.environ.update(
        MASTER_ADDR=spec.address,
        MASTER_PORT=store.get("port").decode(),
        TORCHELASTIC_USE_AGENT_STORE="True",
        TORCHELASTIC_RESTART_COUNT="0",
    )
