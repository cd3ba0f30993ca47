# Copy to .github/workflows/. Set the variable SHARDCHECK_SOURCE to a wheel or git URL of shardcheck,
# and keep the rows that you have runners for. Hardware runners bring their own build of torch.
name: shardcheck
on: [push, pull_request]

jobs:
  suites:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { backend: cpu, runner: ubuntu-latest, at-least: 800 }
          - { backend: sim, runner: ubuntu-latest, at-least: 950 }
          - { backend: cuda, runner: [self-hosted, cuda], at-least: 400 }
          - { backend: xpu, runner: [self-hosted, xpu], at-least: 400 }
          - { backend: hpu, runner: [self-hosted, hpu], at-least: 400 }
    runs-on: ${{ matrix.runner }}
    env:
      BACKEND: ${{ matrix.backend }}
      AT_LEAST: ${{ matrix.at-least }}
      SOURCE: ${{ vars.SHARDCHECK_SOURCE }}
    steps:
      - run: |
          python3 -m venv .venv
          # Let it see the runner's torch, which may itself be in a virtual environment.
          python3 -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' > "$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/runner.pth"
          .venv/bin/pip install "$SOURCE"
      - run: >
          .venv/bin/shardcheck run --backend "$BACKEND" --world-require "$BACKEND=$AT_LEAST"
          --world-results "results/$BACKEND.json" --world-logs results/logs
      - if: always()
        uses: actions/upload-artifact@v4
        with: { name: "results-${{ matrix.backend }}", path: results }

  report:
    needs: suites
    if: always()
    runs-on: ubuntu-latest
    env:
      SOURCE: ${{ vars.SHARDCHECK_SOURCE }}
    steps:
      - uses: actions/download-artifact@v4
        with: { pattern: results-*, path: results, merge-multiple: true }
      - run: |
          python3 -m venv .venv
          .venv/bin/pip install pytest packaging  # Reports need no torch.
          .venv/bin/pip install --no-deps "$SOURCE"
          .venv/bin/shardcheck report results/*.json --html matrix.html --markdown "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with: { name: matrix, path: matrix.html }
