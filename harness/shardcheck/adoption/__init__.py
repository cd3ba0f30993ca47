"""`pytest --world-adopt`: runs tests that were written for CUDA, with any harness or none."""
