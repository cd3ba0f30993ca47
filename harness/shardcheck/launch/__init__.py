"""Starts, watches and ends ranks, with no pytest: the fork server, pools, leases and torchrun."""
