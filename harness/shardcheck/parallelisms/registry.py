"""The parallelisms that have a module here."""

from shardcheck.parallelisms.ddp import Ddp
from shardcheck.parallelisms.fsdp1 import Fsdp1
from shardcheck.parallelisms.fsdp2.units import Fsdp2
from shardcheck.parallelisms.parallelism import Parallelism, ShardedModel
from shardcheck.parallelisms.pipeline import Pipeline
from shardcheck.parallelisms.tensor import TensorParallel


def find_parallelisms(subject: ShardedModel) -> list[Parallelism]:
    return list(
        filter(None, (kind(subject) for kind in (Fsdp2, Fsdp1, Ddp, TensorParallel, Pipeline)))
    )
