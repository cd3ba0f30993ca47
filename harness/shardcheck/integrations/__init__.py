"""All that shardcheck knows of other libraries, one module for each.

Importing this imports neither torch nor any of those libraries, as a script must get to them first.
"""

from shardcheck.integrations.accelerate import Accelerate
from shardcheck.integrations.deepspeed import DeepSpeed
from shardcheck.integrations.interface import Integration
from shardcheck.integrations.lightning import Lightning
from shardcheck.integrations.megatron import Megatron
from shardcheck.integrations.transformers import Transformers

INTEGRATIONS: tuple[Integration, ...] = (
    Accelerate(),
    Lightning(),
    Megatron(),
    DeepSpeed(),
    Transformers(),
)
