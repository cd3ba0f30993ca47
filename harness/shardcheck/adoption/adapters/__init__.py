"""An adapter for each kind of test class of another harness, and their way to start ranks."""
