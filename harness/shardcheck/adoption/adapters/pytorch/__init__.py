"""The classes of `torch.testing._internal`. The names used here are theirs, and so all private."""
