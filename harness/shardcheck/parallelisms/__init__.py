"""What each way to parallelise adds to the oracle: its invariants, and facts for the rules."""
