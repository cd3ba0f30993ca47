#!/usr/bin/env bash
# Run on a login node, in a shared folder, with shardcheck installed. Submits a job for each
# backend and one that merges the report. Put your own partitions and resources in the table.
set -euo pipefail
# A folder for each run, so that a job that never starts leaves no old result in the report.
mkdir -p results
results=$(mktemp -d "results/$(date +%F)-XXXX")
jobs=""
while read -r backend at_least resources; do
    # shellcheck disable=SC2086  # `resources` is several options.
    job=$(sbatch --parsable --job-name "shardcheck-$backend" --time 60 $resources --wrap \
        "shardcheck run --backend $backend --world-require $backend=$at_least --world-results $results/$backend.json")
    jobs+=":${job%%;*}"
done <<'TABLE'
cpu  800 --cpus-per-task=4
sim  950 --cpus-per-task=4
cuda 400 --partition=cuda --gres=gpu:4 --cpus-per-task=8
xpu  400 --partition=xpu --gres=gpu:4 --cpus-per-task=8
hpu  400 --partition=hpu --gres=gpu:4 --cpus-per-task=8
TABLE
sbatch --job-name shardcheck-report --dependency "afterany$jobs" --wrap \
    "shardcheck report $results/*.json --html $results/matrix.html"
