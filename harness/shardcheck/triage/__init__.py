"""Finds the first operator or collective that is wrong on a device, and writes its reproduction."""
