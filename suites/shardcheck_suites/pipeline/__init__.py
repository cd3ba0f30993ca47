"""Every pipeline schedule, alone and with FSDP2."""
