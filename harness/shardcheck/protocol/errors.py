"""The error of a model that `shardcheck check` cannot build or feed."""


class CannotCheck(Exception):
    """The message says why, and what to do."""
