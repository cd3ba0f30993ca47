"""The built-in backends. They register by entry point, as a vendor's would."""
