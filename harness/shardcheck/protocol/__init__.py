"""What all processes share: typed messages, the journal's format, the marker, and wording."""
