"""Collectives of any size on data that shows a misplaced chunk, and `shardcheck bench` on those."""
