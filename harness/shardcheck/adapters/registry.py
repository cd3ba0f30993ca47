"""The adapters. The first that recognises a class takes it."""

from shardcheck.adapters.adapter import Adapter
from shardcheck.adapters.deepspeed import DeepSpeed
from shardcheck.adapters.pytorch.cases import Cases
from shardcheck.adapters.pytorch.continuous import Continuous
from shardcheck.adapters.pytorch.processes import Processes
from shardcheck.adapters.pytorch.threads import Threads

ADAPTERS: tuple[type[Adapter], ...] = (Processes, Continuous, Threads, Cases, DeepSpeed)


def adapter_for(cls: type | None) -> type[Adapter] | None:
    return next((adapter for adapter in ADAPTERS if cls and adapter.recognises(cls)), None)
