"""The conformance suites. `shardcheck run` runs them."""
