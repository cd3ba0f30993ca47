"""Every parallel style, with sequence and loss parallelism."""
