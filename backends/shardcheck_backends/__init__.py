"""The built-in backends. They register by entry point, as a vendor's would.

PYTEST_DONT_REWRITE: a rank imports this before its pytest starts.
"""
