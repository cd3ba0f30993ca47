# Copy to .gitlab-ci.yml. Set the variable SHARDCHECK_SOURCE to a wheel or git URL of shardcheck,
# and keep the rows that you have runners for. Hardware runners bring their own build of torch.
stages: [test, report]

suites:
  stage: test
  parallel:
    matrix:
      - { BACKEND: cpu, RUNNER: linux, AT_LEAST: "800" }
      - { BACKEND: sim, RUNNER: linux, AT_LEAST: "950" }
      - { BACKEND: cuda, RUNNER: cuda, AT_LEAST: "400" }
      - { BACKEND: xpu, RUNNER: xpu, AT_LEAST: "400" }
      - { BACKEND: hpu, RUNNER: hpu, AT_LEAST: "400" }
  tags: [$RUNNER]
  script:
    - rm -rf .venv results  # A shell runner may keep the last run's.
    - python3 -m venv .venv
    # Let it see the runner's torch, which may itself be in a virtual environment.
    - |
      python3 -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' > "$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/runner.pth"
    - .venv/bin/pip install "$SHARDCHECK_SOURCE"
    - >
      .venv/bin/shardcheck run --backend "$BACKEND" --world-require "$BACKEND=$AT_LEAST"
      --world-results "results/$BACKEND.json" --world-logs results/logs
      --junitxml "results/$BACKEND.xml"
  artifacts:
    when: always
    paths: [results]
    reports: { junit: results/*.xml }

report:
  stage: report
  when: always
  image: python:3.12
  script:
    - pip install pytest packaging  # Reports need no torch.
    - pip install --no-deps "$SHARDCHECK_SOURCE"
    - shardcheck report results/*.json --html matrix.html
  artifacts:
    when: always
    paths: [matrix.html]
    expose_as: matrix
