# Copy to .github/workflows/. Set the variable SHARDCHECK_SOURCE to a wheel or git URL of shardcheck,
# and keep the rows that you have runners for. Hardware runners bring their own build of torch.
# For PyTorch's commits, SHARDCHECK_INSTALL_TORCH is a command that installs $PYTORCH_COMMIT with pip.
name: shardcheck
on:
  push:
  pull_request:
  # PyTorch's cross-repository CI sends these, once your repository has joined it.
  repository_dispatch: { types: [push] }
permissions: { contents: read }

jobs:
  suites:
    # A fork's code must not run on your machines. Of PyTorch's changes, only pushed ones do.
    if: >-
      github.event_name != 'pull_request'
      || github.event.pull_request.head.repo.full_name == github.repository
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
      PYTORCH_COMMIT: ${{ github.event.client_payload.payload.after }}
      INSTALL_TORCH: ${{ vars.SHARDCHECK_INSTALL_TORCH }}
    steps:
      - run: |
          rm -rf .venv results  # A self-hosted runner keeps the last run's.
          python3 -m venv .venv
          # Let it see the runner's torch, which may itself be in a virtual environment.
          python3 -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' > "$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/runner.pth"
          if [ -n "$PYTORCH_COMMIT" ]; then
            PATH="$PWD/.venv/bin:$PATH" bash -ec "${INSTALL_TORCH:?set the variable SHARDCHECK_INSTALL_TORCH}"
          fi
          .venv/bin/pip install "$SOURCE"
      - run: >
          .venv/bin/shardcheck run --backend "$BACKEND" --world-require "$BACKEND=$AT_LEAST"
          --world-results "results/$BACKEND.json" --world-logs results/logs
      - if: always()
        uses: actions/upload-artifact@v7
        with: { name: "results-${{ matrix.backend }}", path: results }

  report:
    needs: suites
    if: always() && needs.suites.result != 'skipped'
    runs-on: ubuntu-latest
    env:
      SOURCE: ${{ vars.SHARDCHECK_SOURCE }}
    steps:
      - uses: actions/download-artifact@v8
        with: { pattern: results-*, path: results, merge-multiple: true }
      - run: |
          python3 -m venv .venv
          .venv/bin/pip install pytest packaging  # Reports need no torch.
          .venv/bin/pip install --no-deps "$SOURCE"
          .venv/bin/shardcheck report results/*.json --html matrix.html --markdown "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v7
        with: { name: matrix, path: matrix.html }
