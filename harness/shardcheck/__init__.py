"""Run one pytest function on several ranks of any device, and check sharded training.

PYTEST_DONT_REWRITE: a rank imports this before its pytest starts.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardcheck.backend.accelerator import Accelerator
    from shardcheck.backend.interface import Backend, Operation, Unavailable
    from shardcheck.oracle.tensors import (
        NotChecked,
        ParityError,
        assert_gradients_match,
        assert_matches,
    )
    from shardcheck.parity.check_parity import check_parity
    from shardcheck.parity.check_resume import check_resume
    from shardcheck.protocol.capabilities import CAPABILITIES
    from shardcheck.protocol.role import on_rank
    from shardcheck.world import World, record_collectives

__all__ = [
    "CAPABILITIES",
    "Accelerator",
    "Backend",
    "NotChecked",
    "Operation",
    "ParityError",
    "Unavailable",
    "World",
    "assert_gradients_match",
    "assert_matches",
    "check_parity",
    "check_resume",
    "on_rank",
    "record_collectives",
]

# pytest imports this package in every project, so nothing here may import torch until it is used.
_HOMES = {
    "CAPABILITIES": "protocol.capabilities",
    "Accelerator": "backend.accelerator",
    "Backend": "backend.interface",
    "NotChecked": "oracle.tensors",
    "Operation": "backend.interface",
    "ParityError": "oracle.tensors",
    "Unavailable": "backend.interface",
    "World": "world",
    "assert_gradients_match": "oracle.tensors",
    "assert_matches": "oracle.tensors",
    "check_parity": "parity.check_parity",
    "check_resume": "parity.check_resume",
    "on_rank": "protocol.role",
    "record_collectives": "world",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardcheck' has no attribute {name!r}")
    return getattr(import_module(f"shardcheck.{_HOMES[name]}"), name)
