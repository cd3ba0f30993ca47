"""What runs in a rank beside a training script that has not been changed."""
