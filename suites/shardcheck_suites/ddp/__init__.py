"""DistributedDataParallel, its hooks, Join, and ZeroRedundancyOptimizer."""
