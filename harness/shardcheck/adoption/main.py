"""The life of a rank that runs adopted tests."""

import os
import random
import socket
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from functools import partial

import numpy
import psutil
import torch
import torch.distributed as dist

from shardcheck.adoption.adapters.adapter import patch
from shardcheck.adoption.children.log import Log
from shardcheck.adoption.children.main import follow_children
from shardcheck.adoption.harness_session import HarnessSession
from shardcheck.adoption.plain_session import PlainSession, TorchrunSession
from shardcheck.adoption.session import AdoptingSession
from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.children import ChildSettings
from shardcheck.protocol.messages import AdoptionSpec, RankSpec, SessionSpec
from shardcheck.rank import main as rank
from shardcheck.rank.join import PLACE_VARIABLES, offer_rendezvous, take_device
from shardcheck.translation import Devices, translate
from shardcheck.world import World

_SESSIONS = {"harness": HarnessSession, "plain": PlainSession, "torchrun": TorchrunSession}


def main(
    endpoints: Endpoints, spec: RankSpec, session: SessionSpec, adoption: AdoptionSpec
) -> None:
    kind = adoption.kind

    def start() -> tuple[World, dist.Store]:
        inherited = {name: os.environ[name] for name in PLACE_VARIABLES if name in os.environ}
        world, store = take_device(spec, endpoints.folder, binds=kind == "harness")
        if kind == "torchrun":
            offer_rendezvous(spec, store)
            os.environ.update(_more_of_torchruns(spec))
        else:  # A test's children have only what it gives them.
            for name in PLACE_VARIABLES:
                del os.environ[name]
            os.environ.update(inherited)
        if kind == "harness":  # A rank that is killed removes no file of its own.
            tempfile.tempdir = endpoints.folder
        else:  # Forks would share them, and new processes do not.
            torch.default_generator.seed()
            numpy.random.seed()
        if spec.local_size < spec.size:
            _share_file_stores(store)
        return world, store

    def new_session(world: World, *arguments: object) -> AdoptingSession:
        count, visible = (
            max(adoption.device_count, world.size),
            os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        translate(devices := Devices(world.backend, world.device, count, adoption.card))
        ports = _free_ports_for_those_taken() if world.size == 1 else {}
        log = Log(
            ChildSettings(endpoints.folder, spec.backend, count, adoption.card, visible, ports)
        )
        follow_children(log)
        return _SESSIONS[kind](devices, log, endpoints, world, *arguments)

    rank.serve(endpoints, session, start, new_session)


def _more_of_torchruns(spec: RankSpec) -> dict[str, str]:
    return {
        "GROUP_RANK": str(spec.rank // spec.local_size),
        "GROUP_WORLD_SIZE": str(spec.size // spec.local_size),
        "ROLE_RANK": str(spec.rank),
        "ROLE_WORLD_SIZE": str(spec.size),
        "TORCHELASTIC_RUN_ID": "none",
    }


def _free_ports_for_those_taken() -> dict[str, int]:
    """A conftest file that starts a group on a fixed port has done so in pytest's own process."""
    ports = {}
    with suppress(psutil.AccessDenied):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr:
                ports[str(each.laddr.port)] = _free_port()
    return ports


def _free_port() -> int:
    """Below those that the system gives to connections, so that it stays free."""
    while True:
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", random.randrange(15000, 29000))) as free,
        ):
            return int(free.getsockname()[1])


def _share_file_stores(store: dist.Store) -> None:
    """Harnesses meet through a temporary file, which another machine cannot see."""

    def file_store(store: dist.Store, file_name: str, world_size: int = -1) -> dist.Store:
        uses[file_name] += 1
        return dist.PrefixStore(f"{file_name}/{uses[file_name]}", store)

    uses: Counter[str] = Counter()
    for module in (dist, sys.modules["torch.distributed.rendezvous"]):
        patch(module, FileStore=partial(file_store, store))
