name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    # A whole virtual machine, not a container: the tests mount, and run a kubelet.
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
    - uses: actions/checkout@v4
      with:
        # `cargo install --git` cannot fetch from a shallow clone, and the tests build the last release.
        fetch-depth: 0
        persist-credentials: false
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    - name: Install Rust
      run: |
        rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
        rustup default 1.95
    - run: .ci/run
