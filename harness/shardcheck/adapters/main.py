"""The life of a rank that runs adopted tests."""

import os
import sys
import tempfile
from collections import Counter
from functools import partial

import torch.distributed as dist

from shardcheck.adapters.adapter import patch
from shardcheck.adapters.launcher import Launcher
from shardcheck.adapters.session import AdoptedSession
from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.messages import RankSpec, SessionSpec
from shardcheck.rank import main as rank
from shardcheck.rank.join import PLACE_VARIABLES, take_device
from shardcheck.translation import Devices, translate
from shardcheck.world import World


def main(endpoints: Endpoints, spec: RankSpec, session: SessionSpec, device_count: int) -> None:
    def start() -> tuple[World, dist.Store]:
        inherited = {name: os.environ[name] for name in PLACE_VARIABLES if name in os.environ}
        world, store = take_device(spec, endpoints.folder)
        for name in PLACE_VARIABLES:  # A harness's children have only what it gives them.
            del os.environ[name]
        os.environ.update(inherited)
        tempfile.tempdir = endpoints.folder  # A rank that is killed removes no file of its own.
        if spec.local_size < spec.size:
            _share_file_stores(store)
        return world, store

    def new_session(world: World, *arguments: object) -> AdoptedSession:
        devices = Devices(world.backend, world.device, max(device_count, world.size))
        translate(devices)
        return AdoptedSession(
            Launcher(world, devices, endpoints.channel), endpoints, world, *arguments
        )

    rank.serve(endpoints, session, start, new_session)


def _share_file_stores(store: dist.Store) -> None:
    """Harnesses meet through a temporary file, which another machine cannot see."""

    def file_store(store: dist.Store, file_name: str, world_size: int = -1) -> dist.Store:
        uses[file_name] += 1
        return dist.PrefixStore(f"{file_name}/{uses[file_name]}", store)

    uses: Counter[str] = Counter()
    for module in (dist, sys.modules["torch.distributed.rendezvous"]):
        patch(module, FileStore=partial(file_store, store))
