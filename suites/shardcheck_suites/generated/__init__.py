"""Drawn models, wrappings and call sequences, each held to the oracle."""
