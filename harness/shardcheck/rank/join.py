"""Take a device and join the process group, in the order that vendors require."""

import os
import socket
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardcheck.backend.registry import create
from shardcheck.exchange import Exchange
from shardcheck.protocol import Seat
from shardcheck.world import World

_NEVER = timedelta(days=1)  # pytest keeps the time, and can explain a hang.
_served: list[dist.Store] = []


def join(seat: Seat, folder: str) -> tuple[World, dist.Store]:
    os.environ.update(
        RANK=str(seat.rank),
        WORLD_SIZE=str(seat.size),
        LOCAL_RANK=str(seat.local_rank),
        LOCAL_WORLD_SIZE=str(seat.local_size),
    )
    os.environ.pop("TORCHELASTIC_RUN_ID", None)  # A pytest that a test starts is not torchrun's.
    if seat.local_size == seat.size:
        loopback = "lo" if sys.platform == "linux" else "lo0"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    backend = create(seat.backend)
    index = backend.select(seat.devices, seat.local_rank)
    backend.load()
    device = backend.bind(index)
    torch.empty(1, device=device)  # Or the first mesh would choose a device itself.

    store = _connect(seat, folder)
    if seat.init_group:
        options = {"timeout": _NEVER, **backend.group_options()}
        dist.init_process_group(
            backend.group_backend(), store=store, rank=seat.rank, world_size=seat.size, **options
        )
        if backend.collectives != "gloo":  # Most libraries connect at their first collective.
            dist.all_reduce(torch.ones(1, device=device))
            backend.synchronize()
    else:
        _offer_rendezvous(seat, store)
    exchange = Exchange(store, seat.rank, seat.size)
    return World(seat.rank, seat.size, seat.local_rank, device, backend, exchange), store


def _connect(seat: Seat, folder: str) -> dist.Store:
    if seat.store:
        host, port, prefix = seat.store
        return dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=_NEVER))
    store = dist.FileStore(os.path.join(folder, "store"), -1)
    store.set_timeout(_NEVER)
    return store


def _offer_rendezvous(seat: Seat, store: dist.Store) -> None:
    """Serve `env://` as torchrun's agent does, so the port is never contested or public."""
    if seat.rank == 0:
        family = socket.AF_INET6 if ":" in seat.address else socket.AF_INET
        listener = socket.create_server((seat.address, 0), family=family)
        port = listener.getsockname()[1]
        options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        _served.append(dist.TCPStore(seat.address, port, is_master=True, **options))
        store.set("port", str(port))
    os.environ.update(
        MASTER_ADDR=seat.address,
        MASTER_PORT=store.get("port").decode(),
        TORCHELASTIC_USE_AGENT_STORE="True",
        TORCHELASTIC_RESTART_COUNT="0",
    )
