"""FSDP2: `fully_shard`."""
