"""The primitives that FSDP2 relies on, against values computed on the host."""
