"""The host reference that sharded training is held to."""
