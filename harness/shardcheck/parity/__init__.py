"""`check_parity`: trains a parallel model, and has the oracle judge every step."""
