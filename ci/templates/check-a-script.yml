# Copy to .github/workflows/, and set the three values under `env`. docs/your-ci.md explains each step.
name: shardcheck
on: pull_request
permissions: { contents: read }

env:
  # A wheel or a git URL of shardcheck.
  SOURCE: ${{ vars.SHARDCHECK_SOURCE }}
  # What follows the word torchrun, for a model small enough to take a few steps on a CPU.
  SMALL_JOB: --nproc-per-node 2 train.py --layers 2 --width 64
  # The same for the real job, with its card.
  REAL_JOB: --nnodes 4 --nproc-per-node 8 --device-memory H100 train.py

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: { python-version: "3.12" }
      - name: Install
        id: install
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install -r requirements.txt "$SOURCE"
          echo "versions=$(pip freeze | grep -i '^torch=\|^shardcheck' | sha256sum | cut -c1-16)" >> "$GITHUB_OUTPUT"
      - name: Keep the simulated device's build
        uses: actions/cache@v5
        with:
          path: ~/.cache/shardcheck
          key: shardcheck-${{ runner.os }}-${{ steps.install.outputs.versions }}
      - name: Does it train as one process does?
        run: xargs shardcheck compare <<< "$SMALL_JOB"
      - name: Does it resume?
        if: ${{ !cancelled() }}
        run: xargs shardcheck resume <<< "$SMALL_JOB"
      - name: Does the real job fit?
        if: ${{ !cancelled() }}
        run: xargs shardcheck dry-run <<< "$REAL_JOB"
      - name: Put the verdicts in the summary
        if: ${{ !cancelled() }}
        run: shardcheck report shardcheck-*.json --markdown "$GITHUB_STEP_SUMMARY" --html shardcheck.html
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with: { name: shardcheck, path: shardcheck.html }
