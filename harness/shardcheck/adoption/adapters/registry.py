"""The adapters. The first that recognises a class takes it."""

from shardcheck.adoption.adapters.adapter import Adapter
from shardcheck.adoption.adapters.deepspeed import DeepSpeed
from shardcheck.adoption.adapters.pytorch.cases import SingleProcess
from shardcheck.adoption.adapters.pytorch.continuous import MultiProcContinuous
from shardcheck.adoption.adapters.pytorch.processes import MultiProcess
from shardcheck.adoption.adapters.pytorch.threads import MultiThreaded

ADAPTERS: tuple[type[Adapter], ...] = (
    MultiProcess,
    MultiProcContinuous,
    MultiThreaded,
    SingleProcess,
    DeepSpeed,
)


def adapter_for(cls: type | None) -> type[Adapter] | None:
    return next((adapter for adapter in ADAPTERS if cls and adapter.recognises(cls)), None)
