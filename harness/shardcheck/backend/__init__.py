"""Devices and their collective libraries: the interface, the registry and the probe."""
