"""Runs tests that were written for other harnesses, on our ranks."""
