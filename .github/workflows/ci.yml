name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip cannot install from a shallow clone
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test
      - run: make gpu OPTIONS="--device cpu --tests snippet"
      - run: make docs package

  # The oldest torch that the package declares, and the newest Python that torch.compile supports.
  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", torch: "torch==2.7.1" }
          - { python: "3.14", torch: "torch==2.13.0" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: echo "${{ matrix.torch }}" > requirements/torch.txt
      - run: make .venv/dev
      - run: .venv/bin/pytest -q -n 2 --dist loadfile
