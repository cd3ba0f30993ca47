"""This machine's part in a job, as torchrun's command line describes it.

The parser, the rendezvous and the logs are torch's own. The ranks are children of our fork server.
"""

import argparse
import os
import socket
import sys
import uuid
from contextlib import ExitStack
from datetime import timedelta
from string import Template
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.tail_log import TailLog
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.run import config_from_args

from shardcheck.launch.torchrun import Torchrun, TorchrunError
from shardcheck.protocol.messages import Inheritance, Start, StoreAddress

_LOOPBACK = "127.0.0.1"


class Node(ExitStack):
    """Closing it ends the copying of logs to the terminal."""

    def __init__(self, options: argparse.Namespace, streams: list[int | str]) -> None:
        """`streams` are the ranks' standard ones, unless the options redirect them."""
        super().__init__()
        self._port, self._streams, self._attempt = options.master_port, streams, ""
        if options.standalone:
            options.rdzv_backend, options.rdzv_endpoint, self._port = "c10d", "localhost:0", None
        is_static = options.rdzv_backend == "static" and not (options.rdzv_endpoint or self._port)
        if options.standalone or (is_static and options.nnodes in ("1", "1:1")):  # As in torchrun.
            options.rdzv_id = str(uuid.uuid4())
        options.master_port = options.master_port or 29500
        try:
            self.config = config_from_args(options)[0]
        except (AssertionError, ValueError, NotADirectoryError) as error:
            raise TorchrunError(str(error) or "torchrun would refuse these options") from None
        self.local_size = self.size = self.config.nproc_per_node
        self.rank, self.nodes, self._first_rank = 0, 1, 0
        self._met: StoreAddress | None = None
        self.address = _LOOPBACK

    def meet(self) -> Torchrun | None:
        """The other nodes, if the job has any."""
        config = self.config
        if config.max_nodes == 1:
            return None
        place = config.rdzv_backend, config.rdzv_endpoint, config.run_id
        nodes, local = (config.min_nodes, config.max_nodes), config.local_addr
        try:
            parameters = RendezvousParameters(*place, *nodes, local, **config.rdzv_configs)
            self._handler = get_rendezvous_handler(parameters)
            met = self._handler.next_rendezvous()
            met.store.set(f"shardcheck/size/{met.rank}", str(self.local_size))
            sizes = [int(met.store.get(f"shardcheck/size/{n}")) for n in range(met.world_size)]
        except Exception as error:
            raise TorchrunError(f"the nodes did not meet: {error}") from None
        assert met.bootstrap_store_info
        self.rank, self.nodes = met.rank, met.world_size
        self.size, self._first_rank = sum(sizes), sum(sizes[: met.rank])
        self.address, port = (
            met.bootstrap_store_info.master_addr,
            met.bootstrap_store_info.master_port,
        )
        self._met = StoreAddress(self.address, port, "0")
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(self._handler.use_agent_store)
        return Torchrun(self.rank, self.nodes, 0, self.local_size, self.address, port)

    def store(self, attempt: int) -> StoreAddress:
        """Returns the address of the store for `env://`.

        Each start of the ranks needs an empty one.
        """
        met, self._met, self._store = self._met, None, None
        if met:
            return met
        host = _LOOPBACK if self.nodes == 1 else ""
        try:
            listener = socket.create_server((host, self._port or 0 if self.nodes == 1 else 0))
        except OSError as error:
            raise TorchrunError(
                f"--master-port {self._port}: {os.strerror(error.errno or 0)}"
            ) from None
        port = listener.getsockname()[1]
        options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        self._store = dist.TCPStore(self.address, port, None, True, timedelta(days=1), **options)
        return StoreAddress(self.address, port, str(attempt))

    def inheritance(self, start: Start) -> Inheritance:
        spec, config = start.arguments[0], self.config
        variables = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), spec.rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), spec.size),
            "LOCAL_RANK": spec.local_rank,
            "LOCAL_WORLD_SIZE": spec.local_size,
            "GROUP_RANK": self.rank
            or spec.rank // spec.local_size,  # A dry run has all nodes here.
            "GROUP_WORLD_SIZE": self.nodes if self.nodes > 1 else spec.size // spec.local_size,
            "ROLE_NAME": config.role,
            "MASTER_ADDR": spec.store.host,
            "MASTER_PORT": spec.store.port,
            "TORCHELASTIC_RESTART_COUNT": spec.store.prefix,
            "TORCHELASTIC_MAX_RESTARTS": config.max_restarts,
            "TORCHELASTIC_RUN_ID": config.run_id,
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        own = {name: str(value) for name, value in variables.items()}
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        if self.nodes == 1:
            defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        if spec.local_size > 1:
            defaults["OMP_NUM_THREADS"] = "1"
        if self._attempt != spec.store.prefix:
            self._attempt = spec.store.prefix
            self._open_logs(own)
        local = spec.local_rank % self.local_size
        own["TORCHELASTIC_ERROR_FILE"] = self._logs.error_files[local]
        redirected = "", self._logs.stdouts[local], self._logs.stderrs[local]
        streams = [path or usual for path, usual in zip(redirected, self._streams, strict=False)]
        return Inheritance(defaults | dict(os.environ) | own, os.getcwd(), sys.path, streams)

    def _open_logs(self, variables: dict[str, str]) -> None:
        self.close()
        config, ranks = self.config, range(self.local_size)
        assert config.logs_specs
        self._logs = logs = config.logs_specs.reify({rank: dict(variables) for rank in ranks})
        prefixes = {
            rank: Template(template).safe_substitute(
                role_name=config.role, rank=self._first_rank + rank, local_rank=rank
            )
            for rank in ranks
            if (template := config.log_line_prefix_template)
        }
        for name, files in (("stdout", logs.tee_stdouts), ("stderr", logs.tee_stderrs)):
            self.callback(TailLog(config.role, files, getattr(sys, name), prefixes).start().stop)
            if words := getattr(config, f"duplicate_{name}_filters", None):
                copy = self.enter_context(open(getattr(logs, f"filtered_{name}"), "w", 1))  # noqa: SIM115
                only = {"log_line_filter": lambda line, words=words: any(w in line for w in words)}
                self.callback(TailLog(config.role, files, copy, prefixes, **only).start().stop)  # type: ignore[arg-type]
