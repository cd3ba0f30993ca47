"""What every command for training scripts runs in a rank, beside the unchanged script."""
