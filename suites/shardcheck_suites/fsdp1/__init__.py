"""The faults that FSDP1 shares with FSDP2."""
