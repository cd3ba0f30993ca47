"""One Llama-like model with experts, under mixtures of every parallelism."""
