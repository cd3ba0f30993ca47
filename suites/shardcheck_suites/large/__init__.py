"""Large buffers and long runs, where a library changes its algorithm and a leak adds up."""
