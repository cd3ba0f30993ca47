"""Run one pytest function on several ranks of any device, and hold FSDP2 to a host reference.

PYTEST_DONT_REWRITE: a rank imports this before its pytest starts.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardcheck.backend.accelerator import Accelerator
    from shardcheck.backend.capabilities import CAPABILITIES
    from shardcheck.backend.interface import Backend, Operation, Unavailable
    from shardcheck.oracle.compare import ParityError, assert_gradients_match, assert_matches
    from shardcheck.oracle.parity import check_parity
    from shardcheck.spec import on_rank
    from shardcheck.trace import record_collectives
    from shardcheck.world import World

__all__ = [
    "CAPABILITIES",
    "Accelerator",
    "Backend",
    "Operation",
    "ParityError",
    "Unavailable",
    "World",
    "assert_gradients_match",
    "assert_matches",
    "check_parity",
    "on_rank",
    "record_collectives",
]

# pytest rewrites a plugin's asserts. We need none of that, and where it cannot keep its bytecode,
# it would compile all our modules at every run.
for _finder in sys.meta_path:
    getattr(_finder, "_must_rewrite", set()).discard(__name__)

# pytest imports this package in every project, so nothing here may import torch until it is used.
_HOMES = {
    "CAPABILITIES": "backend.capabilities",
    "Accelerator": "backend.accelerator",
    "Backend": "backend.interface",
    "Operation": "backend.interface",
    "ParityError": "oracle.compare",
    "Unavailable": "backend.interface",
    "World": "world",
    "assert_gradients_match": "oracle.compare",
    "assert_matches": "oracle.compare",
    "check_parity": "oracle.parity",
    "on_rank": "spec",
    "record_collectives": "trace",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardcheck' has no attribute {name!r}")
    return getattr(import_module(f"shardcheck.{_HOMES[name]}"), name)
