"""`shardcheck dry-run`: a few ranks of a large job, on a device that computes no large tensor."""
