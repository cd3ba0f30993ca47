"""What a rank sees of the others: `World`, and the record of the collectives that it issues."""

from shardcheck.world.trace import Trace, record_collectives
from shardcheck.world.world import World

__all__ = ["Trace", "World", "record_collectives"]
