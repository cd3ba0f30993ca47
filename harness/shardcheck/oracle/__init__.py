"""Judges a training step against a reference. It knows no parallelism by name, and no driver.

recorder -> record -> measures -> findings -> differences -> rules. From `findings` on, all is plain
data: those modules import no torch, and start no process.
"""
