"""Comparison with a reference on the host, and its tolerance. It knows no parallelism by name."""
