"""What the tests share: models, the parity routine, and torch's differences."""
