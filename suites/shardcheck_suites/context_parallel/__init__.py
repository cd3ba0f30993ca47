"""Sequences and experts that are split among ranks."""
