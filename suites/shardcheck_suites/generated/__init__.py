"""Drawn models, wrappings and call sequences, each compared with the unsharded model."""
