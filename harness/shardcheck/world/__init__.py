"""What a rank sees of the others: `World`, and the record of the collectives that it issues."""

from shardcheck.world.trace import Trace, record_collectives
from shardcheck.world.world import World, as_one_process, mesh_sizes

__all__ = ["Trace", "World", "as_one_process", "mesh_sizes", "record_collectives"]
