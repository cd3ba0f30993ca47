"""`shardcheck watch`: the checks of a training step that need no reference."""
