"""The conformance suites. `shardcheck run` runs them.

PYTEST_DONT_REWRITE: the `shardcheck` command imports this before its pytest starts.
"""
