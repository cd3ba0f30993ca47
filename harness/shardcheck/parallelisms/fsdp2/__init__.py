"""FSDP2, that is `fully_shard`."""
