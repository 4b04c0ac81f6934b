name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # The script installs Debian 12's packages, and the tests compare placements with its nginx, HAProxy and Varnish.
    container:
      image: golang:1.26-bookworm
      options: --init --shm-size 1g
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The checkout belongs to another user than the container's, which git and go build would refuse.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      # Debian's Node.js is too old for the test applications.
      - uses: actions/setup-node@v5
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
