"""`shardcheck check`: from a factory or a Hugging Face model to a matrix of parity checks."""
